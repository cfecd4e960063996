"""Tells a worker of this router's load on it, and takes in the other routers' loads.

Arrival rates fade with time alone. Each router fades the others' itself, so idle ones say nothing.
"""

import functools
import math
import random

from splitserve.core.traffic import RATE_WINDOW_MS
from splitserve.router.placement.load import Account, WorkerLoad
from splitserve.v1 import decode_pb2 as pb


class LoadExchange:
    def __init__(self, account: Account) -> None:
        self.routers = 1  # that the worker has
        self._account = account
        # It breaks ties between equal ranks, and is the whole rank at a worker that gives none.
        self._fraction = account.rank = random.random()
        self._told: WorkerLoad | None = None  # without its rates
        self._faded_ms = 0.0

    def has_news(self, now_ms: float) -> bool:
        """A backlog shrinks with time, and a router that has just come has heard nothing."""
        return self._told != _faded(self._account.own(now_ms), math.inf)

    def tell(self, now_ms: float) -> pb.Load:
        load = self._account.own(now_ms)
        self._told = _faded(load, math.inf)
        return pb.Load(**load._asdict())

    def hear(self, others: pb.RouterLoads, now_ms: float, is_quiet: bool) -> None:
        """A quiet worker is slow to tell that their backlog has shrunk."""
        self._account.others_ms = now_ms if is_quiet else math.inf
        loads = [
            _faded(WorkerLoad(*(getattr(load, name) for name in WorkerLoad._fields)), load.age_ms)
            for load in others.loads
        ]
        self._account.others = functools.reduce(WorkerLoad.plus, loads) if loads else None
        self.routers = others.routers or len(loads) + 1
        self._account.rank = (others.rank + self._fraction) / (others.routers or 1)
        self._faded_ms = now_ms
        if not loads:  # alone, it tells nothing, and what the worker has goes stale
            self._told = None

    def fade(self, now_ms: float) -> None:
        if self._account.others:
            self._account.others = _faded(self._account.others, now_ms - self._faded_ms)
            self._faded_ms = now_ms


def _faded(load: WorkerLoad, age_ms: float) -> WorkerLoad:
    fade = math.exp(-age_ms / RATE_WINDOW_MS)
    return load._replace(
        prompts_per_ms=load.prompts_per_ms * fade, prompt_share=load.prompt_share * fade
    )
