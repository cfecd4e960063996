"""The first rank's two connections to another: one for steps, and one for all else.

They are Unix sockets that were made in a private folder, so pickles on them can be trusted.
"""

import asyncio
import contextlib
import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from splitserve.core.errors import WorkerError


class RankLostError(WorkerError, ConnectionError):
    """A rank has ended, and its worker ends with it."""


class RankStatus(NamedTuple):
    transport: str = ""
    lanes: set[str] | None = None
    resident_bytes: int = 0
    pool_bytes: int = 0  # the resident part of its pool


class RankConnection:
    """A call is (number, method, arguments), and its answer (number, result or exception).

    A rank that fails sends (None, why) as its last words.
    """

    def __init__(
        self,
        rank: int,
        steps: Connection,
        calls: Connection,
        on_lost: Callable[[str], RankLostError],
    ) -> None:
        self.rank, self.steps = rank, steps
        self.status = RankStatus()  # as last heard
        self.lost: Future[RankLostError] = _uncancellable()
        self._calls, self._on_lost = calls, on_lost
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()  # no call may start waiting once the rank is lost
        # Through a thread, because a frozen rank's socket fills up.
        self._outgoing: queue.SimpleQueue[object] = queue.SimpleQueue()
        for job in (self._send, self._receive):
            threading.Thread(target=job, name=f"rank-{rank}-calls", daemon=True).start()

    def call(self, method: str, *arguments: object) -> Future[Any]:
        """Of its `PoolService`, from any thread. It ends in an answer, or in the rank's loss."""
        answer = _uncancellable()
        with self._lock:
            if self.lost.done():
                answer.set_exception(self.lost.result())
            else:
                number = next(self._numbers)
                self._waiting[number] = answer
                self._outgoing.put((number, method, arguments))
        return answer

    async def ask(self, method: str, *arguments: object) -> Any:
        return await asyncio.wrap_future(self.call(method, *arguments))

    def _send(self) -> None:
        with self._calls:
            while (call := self._outgoing.get()) is not None:
                with contextlib.suppress(OSError):  # the receiver sees it too
                    self._calls.send(call)

    def _receive(self) -> None:
        how = "ended"
        with contextlib.suppress(EOFError, OSError):
            while (message := self._calls.recv())[0] is not None:
                number, outcome = message
                answer = self._waiting.pop(number)
                if isinstance(outcome, Exception):
                    answer.set_exception(outcome)
                else:
                    answer.set_result(outcome)
            how = f"failed: {message[1]}"
        error = self._on_lost(f"its rank {self.rank} {how}")
        with self._lock:
            self.lost.set_result(error)
        for answer in self._waiting.values():
            answer.set_exception(error)
        self._outgoing.put(None)


def _uncancellable() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
