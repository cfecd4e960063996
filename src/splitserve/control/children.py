"""Child processes that do not outlive this one."""

import contextlib
import ctypes
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_GRACE_S = 5
# Not a preexec_fn: that forks, and gRPC's handlers for a fork can abort the child.
_BOUND = (
    f"import ctypes, os, sys; ctypes.CDLL(None).prctl({_PR_SET_PDEATHSIG}, {signal.SIGKILL:d}); "
    "os.execvp(sys.argv[1], sys.argv[1:])"
)
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0


@contextlib.contextmanager
def child(
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    grace_s: float = _GRACE_S,
    stop: signal.Signals = signal.SIGTERM,
) -> Iterator[subprocess.Popen[bytes]]:
    """In a session of its own, so that Ctrl-C reaches only the parent, which stops it in order."""
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _BOUND, *command]
        if sys.platform == "linux"
        else command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        process.send_signal(stop)
        try:
            process.wait(grace_s)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextlib.contextmanager
def no_descendant_left() -> Iterator[None]:
    """Ray's shutdown returns while some of its processes still run."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans stay ours to find
    try:
        yield
    finally:
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, _GRACE_S)
