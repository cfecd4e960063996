"""The order in which idle blocks leave the cache: GreedyDual, with tails before their prefixes."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

_MAX_WEIGHT = 4  # so that a prefix that was once popular does not stay for good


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

    @property
    def parent(self) -> bytes | None:
        """The block without which a tier does not keep it."""
        return self.follows if self.needs_chain else None

    @property
    def blocks(self) -> Sequence[int]:
        return self.joined or (self.block,)


class EvictionOrder:
    """A block's priority is its worth, on top of the priority of the last block that left."""

    def __init__(self, cost_growth: float) -> None:
        self.blocks = 0
        self.reused = 0  # of its blocks, those that have had a hit
        self._chosen_blocks = 0
        self._cost_growth = cost_growth
        self._floor = 0.0
        self._heap: list[tuple[float, int, CacheEntry]] = []  # removed ones leave it lazily
        self._serials: dict[CacheEntry, int] = {}  # those in the heap that have not been removed
        self._chosen: OrderedDict[CacheEntry, None] = OrderedDict()  # the offload candidates
        self._count = itertools.count()

    def value(self, entry: CacheEntry, tail_priority: float) -> float:
        """Renew its priority after a use. It is never below that of the blocks after it."""
        worth = min(1 + entry.hits, _MAX_WEIGHT) * (1 + entry.depth * self._cost_growth)
        entry.priority = max(entry.priority, self._floor + worth, tail_priority)
        return entry.priority

    def add(self, entry: CacheEntry) -> None:
        """Of equal priorities, the one added first leaves first."""
        self._count_blocks(entry, entry.size)
        self._serials[entry] = serial = next(self._count)
        heapq.heappush(self._heap, (entry.priority, serial, entry))
        if len(self._heap) > 2 * len(self._serials) + 64:
            self._heap = [item for item in self._heap if self._serials.get(item[2]) == item[1]]
            heapq.heapify(self._heap)

    def remove(self, entry: CacheEntry) -> None:
        self._count_blocks(entry, -entry.size)
        if self._serials.pop(entry, None) is None:
            del self._chosen[entry]
            self._chosen_blocks -= entry.size

    def pop(self) -> CacheEntry:
        if self._chosen:
            entry, _ = self._chosen.popitem(last=False)
            self._chosen_blocks -= entry.size
        else:
            entry = self._lowest()
        self._count_blocks(entry, -entry.size)
        self._floor = max(self._floor, entry.priority)
        return entry

    def choose_next(self, blocks: int) -> list[CacheEntry]:
        """Fix which entries leave next, to free so many blocks. Gives the new ones among them."""
        fresh = []
        while self._chosen_blocks < blocks and self._serials:
            fresh.append(self._lowest())
            self._chosen_blocks += fresh[-1].size
        self._chosen.update(dict.fromkeys(fresh))
        return fresh

    def _count_blocks(self, entry: CacheEntry, change: int) -> None:
        self.blocks += change
        if entry.hits:
            self.reused += change

    def _lowest(self) -> CacheEntry:
        while True:
            _, serial, entry = heapq.heappop(self._heap)
            if self._serials.get(entry) == serial:
                del self._serials[entry]
                return entry
