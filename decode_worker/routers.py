"""Tells each attached router of this worker and of the other routers' load, as often as it asks."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from splitserve.core.stall_watchdog import TICK_S
from splitserve.core.tasks import restart_on_error
from splitserve.core.traffic import RATE_WINDOW_MS
from splitserve.decode_worker.outbox import Outbox
from splitserve.v1 import decode_pb2 as pb

logger = logging.getLogger(__name__)
_RELAY_INTERVAL_S = 0.01  # between two messages that only tell a router of the others' load
# The same in a large fleet, unless a backlog has grown: that it shrinks, a router can foresee.
_QUIET_RELAY_INTERVAL_S = 0.5
_FRESH_S = 1.0  # a message that goes anyway takes a report along, if the last is older
_FIGURES = tuple(name for name in pb.Load.DESCRIPTOR.fields_by_name if name != "age_ms")
_RATES = ("prompts_per_ms", "prompt_share")


class Reporting(Protocol):
    @property
    def state(self) -> str: ...

    def current_info(self) -> pb.WorkerInfo: ...

    def report(self) -> pb.WorkerReport: ...


class AttachedRouters:
    """They are kept in a random order, which is each one's rank at this worker."""

    def __init__(self, status: Reporting) -> None:
        self.status = status
        self._routers: list[AttachedRouter] = []

    def attach(self) -> "AttachedRouter":
        router = AttachedRouter(self)
        self._routers.insert(random.randint(0, len(self._routers)), router)
        self.note_load_change()
        return router

    def detach(self, router: "AttachedRouter") -> None:
        self._routers.remove(router)
        self.note_load_change()

    def report_to_all(self) -> None:
        for router in self._routers:
            router.report()

    def note_load_change(
        self, origin: "AttachedRouter | None" = None, is_urgent: bool = True
    ) -> None:
        for router in self._routers:
            if router is not origin:
                router.note_others_changed(is_urgent)

    def others_of(self, router: "AttachedRouter") -> pb.RouterLoads:
        routers, now_s = self._routers, time.monotonic()
        others = pb.RouterLoads(routers=len(routers), rank=routers.index(router))
        if len(routers) > 1:
            total = dict.fromkeys(_FIGURES, 0.0)
            for other in routers:
                if other is not router:
                    other.add_load_to(total, now_s)
            others.loads.add(**total)
        return others


class AttachedRouter:
    def __init__(self, routers: AttachedRouters) -> None:
        self.outbox = Outbox(self._add_news)
        self._routers, self._status = routers, routers.status
        self._terms = pb.Terms(watches=True)  # those of a router that names none
        self._load: dict[str, float] = {}  # that it has put on the worker, without the zeros
        self._load_s = 0.0  # when that came
        self._told_info: pb.WorkerInfo | None = None
        self._reported_s = self._relayed_s = -math.inf
        self._owes_report = self._owes_others = False
        self._relay: asyncio.TimerHandle | None = None
        self._relay_due_s = math.inf
        self._first = pb.AttachResponse()  # of which routers read only the info and the report
        self._add_report(self._first)

    def hear(self, request: pb.AttachRequest) -> None:
        if request.HasField("terms"):
            self._terms.CopyFrom(request.terms)
            self.outbox.accept(request.terms)
        if request.HasField("load"):
            has_grown = request.load.backlog_ms > self._load.get("backlog_ms", 0)
            self._load = {f.name: x for f, x in request.load.ListFields() if f.name in _FIGURES}
            self._load_s = time.monotonic()
            self._routers.note_load_change(self, has_grown)
        if request.wants_report:
            self.report()
        if self._owes_others:  # it may only now have begun to listen
            self.note_others_changed(is_urgent=False)

    def report(self) -> None:
        self._owes_report = True
        self.outbox.wake()

    def note_others_changed(self, is_urgent: bool) -> None:
        """A router that neither watches nor has work here is told with its next report."""
        self._owes_others = True
        listens = self._terms.watches or "streams" in self._load or "backlog_ms" in self._load
        if not listens or self.outbox.is_holding:
            return
        interval_s = (
            _RELAY_INTERVAL_S if is_urgent or not self._is_quiet else _QUIET_RELAY_INTERVAL_S
        )
        if (due_s := self._relayed_s + interval_s) < self._relay_due_s:
            self._cancel_relay()
            wait_s, self._relay_due_s = max(due_s - time.monotonic(), 0), due_s
            self._relay = asyncio.get_running_loop().call_later(wait_s, self.outbox.wake)

    def add_load_to(self, total: dict[str, float], now_s: float) -> None:
        fade = math.exp((self._load_s - now_s) * 1e3 / RATE_WINDOW_MS)
        for name, figure in self._load.items():
            total[name] += figure * fade if name in _RATES else figure

    @restart_on_error
    async def keep_reporting(self) -> None:
        """However seldom it reports, a drain, a stall or new limits are told within a tick."""
        while True:
            await asyncio.sleep(TICK_S)
            due_s = self._reported_s + self._terms.report_ms / 1e3 - TICK_S / 2
            if (
                not self._is_quiet
                or time.monotonic() >= due_s
                or self._status.state
                or self._status.current_info() != self._told_info
            ):
                self.report()

    async def send(self, write: Callable[[pb.AttachResponse], Awaitable[None]]) -> None:
        await write(self._first)
        await self.outbox.send(write)

    @property
    def _is_quiet(self) -> bool:
        return self._terms.report_ms > TICK_S * 1e3

    def _cancel_relay(self) -> None:
        if self._relay:
            self._relay.cancel()
        self._relay, self._relay_due_s = None, math.inf

    def _add_news(self, message: pb.AttachResponse) -> None:
        now_s = time.monotonic()
        self._cancel_relay()
        try:
            if self._owes_report or now_s - self._reported_s >= _FRESH_S:
                self._add_report(message)
            if self._owes_others:
                message.others.CopyFrom(self._routers.others_of(self))
                self._owes_others, self._relayed_s = False, now_s
        except Exception:  # the message's tokens must still go
            logger.exception("a report to a router failed")

    def _add_report(self, message: pb.AttachResponse) -> None:
        self._owes_report, self._reported_s = False, time.monotonic()
        message.report.CopyFrom(self._status.report())
        if (info := self._status.current_info()) != self._told_info:
            message.info.CopyFrom(info)
            self._told_info = message.info
