"""Cuts a large fleet down to the few workers that a request is priced on, without a scan."""

import heapq
import random
from collections.abc import Hashable, Iterable, Mapping

from splitserve.core.holding import Holding
from splitserve.router.placement.facts import Worker

SMALL_GROUP = 32  # workers; while no group has more, every worker is on every shortlist
_DRAWN, _HOLDERS = 5, 2  # of each group


class WorkerIndex:
    """The workers that may take a request. It is made anew when they, or the home, change."""

    def __init__(self, workers: Iterable[Worker]) -> None:
        self.workers = list(workers)
        self.by_account = {worker.account: worker for worker in self.workers}
        groups = grouped(self.workers)
        self.is_large = any(len(group) > SMALL_GROUP for group in groups)
        self._homes = [_home_of(group) for group in groups]
        self.home = self.workers
        if self.is_large:
            self.home = [worker for home in self._homes for worker in home]

    def draw(self, rng: random.Random) -> list[Worker]:
        if not self.is_large:
            return self.workers
        return [w for home in self._homes for w in rng.sample(home, min(len(home), _DRAWN))]


def grouped(workers: Iterable[Worker]) -> list[list[Worker]]:
    """The workers of a group can stand in for each other."""
    groups: dict[Hashable, list[Worker]] = {}
    for worker in workers:
        groups.setdefault((worker.role, worker.pool, worker.kv_key), []).append(worker)
    return list(groups.values())


def best_holders(holdings: Mapping[Worker, Holding], drawn: list[Worker]) -> list[Worker]:
    """Drawn workers win a tie, or every router would crowd the same holders of a system prompt."""
    holders = dict.fromkeys([*filter(holdings.__contains__, drawn), *holdings])
    return [
        worker
        for group in grouped(holders)
        for worker in heapq.nlargest(_HOLDERS, group, key=holdings.__getitem__)
    ]


def _home_of(group: list[Worker]) -> list[Worker]:
    """All of it, if too few of the home are left to choose among."""
    home = [worker for worker in group if worker.account.is_home]
    return home if len(home) >= SMALL_GROUP // 2 else group
