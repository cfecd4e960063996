"""The order in which idle blocks leave the cache: GreedyDual, with tails before their prefixes.

Blocks that are kept for a later turn leave after all others, within their tenant's share.
"""

import heapq
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.core.tenancy import Tenancy
from splitserve.engine.cache_shares import CacheShares


class EvictionPolicy(NamedTuple):
    cost_growth: float = 0.0  # each block costs so much more to compute than the one before
    kept_share: float = 0.0  # the part of the cache that may be kept for later turns
    max_weight: int = (
        4  # of its hits, so that a prefix that was once popular does not stay for good
    )


LRU = EvictionPolicy(max_weight=1)


@dataclass(slots=True, eq=False)
class CacheEntry:
    """One stay of a hash in one block. The block's bytes do not change while the pool lists it."""

    hash: bytes
    # The first group's block before it, or for another group's block, the one at its own depth.
    follows: bytes | None
    depth: int
    block: int
    group: int = 0
    needs_chain: bool = True  # it is of no use without the block that it follows
    joined: Sequence[int] = ()  # all the blocks of a snapshot, of which `block` is the first
    size: int = 1  # the room that it takes, in blocks
    hits: int = 0
    priority: float = 0.0
    tenancy: Tenancy | None = None  # whose share it counts towards
    kept_until_ms: float = 0.0  # 0 if it is not kept. It is never before that of a later block.

    @property
    def parent(self) -> bytes | None:
        """The block without which a tier does not keep it."""
        return self.follows if self.needs_chain else None

    @property
    def blocks(self) -> Sequence[int]:
        return self.joined or (self.block,)


class _Place(NamedTuple):
    """An entry's place in a heap. An entry that is removed leaves it behind."""

    kept_until_ms: float
    priority: float
    serial: int
    entry: CacheEntry


def _turn(heap: list[_Place]) -> tuple[float, int]:
    return heap[0].priority, heap[0].serial


class EvictionOrder:
    """A block's priority is its worth, on top of the priority of the last block that left."""

    def __init__(self, policy: EvictionPolicy) -> None:
        self.blocks = 0
        self.reused = 0  # of its blocks, those that have had a hit
        self.now_ms = 0.0  # its owner keeps it current
        self._chosen_blocks = 0
        self._policy = policy
        self._shares = CacheShares(policy.kept_share)
        self._floor = 0.0
        self._ordinary: list[_Place] = []  # a heap, as are the kept ones of each tenant
        self._kept = defaultdict[Tenancy, list[_Place]](list)
        self._places: dict[CacheEntry, _Place] = {}  # those in the heaps that are still good
        self._pinned: dict[CacheEntry, int] = {}  # with their serials
        self._vacated = 0  # places, since the heaps were last rebuilt
        self._chosen: OrderedDict[CacheEntry, None] = OrderedDict()  # the offload candidates
        self._count = itertools.count()

    def value(self, entry: CacheEntry, tail_priority: float) -> float:
        """Renew its priority after a use. It is never below that of the blocks after it."""
        weight = min(1 + entry.hits, self._policy.max_weight)
        worth = weight * (1 + entry.depth * self._policy.cost_growth)
        entry.priority = max(entry.priority, self._floor + worth, tail_priority)
        return entry.priority

    def add(self, entry: CacheEntry) -> None:
        """Of equal priorities, the one added first leaves first."""
        if entry.kept_until_ms <= self.now_ms:
            entry.kept_until_ms = 0.0
        self._count_blocks(entry, entry.size)
        self._count_share(entry, entry.size)
        self._push(entry, next(self._count))

    def remove(self, entry: CacheEntry) -> None:
        self._count_blocks(entry, -entry.size)
        if entry in self._chosen:
            del self._chosen[entry]
            self._chosen_blocks -= entry.size
        else:
            self._count_share(entry, -entry.size)
            if self._pinned.pop(entry, None) is None:
                self._vacate(entry)

    def pin(self, entry: CacheEntry) -> None:
        """It cannot leave for now, and still counts towards its tenant's share."""
        self._pinned[entry] = self._places[entry].serial
        self._vacate(entry)

    def unpin(self, entry: CacheEntry) -> None:
        self._push(entry, self._pinned.pop(entry))

    def pop(self) -> CacheEntry:
        if self._chosen:
            entry, _ = self._chosen.popitem(last=False)
            self._chosen_blocks -= entry.size
        else:
            entry = self._take_next()
        self._count_blocks(entry, -entry.size)
        self._floor = max(self._floor, entry.priority)
        return entry

    def choose_next(self, blocks: int) -> list[CacheEntry]:
        """Fix which entries leave next, to free so many blocks. Gives the new ones among them."""
        fresh = []
        while self._chosen_blocks < blocks and self._places:
            fresh.append(self._take_next())
            self._chosen_blocks += fresh[-1].size
        self._chosen.update(dict.fromkeys(fresh))
        return fresh

    def has_unprotected(self) -> bool:
        """Whether a block could leave that is not kept within its tenant's share."""
        return bool(self._unprotected())

    def _unprotected(self) -> list[list[_Place]]:
        """What a tenant keeps beyond its share competes like any other block."""
        heaps = [self._ordinary]
        if self._kept:
            self._expire()
            heaps += [heap for tenant, heap in self._kept.items() if self._shares.is_full(tenant)]
        return [heap for heap in heaps if self._first(heap)]

    def _take_next(self) -> CacheEntry:
        heaps = self._unprotected() or self._kept.values()
        entry = heapq.heappop(min(heaps, key=_turn)).entry
        del self._places[entry]
        self._count_share(entry, -entry.size)
        return entry

    def _expire(self) -> None:
        for tenancy, heap in list(self._kept.items()):
            while (place := self._first(heap)) and place.kept_until_ms <= self.now_ms:
                entry = heapq.heappop(heap).entry
                self._count_share(entry, -entry.size)
                entry.kept_until_ms = 0.0
                self._count_share(entry, entry.size)
                self._push(entry, place.serial)
            if not heap:
                del self._kept[tenancy]

    def _first(self, heap: list[_Place]) -> _Place | None:
        while heap and not self._is_good(heap[0]):
            heapq.heappop(heap)
        return heap[0] if heap else None

    def _is_good(self, place: _Place) -> bool:
        return self._places.get(place.entry) is place

    def _push(self, entry: CacheEntry, serial: int) -> None:
        self._places[entry] = place = _Place(entry.kept_until_ms, entry.priority, serial, entry)
        heap = (
            self._kept[entry.tenancy] if entry.kept_until_ms and entry.tenancy else self._ordinary
        )
        heapq.heappush(heap, place)

    def _vacate(self, entry: CacheEntry) -> None:
        del self._places[entry]
        self._vacated += 1
        if self._vacated > len(self._places) + 64:
            self._vacated = 0
            for heap in (self._ordinary, *self._kept.values()):
                heap[:] = filter(self._is_good, heap)
                heapq.heapify(heap)

    def _count_blocks(self, entry: CacheEntry, change: int) -> None:
        self.blocks += change
        if entry.hits:
            self.reused += change

    def _count_share(self, entry: CacheEntry, change: int) -> None:
        self._shares.count(entry.tenancy, change, is_kept=entry.kept_until_ms > 0)
