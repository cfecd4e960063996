"""The order in which idle blocks leave the cache: GreedyDual, with tails before their prefixes."""

import heapq
import itertools
from collections import OrderedDict
from dataclasses import dataclass

_MAX_WEIGHT = 4  # so that a prefix that was once popular does not stay for good


@dataclass(slots=True, eq=False)
class CacheEntry:
    """One stay of a hash in one block. The block's bytes do not change while the pool lists it."""

    hash: bytes
    parent: bytes | None
    depth: int
    block: int
    hits: int = 0
    priority: float = 0.0


class EvictionOrder:
    """A block's priority is its worth, on top of the priority of the last block that left."""

    def __init__(self, cost_growth: float) -> None:
        self.reused = 0  # of its blocks, those that have had a hit
        self._cost_growth = cost_growth
        self._floor = 0.0
        self._heap: list[tuple[float, int, CacheEntry]] = []  # the removed leave it lazily
        self._tickets: dict[CacheEntry, int] = {}  # of those that are truly in the heap
        self._doomed: OrderedDict[CacheEntry, None] = OrderedDict()  # these go first
        self._count = itertools.count()

    def __len__(self) -> int:
        return len(self._tickets) + len(self._doomed)

    def value(self, entry: CacheEntry, tail_priority: float) -> float:
        """Renew its priority after a use. It is never below that of the blocks after it."""
        worth = min(1 + entry.hits, _MAX_WEIGHT) * (1 + entry.depth * self._cost_growth)
        entry.priority = max(entry.priority, self._floor + worth, tail_priority)
        return entry.priority

    def add(self, entry: CacheEntry) -> None:
        """Of equal priorities, the one added first leaves first."""
        self.reused += entry.hits > 0
        self._tickets[entry] = ticket = next(self._count)
        heapq.heappush(self._heap, (entry.priority, ticket, entry))
        if len(self._heap) > 2 * len(self._tickets) + 64:
            self._heap = [item for item in self._heap if self._tickets.get(item[2]) == item[1]]
            heapq.heapify(self._heap)

    def remove(self, entry: CacheEntry) -> None:
        self.reused -= entry.hits > 0
        if self._tickets.pop(entry, None) is None:
            del self._doomed[entry]

    def pop(self) -> CacheEntry:
        entry = self._doomed.popitem(last=False)[0] if self._doomed else self._lowest()
        self.reused -= entry.hits > 0
        self._floor = max(self._floor, entry.priority)
        return entry

    def doom(self, count: int) -> list[CacheEntry]:
        """Fix which `count` blocks leave next, and give those that are new among them."""
        fresh = [self._lowest() for _ in range(min(count - len(self._doomed), len(self._tickets)))]
        self._doomed.update(dict.fromkeys(fresh))
        return fresh

    def _lowest(self) -> CacheEntry:
        while True:
            _, ticket, entry = heapq.heappop(self._heap)
            if self._tickets.get(entry) == ticket:
                del self._tickets[entry]
                return entry
