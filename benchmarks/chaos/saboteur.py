"""Decides when each fault strikes, and whom.

Each fault has its share of the requests. They are sent once the cluster can bear the fault, which
strikes as they stream. So a slow recovery uses up no requests, and no fault finds none.
"""

import asyncio
import itertools
import random
import sys
import time
from collections.abc import Sequence

from benchmarks.chaos.cluster import Cluster, Router, Worker
from benchmarks.chaos.faults import KINDS, Fault, Kind
from benchmarks.chaos.requests import Request
from benchmarks.chaos.traffic import Traffic

_FLOWING = 3  # streams on one router, for which a fault waits
_EXTRA_ROUNDS = 3
Views = dict[Router, list[Worker]]


class Saboteur:
    def __init__(self, cluster: Cluster, traffic: Traffic, rng: random.Random) -> None:
        self.faults: list[Fault] = []
        self._cluster, self._traffic, self._rng = cluster, traffic, rng

    def of_kind(self, kind: Kind) -> list[Fault]:
        return [fault for fault in self.faults if fault.kind is kind]

    async def run(self, kinds: list[Kind], requests: Sequence[Request]) -> None:
        """A kind that has met no stream by the end is tried again, with requests sent before."""
        numbered, count = list(enumerate(requests)), len(kinds)
        shares = itertools.cycle([numbered[first::count] for first in range(count)])

        async def strike_all(in_lane: list[Kind]) -> None:
            for kind in in_lane:
                await self._strike(kind, next(shares))

        for _ in range(1 + _EXTRA_ROUNDS):
            async with asyncio.TaskGroup() as group:
                for lane in dict.fromkeys(kind.lane for kind in kinds):
                    group.create_task(strike_all([kind for kind in kinds if kind.lane == lane]))
            await self._traffic.finish()
            kinds = [kind for kind in KINDS if not any(each.met for each in self.of_kind(kind))]

    async def _strike(self, kind: Kind, share: list[tuple[int, Request]]) -> None:
        traffic, cluster = self._traffic, self._cluster

        async def bearing() -> Views | None:
            """Whatever it hits, a router must be left that hears a worker that is left."""
            least = 2 if kind.lane == "workers" else 1
            views = {r: seen for r, seen in (await cluster.views()).items() if len(seen) >= least}
            return views if len(views) >= (1 if kind.lane == "services" else 2) else None

        async def ready() -> Views | None:
            return None if traffic.has_backlog else await bearing()

        views = await cluster.until(ready, "able to bear another fault")
        traffic.send(share)
        await self._until_flowing(list(views))
        while kind.lane == "workers":  # whose reports are a moment behind
            views = await cluster.until(bearing, "able to bear another fault")
            if traffic.is_idle or any(worker["running"] for worker in next(iter(views.values()))):
                break
            await asyncio.sleep(0.05)
        router = max(views, key=lambda router: len(traffic.flowing(router)))
        workers = [worker for worker in views[router] if worker["running"]] or views[router]
        fault = Fault(kind, len(self.of_kind(kind)), cluster, router, self._rng.choice(workers))
        self.faults.append(fault)
        victim = router.name if kind.lane == "routers" else ""
        victim = fault.worker["id"] if kind.proof == "moved" else victim
        say(f"fault {len(self.faults)}, request {len(traffic.streams)}: {kind.name} {victim}")
        async with kind.harm(fault):
            fault.exposed = traffic.flowing(router) if kind.lane == "routers" else [*traffic.open]
            await asyncio.sleep(fault.duration_s)

    async def _until_flowing(self, routers: list[Router]) -> None:
        traffic = self._traffic
        while not traffic.is_idle and all(len(traffic.flowing(r)) < _FLOWING for r in routers):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def say(text: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {text}".rstrip(), file=sys.stderr, flush=True)
