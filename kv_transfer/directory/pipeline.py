"""One connection that all look-ups share, each under a deadline.

With many look-ups at once, redis-py's pool takes about three times the CPU and a connection for
each. It also closes a connection whose caller times out, so a burst ends in reconnecting.
"""

import asyncio
import contextlib
from collections import deque
from dataclasses import dataclass, field

from redis import ConnectionError as RedisConnectionError

from splitserve.kv_transfer.directory.connection import TIMEOUT_S, Outages, connection_to

Command = tuple[str | bytes | int, ...]
_DEADLINE_S = 0.1
_GRACE_S = 0.01  # the deadline's last part
_RETRY_S = 1.0


@dataclass(slots=True)
class _Question:
    packed: list[bytes]
    reply: asyncio.Future[bytes | None]
    timer: asyncio.TimerHandle = field(init=False)

    def answer(self, reply: bytes | None) -> None:
        self.timer.cancel()
        if not self.reply.done():
            self.reply.set_result(reply)


class Pipeline:
    """For commands that only read, since one may be sent twice. Redis must pass `probe` first.

    Only its own tasks touch the connection: redis-py closes it under a cancelled caller.
    """

    def __init__(self, url: str, probe: Command) -> None:
        self.reachable = True
        self._connection = connection_to(url)
        self._outages = Outages(self._connection, "routing on remembered prefixes")
        self._loop = asyncio.get_running_loop()
        # Replies come in order, so a question keeps its place here after its asker has left.
        self._asked: deque[_Question] = deque()
        self._unsent: list[bytes] = []
        self._has_unsent = asyncio.Event()
        self._task = asyncio.create_task(self._run(probe))

    async def ask(self, command: Command) -> bytes | None:
        if not self.reachable:
            return None
        question = _Question(self._connection.pack_command(*command), self._loop.create_future())
        question.timer = self._loop.call_later(_DEADLINE_S - _GRACE_S, self._grant_grace, question)
        self._enqueue(question)
        return await question.reply

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self._give_up()

    def _enqueue(self, question: _Question) -> None:
        self._asked.append(question)
        self._unsent += question.packed
        self._has_unsent.set()

    def _grant_grace(self, question: _Question) -> None:
        """If it was this event loop that stalled, the reply is there and only needs reading."""
        question.timer = self._loop.call_later(_GRACE_S, self._expire, question)

    def _expire(self, question: _Question) -> None:
        self.reachable = False
        self._outages.note(TimeoutError(f"no answer in {_DEADLINE_S * 1e3:.0f} ms"))
        question.answer(None)

    def _give_up(self) -> None:
        self.reachable = False
        self._unsent.clear()
        while self._asked:
            self._asked.popleft().answer(None)

    async def _run(self, probe: Command) -> None:
        while True:
            try:
                try:
                    async with asyncio.timeout(TIMEOUT_S):
                        await self._connection.connect()  # type: ignore[no-untyped-call]
                        await self._connection.send_command(*probe)
                        await self._connection.read_response()
                    # Redis and proxies close idle connections: only a failed new one is an outage.
                    with contextlib.suppress(RedisConnectionError):
                        await self._serve()
                finally:
                    await self._connection.disconnect(nowait=True)
            except Exception as error:
                self._outages.note(error)
                self._give_up()
                await asyncio.sleep(_RETRY_S)

    async def _serve(self) -> None:
        earlier, self._asked, self._unsent = self._asked, deque(), []
        for question in earlier:
            if question.reply.done():
                question.timer.cancel()
            else:
                self._enqueue(question)
        self.reachable = True
        tasks = [asyncio.create_task(job()) for job in (self._write, self._read, self._watch)]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        ended.pop().result()

    async def _write(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            unsent, self._unsent = self._unsent, []
            await self._connection.send_packed_command(b"".join(unsent))

    async def _read(self) -> None:
        while True:
            reply = await self._connection.read_response()
            self._asked.popleft().answer(reply)
            if not self._asked:
                self.reachable = True

    async def _watch(self) -> None:
        """Ends when the connection is silent: a host that vanished never closes it."""
        while True:
            oldest = self._asked[0] if self._asked else None
            await asyncio.sleep(TIMEOUT_S)
            if self._asked and self._asked[0] is oldest:
                return
