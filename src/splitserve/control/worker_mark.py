"""How a pod's first process finds its worker, which Ray has started: by a file in their HOME."""

import os
import time
from pathlib import Path

import psutil

_FILE = "worker.pid"
_BEAT_S = 0.5


def keep_mark() -> None:
    """Marks this process as the warm worker, and renews the mark for as long as it runs."""
    mark = Path.home() / _FILE
    mark.write_text(f"{os.getpid()} {psutil.Process().create_time()}")
    while True:
        time.sleep(_BEAT_S)
        mark.touch()


def last_beat(home: str) -> int:
    return Path(home, _FILE).stat().st_mtime_ns


def warm_worker(home: str) -> psutil.Process | None:
    try:
        pid, created_s = Path(home, _FILE).read_text().split()
        process = psutil.Process(int(pid))
        is_same = abs(process.create_time() - float(created_s)) < 2  # the clock may be set
        return process if is_same and process.status() != psutil.STATUS_ZOMBIE else None
    except (OSError, ValueError, psutil.Error):
        return None
