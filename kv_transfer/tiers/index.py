"""Which blocks a tier holds. A block needs its parent there, so only the ends of chains leave."""

from collections import Counter
from dataclasses import replace

from splitserve.engine.eviction import CacheEntry, EvictionOrder


class TierIndex:
    def __init__(self, capacity_blocks: int, cost_growth: float) -> None:
        self.entries: dict[bytes, CacheEntry] = {}
        self.blocks = 0
        self._capacity = capacity_blocks
        self._children: Counter[bytes | None] = Counter()
        self._leaves = EvictionOrder(cost_growth)

    def make_room(self, parent: bytes | None, size: int = 1) -> list[CacheEntry] | None:
        """Evict for a child of `parent`, and give those that left. None if it has no place."""
        above = self.entries.get(parent) if parent else None
        depth = above.depth + 1 if above else 0
        if (parent and not above) or depth + size > self._capacity:
            return None
        evicted = []
        self._add_child(parent)
        while self.blocks + size > self._capacity:
            evicted.append(self._leaves.pop())
            self._forget(evicted[-1])
        self._remove_child(parent)
        return evicted

    def add(self, original: CacheEntry) -> None:
        entry = self.entries[original.hash] = replace(original, priority=0.0)
        self.blocks += entry.size
        self._add_child(entry.parent)
        self._leaves.value(entry, 0)
        if not self._children[entry.hash]:
            self._leaves.add(entry)

    def renew(self, block_hash: bytes, hits: int) -> None:
        if entry := self.entries.get(block_hash):
            self._add_child(block_hash)
            entry.hits += hits
            self._leaves.value(entry, 0)
            self._remove_child(block_hash)

    def drop(self, block_hash: bytes) -> CacheEntry | None:
        """Its descendants stay, and are of use again once it is back."""
        if entry := self.entries.get(block_hash):
            if not self._children[block_hash]:
                self._leaves.remove(entry)
            self._forget(entry)
        return entry

    def _forget(self, entry: CacheEntry) -> None:
        del self.entries[entry.hash]
        self.blocks -= entry.size
        self._remove_child(entry.parent)

    def _add_child(self, parent: bytes | None) -> None:
        self._children[parent] += 1
        if self._children[parent] == 1 and parent in self.entries:
            self._leaves.remove(self.entries[parent])

    def _remove_child(self, parent: bytes | None) -> None:
        self._children[parent] -= 1
        if not self._children[parent]:
            del self._children[parent]
            if parent in self.entries:
                self._leaves.add(self.entries[parent])
