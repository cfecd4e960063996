"""One connection to one Redis server, which many commands share, each under a deadline.

With many commands at once, redis-py's pools take about three times the CPU and a connection for
each. They also close a connection whose caller times out, so a burst ends in reconnecting.
"""

import asyncio
import contextlib
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from redis import ConnectionError as RedisConnectionError
from redis import ReadOnlyError, ResponseError
from redis.asyncio.connection import AbstractConnection

from splitserve.core.tasks import first_to_end

Command = tuple[str | bytes | int | float, ...]
TIMEOUT_S = 5.0  # for work that no request waits for, such as a TLS handshake
_GRACE_S = 0.01  # a deadline's last part
_FIRST_RETRY_S, _RETRY_S = 0.05, 1.0
_PROBE = ("EVAL", "return 1", 0)


@dataclass(slots=True)
class _Question:
    packed: list[bytes]
    reply: asyncio.Future[Any]
    timer: asyncio.TimerHandle = field(init=False)

    def answer(self, reply: object) -> None:
        self.timer.cancel()
        if not self.reply.done():
            self.reply.set_result(reply)


class Pipeline:
    """Only its own tasks touch the connection: redis-py closes it under a cancelled caller."""

    def __init__(self, connection: AbstractConnection) -> None:
        self.failure: Exception | None = None  # while it is set, commands fail at once
        self.connection = connection
        self._loop = asyncio.get_running_loop()
        # Replies come in order, so a question keeps its place here after its asker has left.
        self._asked: deque[_Question] = deque()
        self._unsent: list[bytes] = []
        self._has_unsent = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    @property
    def is_awaited(self) -> bool:
        return any(not question.reply.done() for question in self._asked)

    def ask(self, command: Command, deadline_s: float) -> asyncio.Future[Any]:
        """Its result is the reply, or an exception. The deadline is on the loop's clock."""
        reply = self._loop.create_future()
        if self.failure:
            reply.set_result(self.failure)
            return reply
        question = _Question(self.connection.pack_command(*command), reply)
        question.timer = self._loop.call_at(deadline_s - _GRACE_S, self._grant_grace, question)
        self._enqueue(question)
        return reply

    async def close(self) -> None:
        self._task.cancel()
        self._give_up(RedisConnectionError("the connection was closed"))
        await asyncio.wait([self._task])

    def _enqueue(self, question: _Question) -> None:
        self._asked.append(question)
        self._unsent += question.packed
        self._has_unsent.set()

    def _grant_grace(self, question: _Question) -> None:
        """If it was this event loop that stalled, the reply is there and only needs reading."""
        question.timer = self._loop.call_later(_GRACE_S, self._expire, question)

    def _expire(self, question: _Question) -> None:
        self.failure = TimeoutError()
        question.answer(self.failure)

    def _give_up(self, failure: Exception) -> None:
        self.failure = failure
        self._unsent.clear()
        while self._asked:
            self._asked.popleft().answer(failure)

    async def _run(self) -> None:
        retry_s = _FIRST_RETRY_S
        while True:
            try:
                try:
                    async with asyncio.timeout(TIMEOUT_S):
                        await self.connection.connect()  # type: ignore[no-untyped-call]
                        await self.connection.send_command(*_PROBE)
                        await self.connection.read_response()
                    retry_s = _FIRST_RETRY_S
                    # Redis and proxies close idle connections: only a failed new one is an outage.
                    with contextlib.suppress(RedisConnectionError):
                        await self._serve()
                finally:
                    await self.connection.disconnect(nowait=True)
            except Exception as error:  # whatever answers there may not speak Redis's protocol
                self._give_up(error)
                await asyncio.sleep(retry_s)
                retry_s = min(2 * retry_s, _RETRY_S)

    async def _serve(self) -> None:
        earlier, self._asked, self._unsent = self._asked, deque(), []
        for question in earlier:
            if question.reply.done():
                question.timer.cancel()
            else:
                self._enqueue(question)
        self.failure = None
        await first_to_end(self._write(), self._read(), self._watch())

    async def _write(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            unsent, self._unsent = self._unsent, []
            await self.connection.send_packed_command(b"".join(unsent))

    async def _read(self) -> None:
        while True:
            try:
                reply = await self.connection.read_response()
            except ReadOnlyError:
                raise  # after a failover, a new connection finds the new primary
            except ResponseError as error:
                reply = error
            self._asked.popleft().answer(reply)
            if not self._asked:
                self.failure = None

    async def _watch(self) -> None:
        """Ends when the connection is silent: a host that vanished never closes it."""
        while True:
            oldest = self._asked[0] if self._asked else None
            await asyncio.sleep(TIMEOUT_S)
            if self._asked and self._asked[0] is oldest:
                return
