"""The router's one timer for all its workers: their silence, its pace, and its home."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Mapping

from splitserve.core.stall_watchdog import TICK_S
from splitserve.core.tasks import restart_on_error
from splitserve.router.placement.home import mark_home, next_breadth
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.fate import REFUSED_S
from splitserve.router.workers.pacer import busy_s, next_hold_ms
from splitserve.router.workers.silence import OVERDUE_SHARE
from splitserve.router.workers.terms import DEFAULT_TERMS, report_interval_s

_HOME_TICKS = 4


class Upkeep:
    def __init__(
        self,
        connections: Mapping[str, WorkerConnection],
        timeout_s: float,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when the home changes, or which workers are overdue."""
        self.terms = DEFAULT_TERMS
        self._connections = connections
        self._timeout_s = timeout_s
        self._on_change = on_change
        self._breadth = 1.0
        self._probe_until_s = 0.0

    def fit_fleet(self, workers: int) -> None:
        self.terms = self.terms._replace(report_s=report_interval_s(workers))

    def recently_heard(self) -> list[WorkerConnection]:
        """Two at most, which is enough to tell each worker whether another is heard."""
        since_s = time.monotonic() - OVERDUE_SHARE * self._timeout_s
        heard = (each for each in self._connections.values() if each.heard_s > since_s)
        return list(itertools.islice(heard, 2))

    def note_refusal(self) -> None:
        """A missing worker's port has refused. That counts only while others are heard."""
        self._probe_until_s = time.monotonic() + REFUSED_S

    @restart_on_error
    async def run(self) -> None:
        for tick in itertools.count():
            began_s, before_s = time.monotonic(), busy_s()
            await asyncio.sleep(TICK_S)
            busy_share = (busy_s() - before_s) / (time.monotonic() - began_s)
            if not tick % _HOME_TICKS:
                self._choose_home()
            self._tick(busy_share)

    def _tick(self, busy_share: float) -> None:
        connections, heard = self._connections.values(), self.recently_heard()
        streams = sum([each.jobs for each in connections])
        hold_ms = next_hold_ms(self.terms.hold_ms, busy_share, streams)
        self.terms = self.terms._replace(hold_ms=hold_ms)
        for each in connections:
            was_overdue = each.is_overdue
            each.tick(self.terms, self._timeout_s, hears_others=bool(heard) and heard != [each])
            if each.is_overdue != was_overdue:
                self._on_change()
        if self.terms.report_s > TICK_S:
            self._probe_others()

    def _probe_others(self) -> None:
        """Rare reports leave gaps in which a router cannot tell whether it is itself cut off.

        So while a worker is in doubt it asks two others: at random, since they may be frozen too.
        """
        others = [each for each in self._connections.values() if not each.owes_message]
        if len(others) < len(self._connections) or time.monotonic() < self._probe_until_s:
            for each in random.sample(others, min(len(others), 2)):
                each.ask_for_report()

    def _choose_home(self) -> None:
        connections = self._connections.values()
        routers = max([each.loads.routers for each in connections], default=1)
        stable = [each.worker for each in connections if not each.is_canary]
        canaries = [each.worker for each in connections if each.is_canary]
        self._breadth = next_breadth(stable, routers, self._breadth, time.monotonic() * 1e3)
        if mark_home(stable, self._breadth) | mark_home(canaries, self._breadth):
            self._on_change()
