"""Sends planned requests, on their schedule or at a fixed concurrency."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import cast

from splitserve.loadtest.load.outline import Message, PlannedRequest
from splitserve.loadtest.record import Record
from splitserve.loadtest.summary import Interval
from splitserve.loadtest.targets.target import RequestFailedError, Target

LATER_TURN = ", later turn"  # ends the label of an agent's turn after its first
_ERROR_CHARS = 200
_Listener = Callable[[Record], None]


@dataclass(frozen=True, slots=True, kw_only=True)
class Pacing:
    concurrency: int | None = None  # None is an open loop: each request leaves at its send_s
    duration_s: float = math.inf  # nothing is sent after it; what is under way may finish
    timeout_s: float = 600.0  # for one whole request


@dataclass(slots=True)
class Watch:
    """How a caller follows a run and ends it. `stop` drops the requests that are under way."""

    stop: asyncio.Event = field(default_factory=asyncio.Event)
    on_start: Callable[[str], None] = lambda name: None
    on_record: _Listener = lambda record: None
    on_interval: Callable[[Interval], None] = lambda interval: None

    async def until_stopped(self, work: asyncio.Task[None]) -> None:
        """Waits for the task to end, or cancels it when `stop` is set."""
        stopped = asyncio.create_task(self.stop.wait())
        try:
            await asyncio.wait([work, stopped], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stopped.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()


async def drive(
    target: Target,
    requests: Iterable[PlannedRequest],
    pacing: Pacing | None = None,
    watch: Watch | None = None,
) -> list[Record]:
    """A list may be in any order. Another iterable is read lazily, and must be in time order."""
    records: list[Record] = []
    await send(target, requests, pacing or Pacing(), watch or Watch(), records.append)
    return sorted(records, key=lambda record: record.planned_s)


async def send(
    target: Target,
    requests: Iterable[PlannedRequest],
    pacing: Pacing,
    watch: Watch,
    keep: _Listener,
) -> None:
    """Like `drive`, but it hands each record to `keep` as its request ends."""
    if isinstance(requests, list | tuple):
        requests = sorted(requests, key=lambda request: request.send_s)
    sender = _Sender(target, pacing, [keep, watch.on_record])
    await watch.until_stopped(asyncio.create_task(sender.send_all(iter(requests))))


class _Sender:
    def __init__(self, target: Target, pacing: Pacing, listeners: list[_Listener]) -> None:
        self._target = target
        self._pacing = pacing
        self._listeners = listeners
        self._began_s = time.perf_counter()  # uvloop's own clock counts whole milliseconds

    async def send_all(self, requests: Iterator[PlannedRequest]) -> None:
        async with asyncio.TaskGroup() as group:
            if self._pacing.concurrency:
                for _ in range(self._pacing.concurrency):
                    group.create_task(self._one_after_another(requests))
                return
            for request in requests:
                if request.send_s >= self._pacing.duration_s:
                    break
                await self._wait_until(request.send_s)
                group.create_task(self._converse(request))
                await asyncio.sleep(0)  # it leaves before the next prompt is made

    async def _one_after_another(self, requests: Iterator[PlannedRequest]) -> None:
        while self._now_s() < self._pacing.duration_s and (request := next(requests, None)):
            await self._converse(replace(request, send_s=self._now_s()))

    async def _converse(self, request: PlannedRequest) -> None:
        reply = await self._measure(request)
        if request.cache_key:
            request = replace(request, label=request.label + LATER_TURN)
        for turn in request.next_turns:
            send_s = self._now_s() + turn.think_s
            if reply is None or send_s >= self._pacing.duration_s:
                return
            messages = [
                *cast(Iterable[Message], request.prompt),
                {"role": "assistant", "content": reply},
                {"role": "user", "content": turn.text},
            ]
            request = replace(
                request, send_s=send_s, prompt=messages, output_tokens=turn.output_tokens
            )
            await self._wait_until(send_s)
            reply = await self._measure(request)

    async def _measure(self, request: PlannedRequest) -> str | None:
        record = Record(
            request.label, request.tenant, request.send_s, self._now_s(), clipped=request.clipped
        )
        reply = None
        try:
            async with asyncio.timeout(self._pacing.timeout_s):
                reply = await self._target.generate(request, record, self._now_s)
        except TimeoutError:
            record.error = f"timed out after {self._pacing.timeout_s:g} s"
        except RequestFailedError as error:
            record.error = " ".join(self._target.without_keys(str(error)).split())[:_ERROR_CHARS]
        record.ended_s = self._now_s()
        for listener in self._listeners:
            listener(record)
        return reply

    async def _wait_until(self, time_s: float) -> None:
        while (left_s := time_s - self._now_s()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(max(left_s, 0.001))

    def _now_s(self) -> float:
        return time.perf_counter() - self._began_s
