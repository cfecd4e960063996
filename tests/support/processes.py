"""The `splitserve` command, run as a user runs it."""

import contextlib
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

COMMAND = [sys.executable, "-m", "splitserve"]
FREE_PORTS = ["--grpc-port", "0", "--http-port", "0"]


def run(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


class Server:
    def __init__(self, *arguments, env=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=env,
            start_new_session=True,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_for(self, pattern, timeout_s=400):
        deadline = time.monotonic() + timeout_s
        while not (match := re.search(pattern, self.output)):
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.05)
        return match

    def wait_until_up(self):
        self.address, self.url = self.wait_for(r"Ready: gRPC on (\S+), HTTP on (\S+)").groups()
        return self

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def workers(self):
        return {w["id"]: w for w in httpx.get(f"{self.url}/admin/status").json()["workers"]}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.closing(self._log):
            self.process.send_signal(signal.SIGTERM)
            try:
                self.process.wait(60)
            finally:
                self.process.kill()


def still_running(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive
