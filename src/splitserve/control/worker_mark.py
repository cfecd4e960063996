"""How a pod's first process finds its worker, which Ray has started: by a file in their HOME."""

import os
from pathlib import Path

import psutil

_FILE = "worker.pid"


def mark_warm() -> None:
    (Path.home() / _FILE).write_text(f"{os.getpid()} {psutil.Process().create_time()}")


def warm_worker(home: str) -> psutil.Process | None:
    try:
        pid, created_s = Path(home, _FILE).read_text().split()
        process = psutil.Process(int(pid))
        is_same = abs(process.create_time() - float(created_s)) < 2  # the clock may be set
        return process if is_same and process.status() != psutil.STATUS_ZOMBIE else None
    except (OSError, ValueError, psutil.Error):
        return None
