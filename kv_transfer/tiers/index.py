"""Which blocks a tier holds. A block needs its parent there, so only the ends of chains leave."""

from collections import Counter
from dataclasses import replace

from splitserve.engine.eviction import CacheEntry, EvictionOrder, EvictionPolicy


class TierIndex:
    def __init__(self, capacity_blocks: int, policy: EvictionPolicy) -> None:
        self.entries: dict[bytes, CacheEntry] = {}
        self.blocks = 0
        self._capacity = capacity_blocks
        self._children: Counter[bytes | None] = Counter()
        self._order = EvictionOrder(policy)  # a block with a child is pinned

    def set_clock(self, now_ms: float) -> None:
        self._order.set_clock(now_ms)

    def make_room(self, parent: bytes | None, size: int = 1) -> list[CacheEntry]:
        """Evict for a child of `parent`, and give those that left. Then ask `has_room`."""
        above = self.entries.get(parent) if parent else None
        depth = above.depth + 1 if above else 0
        if (parent and not above) or depth + size > self._capacity:
            return []
        evicted: list[CacheEntry] = []
        self._add_child(parent)
        while self.blocks + size > self._capacity and self._order.has_unprotected():
            evicted += self._order.pop(1)
            self._forget(evicted[-1])
        self._remove_child(parent)
        return evicted

    def has_room(self, parent: bytes | None, size: int = 1) -> bool:
        return (not parent or parent in self.entries) and self.blocks + size <= self._capacity

    def add(self, original: CacheEntry) -> None:
        entry = self.entries[original.hash] = replace(original, priority=0.0)
        self.blocks += entry.size
        self._add_child(entry.parent)
        self._enter(entry)

    def renew(self, used: CacheEntry, hits: int) -> None:
        """`used` is the pool's entry, which may now be kept for longer, or the tier's own."""
        if entry := self.entries.get(used.hash):
            self._order.remove(entry)
            entry.hits += hits
            if used.kept_until_ms > entry.kept_until_ms:
                entry.tenancy, entry.kept_until_ms = used.tenancy, used.kept_until_ms
            self._enter(entry)

    def drop(self, block_hash: bytes) -> CacheEntry | None:
        """Its descendants stay, and are of use again once it is back."""
        if entry := self.entries.get(block_hash):
            self._order.remove(entry)
            self._forget(entry)
        return entry

    def _enter(self, entry: CacheEntry) -> None:
        self._order.value(entry, 0)
        self._order.add(entry)
        if self._children[entry.hash]:
            self._order.pin(entry)

    def _forget(self, entry: CacheEntry) -> None:
        del self.entries[entry.hash]
        self.blocks -= entry.size
        self._remove_child(entry.parent)

    def _add_child(self, parent: bytes | None) -> None:
        self._children[parent] += 1
        if self._children[parent] == 1 and parent in self.entries:
            self._order.pin(self.entries[parent])

    def _remove_child(self, parent: bytes | None) -> None:
        self._children[parent] -= 1
        if not self._children[parent]:
            del self._children[parent]
            if parent in self.entries:
                self._order.unpin(self.entries[parent])
