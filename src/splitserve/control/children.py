"""Child processes that do not outlive this one, and that are restarted when they end."""

import asyncio
import contextlib
import ctypes
import logging
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import psutil

logger = logging.getLogger(__name__)
Child = subprocess.Popen[bytes]
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_GRACE_S = 5
_POLL_S = 0.1
_MAX_BACKOFF_S = 30
_STABLE_S = 30  # a process that lived this long is replaced at once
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
    stdin: int = subprocess.DEVNULL,
    stderr: int | None = None,
) -> Iterator[Child]:
    """Runs in a session of its own, so that Ctrl-C reaches only the parent, which stops it."""
    if sys.platform == "linux":
        command = [sys.executable, "-I", "-S", "-c", _BOUND, *command]
    process = subprocess.Popen(
        command,
        env=environment,
        stdin=stdin,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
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
    """Kills every descendant at the end. Ray's shutdown returns while some still run."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans stay ours to find
    try:
        yield
    finally:
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, _GRACE_S)


class Supervised:
    """A child that is restarted when it ends.

    Use it on the main thread: Linux ends a child with the thread that started it.
    """

    def __init__(
        self, name: str, start: Callable[[], contextlib.AbstractContextManager[Child]]
    ) -> None:
        self._name, self._start = name, start
        self._running = contextlib.ExitStack()
        self.process = self._running.enter_context(start())

    async def keep_running(self) -> None:
        backoff_s = 0.0
        while True:
            began_s = time.monotonic()
            status = await ended(self.process)
            logger.warning("restarting %s: it ended with status %d", self._name, status)
            backoff_s = next_backoff_s(backoff_s, time.monotonic() - began_s, not status)
            await asyncio.sleep(backoff_s)
            self._running.close()
            self.process = self._running.enter_context(self._start())

    def close(self) -> None:
        self._running.close()


async def ended(process: Child) -> int:
    """Waits for the process, and gives its exit status."""
    while (status := process.poll()) is None:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)
    return status


def next_backoff_s(backoff_s: float, lived_s: float, was_drained: bool) -> float:
    """The pause before a process is replaced, given the pause before it was started."""
    return 0.1 if was_drained or lived_s > _STABLE_S else min(2 * backoff_s + 0.1, _MAX_BACKOFF_S)
