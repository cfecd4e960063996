"""The order in which idle blocks leave the cache: GreedyDual, with tails before their prefixes.

Blocks that are kept for a later turn leave after all others, within their tenant's share.
"""

import heapq
import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.core.tenancy import Tenancy
from splitserve.engine.cache_shares import CacheShares

_RUN_ENTRIES = 64  # that leave between two looks at every tenant's share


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
    def keeper(self) -> Tenancy | None:
        return self.tenancy if self.kept_until_ms else None

    @property
    def blocks(self) -> Sequence[int]:
        return self.joined or (self.block,)


class _Place(NamedTuple):
    """An entry's place in a heap. An entry that is removed leaves it behind."""

    priority: float
    serial: int
    entry: CacheEntry


class EvictionOrder:
    """A block's priority is its worth, on top of the priority of the last block that left."""

    def __init__(self, policy: EvictionPolicy) -> None:
        self.blocks = 0
        self.reused = 0  # of its blocks, those that have had a hit
        self.now_ms = 0.0
        self._chosen_blocks = 0
        self._policy = policy
        self._shares = CacheShares(policy.kept_share)
        self._floor = 0.0
        self._heaps = defaultdict[Tenancy | None, list[_Place]](list)  # by `CacheEntry.keeper`
        self._places: dict[CacheEntry, _Place] = {}  # those in the heaps that are still good
        self._pinned: dict[CacheEntry, int] = {}  # with their serials
        self._vacated = 0  # places, since the heaps were last rebuilt
        self._kept_until = defaultdict[float, set[CacheEntry]](set)
        self._next_expiry_ms = math.inf  # or earlier
        self._chosen: OrderedDict[CacheEntry, None] = OrderedDict()  # the offload candidates
        self._count = itertools.count()

    def set_clock(self, now_ms: float) -> None:
        """Blocks whose time is up become like any others."""
        self.now_ms = now_ms
        if now_ms < self._next_expiry_ms:
            return
        for until_ms in [each for each in self._kept_until if each <= now_ms]:
            for entry in list(self._kept_until[until_ms]):
                self._leave_share(entry)
                entry.kept_until_ms = 0.0
                self._enter_share(entry)
                if entry in self._places:
                    self._push(entry, self._vacate(entry))
        self._next_expiry_ms = min(self._kept_until, default=math.inf)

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
        self._enter_share(entry)
        self._push(entry, next(self._count))

    def remove(self, entry: CacheEntry) -> None:
        self._count_blocks(entry, -entry.size)
        if entry in self._chosen:
            del self._chosen[entry]
            self._chosen_blocks -= entry.size
        else:
            self._leave_share(entry)
            if self._pinned.pop(entry, None) is None:
                self._vacate(entry)

    def pin(self, entry: CacheEntry) -> None:
        """It cannot leave for now, and still counts towards its tenant's share."""
        self._pinned[entry] = self._vacate(entry)

    def unpin(self, entry: CacheEntry) -> None:
        self._push(entry, self._pinned.pop(entry))

    def has_unprotected(self) -> bool:
        """Whether a block could leave that is not kept within its tenant's share."""
        return any(self._first(k) and self._is_unprotected(k) for k in self._heaps)

    def pop(self, blocks: int) -> list[CacheEntry]:
        """The entries that leave, to free at least so many blocks."""
        self.choose_next(blocks)
        leaving = []
        while blocks > 0:
            entry = next(iter(self._chosen))
            self.remove(entry)
            self._floor = max(self._floor, entry.priority)
            blocks -= entry.size
            leaving.append(entry)
        return leaving

    def choose_next(self, blocks: int) -> list[CacheEntry]:
        """Fix which entries leave next, to free so many blocks. Gives the new ones among them."""
        fresh, lowest_first = [], self._take_lowest()
        while self._chosen_blocks < blocks and (entry := next(lowest_first, None)):
            fresh.append(entry)
            self._chosen_blocks += entry.size
        self._chosen.update(dict.fromkeys(fresh))
        return fresh

    def _take_lowest(self) -> Iterator[CacheEntry]:
        """What a tenant keeps within its share goes last. The rest competes like any other."""
        while self._places:
            heads = [(place, keeper) for keeper in self._heaps if (place := self._first(keeper))]
            unprotected = [head for head in heads if self._is_unprotected(head[1])]
            heads = unprotected or heads
            heapq.heapify(heads)
            for _ in range(_RUN_ENTRIES):
                if not heads:
                    break
                (_, _, entry), keeper = heapq.heappop(heads)
                heapq.heappop(self._heaps[keeper])
                del self._places[entry]
                self._leave_share(entry)
                yield entry
                if (place := self._first(keeper)) and self._is_unprotected(keeper):
                    heapq.heappush(heads, (place, keeper))

    def _is_unprotected(self, keeper: Tenancy | None) -> bool:
        return keeper is None or self._shares.is_full(keeper)

    def _first(self, keeper: Tenancy | None) -> _Place | None:
        heap = self._heaps[keeper]
        while heap and not self._is_good(heap[0]):
            heapq.heappop(heap)
        return heap[0] if heap else None

    def _is_good(self, place: _Place) -> bool:
        return self._places.get(place.entry) is place

    def _push(self, entry: CacheEntry, serial: int) -> None:
        self._places[entry] = place = _Place(entry.priority, serial, entry)
        heapq.heappush(self._heaps[entry.keeper], place)

    def _vacate(self, entry: CacheEntry) -> int:
        """Gives its serial."""
        serial = self._places.pop(entry).serial
        self._vacated += 1
        if self._vacated > len(self._places) + 64:
            self._vacated = 0
            for heap in self._heaps.values():
                heap[:] = filter(self._is_good, heap)
                heapq.heapify(heap)
        return serial

    def _count_blocks(self, entry: CacheEntry, change: int) -> None:
        self.blocks += change
        if entry.hits:
            self.reused += change

    def _enter_share(self, entry: CacheEntry) -> None:
        until_ms = entry.kept_until_ms
        self._shares.count(entry.tenancy, entry.size, is_kept=until_ms > 0)
        if until_ms:
            self._kept_until[until_ms].add(entry)
            self._next_expiry_ms = min(self._next_expiry_ms, until_ms)

    def _leave_share(self, entry: CacheEntry) -> None:
        until_ms = entry.kept_until_ms
        self._shares.count(entry.tenancy, -entry.size, is_kept=until_ms > 0)
        if until_ms:
            self._kept_until[until_ms].remove(entry)
            if not self._kept_until[until_ms]:
                del self._kept_until[until_ms]
