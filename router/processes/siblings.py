"""A process's view of the router that it is a part of."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from splitserve.config import Config
from splitserve.core.errors import UnavailableError
from splitserve.core.tasks import first_to_end
from splitserve.router.processes.link import Link, LinkError, Methods
from splitserve.router.telemetry.recorder import TraceOrigin

if TYPE_CHECKING:  # the parent imports this module, and has no use for a router's
    from splitserve.router.telemetry.metrics import Metrics

BEAT_S = 0.25
_SCRAPE_S = 30


class Assignment(NamedTuple):
    """What the parent gives a process at its start."""

    config: Config  # with the ports settled, and with this process's share of the connections
    trace_origin: TraceOrigin | None
    was_ready: bool  # the router was, so its start is over and no absent worker is awaited


class Siblings:
    def __init__(self, link: Link, assignment: Assignment) -> None:
        self.assignment = assignment
        self.are_ready = False  # every process that listens
        self._link = link
        self._may_listen, self._changed = asyncio.Event(), asyncio.Event()
        self._is_ready: Callable[[], bool] = lambda: False
        self._metrics: Metrics | None = None

    async def serve_parent(self) -> None:
        """Until it has gone."""
        methods: Methods = {
            "listen": self._may_listen.set,
            "note_ready": self._note_ready,
            "collect": lambda: self._metrics and list(self._metrics.registry.collect()),
            "render_workers": lambda: self._metrics and self._metrics.workers.render(),
        }
        await first_to_end(self._link.serve(methods), self._beat())

    async def await_turn(self, is_ready: Callable[[], bool]) -> None:
        """The kernel sends connections to any process that listens, whether it can serve or not."""
        self._is_ready = is_ready
        await self._may_listen.wait()

    def note_listening(self, metrics: "Metrics") -> None:
        self._metrics = metrics
        self._link.tell("note_listening")

    async def next_change(self) -> None:
        await self._changed.wait()

    async def scrape(self) -> bytes:
        """The metrics of all the processes, as one router's."""
        with contextlib.suppress(LinkError):
            text: bytes = await self._link.call("scrape", _SCRAPE_S)
            return text
        raise UnavailableError("the router's parent process does not answer")

    def _note_ready(self, are_ready: bool) -> None:
        self.are_ready = are_ready
        self._changed.set()
        self._changed = asyncio.Event()

    async def _beat(self) -> None:
        while True:
            self._link.tell("note_beat", self._is_ready())
            await asyncio.sleep(BEAT_S)
