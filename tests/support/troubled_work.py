"""Work that fails in each way that a GPU's can, for other processes to import."""

import os
import signal
import subprocess
import sys

from splitserve.core.check import Check

_is_spoiled = False


def passes():
    yield Check("sound", "ok", "")


def raises():
    yield Check("before the error", "ok", "")
    raise ValueError("wrong")


def crashes():
    yield Check("before the crash", "ok", "")
    crash()


def hangs():
    child = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    yield Check("before the hang", "ok", str(child.pid))
    child.wait()


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def spoil_the_process():
    global _is_spoiled
    _is_spoiled = True
    use_the_process()


def use_the_process():
    if _is_spoiled:
        raise RuntimeError("an illegal memory access")
