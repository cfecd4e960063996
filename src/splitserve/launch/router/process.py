"""One router process, as its parent sees it."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
from collections.abc import Awaitable, Callable

from splitserve.control.children import Child, child, ended
from splitserve.core.tasks import first_to_end
from splitserve.router.processes.link import Link
from splitserve.router.processes.siblings import BEAT_S, Assignment

logger = logging.getLogger(__name__)
_COMMAND = [sys.executable, "-P", "-m", "splitserve", "router-process"]
_SILENT_TIMEOUTS = 2  # few, since it is sent its share of the new connections until it is killed
_START_S = 300  # it may download the tokenizer
_STOP_S = 10  # in which it ends its requests and writes the rest of its trace
_READ_BYTES = 1 << 16


class RouterProcess:
    def __init__(
        self,
        number: int,
        assignment: Assignment,
        on_change: Callable[[], None],
        scrape: Callable[[], Awaitable[bytes]],
    ) -> None:
        self.number = number  # which its replacement will have too
        self.link: Link | None = None  # once it has loaded the tokenizer
        self.is_ready = self.is_invited = self.is_listening = False
        self.failure = ""  # why it could not start
        self._assignment, self._on_change, self._scrape = assignment, on_change, scrape
        self._process: Child | None = None
        self._silent_s = 0.0

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def run(self) -> int:
        """Gives its exit status. If cancelled, it stops the process as Ctrl-C would."""
        with contextlib.ExitStack() as stack:
            ours, log = self._start(stack)
            assert self._process
            link = await Link.over(ours)
            link.tell("assignment", self._assignment)
            jobs = [asyncio.create_task(job) for job in (self._serve(link), relay_lines(log))]
            try:
                await first_to_end(ended(self._process), self._kill_if_silent())
            finally:
                self.stop(signal.SIGINT)
                try:
                    await first_to_end(ended(self._process), asyncio.sleep(_STOP_S))
                    self._process.kill()
                    await asyncio.wait(jobs, timeout=1)  # for its last words
                finally:
                    for job in jobs:
                        job.cancel()
            return await ended(self._process)

    def stop(self, how: signal.Signals) -> None:
        """One that was not invited to listen has nothing to finish."""
        if self._process:
            self._process.send_signal(how if self.is_invited else signal.SIGKILL)

    def _start(self, stack: contextlib.ExitStack) -> tuple[socket.socket, socket.socket]:
        """Gives our ends of its link and of its standard error."""
        ours, theirs = map(stack.enter_context, socket.socketpair())
        log, their_log = map(stack.enter_context, socket.socketpair())
        with theirs, their_log:
            running = child(
                _COMMAND, stop=signal.SIGKILL, stdin=theirs.fileno(), stderr=their_log.fileno()
            )
            self._process = stack.enter_context(running)
        return ours, log

    async def _serve(self, link: Link) -> None:
        def note_beat(is_ready: bool) -> None:
            self._silent_s = 0
            if not self.link or is_ready != self.is_ready:
                self.link, self.is_ready = link, is_ready
                self._on_change()

        def note_listening() -> None:
            self.is_listening = True
            self._on_change()

        def note_failure(message: str) -> None:
            self.failure = message

        notes = {each.__name__: each for each in (note_beat, note_listening, note_failure)}
        await link.serve(notes | {"scrape": self._scrape})

    async def _kill_if_silent(self) -> None:
        """It counts its own rounds, so a pause of the whole machine is nobody's silence."""
        hung_s = max(_SILENT_TIMEOUTS * self._assignment.config.liveness_timeout_s, 4 * BEAT_S)
        while self._silent_s < (hung_s if self.is_listening else max(hung_s, _START_S)):
            await asyncio.sleep(BEAT_S)
            self._silent_s += BEAT_S
        logger.warning("killing router process %d: silent for %g s", self.number, self._silent_s)
        assert self._process
        self._process.kill()


async def relay_lines(log: socket.socket) -> None:
    """Copies whole lines, since a pipe that several write to mixes those of over 4 KiB."""
    loop, rest = asyncio.get_running_loop(), b""
    log.setblocking(False)
    while data := await loop.sock_recv(log, _READ_BYTES):
        lines, newline, rest = (rest + data).rpartition(b"\n")
        _write(lines + newline)
    if rest:
        _write(rest + b"\n")


def _write(lines: bytes) -> None:
    with contextlib.suppress(OSError):  # as `logging` goes on without its stream
        sys.stderr.buffer.write(lines)
        sys.stderr.buffer.flush()
