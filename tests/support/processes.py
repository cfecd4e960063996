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
from typer.testing import CliRunner

from splitserve.cli import app
from splitserve.core.errors import SplitserveError

COMMAND = [sys.executable, "-m", "splitserve"]
FREE_PORTS = ["--grpc-port", "0", "--http-port", "0"]
# One client for all polling, since making a client costs far more than a request does.
HTTP = httpx.Client(timeout=60, verify=False, trust_env=False, headers={"connection": "close"})


def run(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def run_here(*arguments, input=None):
    """Like `run`, but in this process, which saves a start. It suits commands that only call."""
    done = CliRunner().invoke(app, [*map(str, arguments)], input=input)
    stderr = done.stderr
    if isinstance(done.exception, SplitserveError):
        stderr += f"error: {done.exception}\n"
    elif done.exception and not isinstance(done.exception, SystemExit):
        raise done.exception
    return subprocess.CompletedProcess(arguments, done.exit_code, done.stdout, stderr)


class Server:
    def __init__(self, *arguments, env=None):
        self.admin_headers = {}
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

    def status(self):
        return HTTP.get(f"{self.url}/admin/status", headers=self.admin_headers).json()

    def workers(self):
        return {worker["id"]: worker for worker in self.status()["workers"]}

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
