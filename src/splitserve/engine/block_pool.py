"""Who uses which KV block, and which blocks the prefix cache remembers. Holds no tensor.

A recurrent state takes several blocks. They are joined, and the first stands for them all.
"""

import itertools
import math
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from splitserve.core.tenancy import Tenancy
from splitserve.engine.eviction import CacheEntry, EvictionOrder, EvictionPolicy

_BURST_MEMORY = 4  # a large allocation is forgotten after so many times its blocks
_MAX_SUSPECTS = 1 << 16

BlockChanges = dict[bytes, CacheEntry | None]  # the keys that were gained, and with None those lost


@dataclass(frozen=True, slots=True)
class Ledger:
    total: int
    free: int  # hold nothing
    cached: int  # hold a prefix that nobody uses now; evicted on demand
    in_use: int
    spare: int  # the free and the cached, less those that have had a hit


class BlockPool:
    def __init__(self, total: int, policy: EvictionPolicy) -> None:
        self.total = total
        self.policy = policy
        self.touched = 0  # blocks that have ever been allocated
        self.entries: dict[bytes, CacheEntry] = {}  # other threads may look one up
        self._users: dict[int, int] = {}
        self._joined: dict[int, Sequence[int]] = {}  # by the first
        self._free = list(reversed(range(total)))  # a stack, so that few pages are ever touched
        self._idle = EvictionOrder(policy)
        self._entry_of: dict[int, CacheEntry] = {}
        self._changes: BlockChanges = {}
        self._twins: dict[int, CacheEntry] = {}  # blocks whose hash another block has listed
        self._burst_blocks = 0.0  # the largest recent allocation
        self._suspects: OrderedDict[bytes, None] = OrderedDict()  # the oldest first

    @property
    def available(self) -> int:
        return len(self._free) + self._idle.blocks

    def set_clock(self, now_ms: float) -> None:
        self._idle.set_clock(now_ms)

    def ledger(self) -> Ledger:
        spare = self.available - self._idle.reused
        in_use = self.total - self.available
        return Ledger(self.total, len(self._free), self._idle.blocks, in_use, spare)

    def longest_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        entries = itertools.takewhile(bool, map(self.entries.get, hashes))
        return [entry.block for entry in entries if entry]

    def still_lists(self, entries: Iterable[CacheEntry]) -> bool:
        """For any thread. If so, the bytes that were read from their blocks are right."""
        return all(self.entries.get(entry.hash) is entry for entry in entries)

    def idle_among(self, blocks: Iterable[int]) -> int:
        """How many of `blocks` would leave `available` if they were shared."""
        return sum(self._entry_of[block].size for block in blocks if block not in self._users)

    def share(self, blocks: Iterable[int], hit: bool = False) -> None:
        """Add a user to blocks that are cached or in use."""
        for block in blocks:
            users = self._users.get(block, 0)
            if not users:
                self._idle.remove(self._entry_of[block])
            self._users[block] = users + 1
            if hit:
                self._entry_of[block].hits += 1

    def allocate(self, count: int) -> list[int]:
        blocks = self._take(count)
        self._users.update(dict.fromkeys(blocks, 1))
        return blocks

    def allocate_joined(self, count: int) -> Sequence[int]:
        blocks = array("i", self._take(count))
        self._users[blocks[0]] = 1
        self._joined[blocks[0]] = blocks
        return blocks

    def joined(self, first: int) -> Sequence[int]:
        return self._joined[first]

    def commit(self, entry: CacheEntry) -> None:
        """Publish a block that is in use. If its twin got there first, it stays private."""
        block = entry.block
        if joined := self._joined.get(block):
            entry.joined, entry.size = joined, len(joined)
        if entry.hash not in self.entries:
            self._list(entry)
        elif block not in self._entry_of:
            self._twins[block] = entry

    def release(self, blocks: Sequence[int]) -> None:
        """`blocks` are in the order of their tokens."""
        tail_priority = 0.0
        for block in reversed(blocks):
            if self._users[block] == 1 and block in self._twins:
                tail_priority = self._retire_twin(self._twins.pop(block), tail_priority)
            if entry := self._entry_of.get(block):
                tail_priority = self._idle.value(entry, tail_priority)
            self._users[block] -= 1
            if self._users[block] == 0:
                del self._users[block]
                if entry:
                    self._idle.add(entry)
                else:
                    self._free += self._joined.pop(block, (block,))

    def keep(self, entries: Sequence[CacheEntry], tenancy: Tenancy, keep_ms: float) -> None:
        """For so long they leave after other blocks. They are in the order of their tokens."""
        until_ms = self._idle.now_ms + keep_ms
        for entry in reversed(entries):
            is_idle = entry.block not in self._users
            if is_idle:
                self._idle.remove(entry)
            entry.tenancy, entry.kept_until_ms = tenancy, max(entry.kept_until_ms, until_ms)
            if is_idle:
                self._idle.add(entry)

    def drop_unused(self, entry: CacheEntry) -> None:
        """Free it ahead of its turn, unless it is in use, is kept, or has had a hit."""
        is_wanted = entry.block in self._users or entry.kept_until_ms or entry.hits
        if self.still_lists([entry]) and not is_wanted:
            self._drop(entry)

    def distrust(self, blocks: Iterable[int], hashes: Sequence[bytes]) -> None:
        """Any of a sequence's blocks may hold NaN: unlist them, so that their release frees them.

        A tier or a peer may have copies, so their hashes are suspect from now on.
        """
        for block in blocks:
            self._twins.pop(block, None)
            if entry := self._entry_of.get(block):
                self._drop(entry)
        for block_hash in reversed(hashes):  # so that a prefix is forgotten after its tail
            self._suspects[block_hash] = None
            self._suspects.move_to_end(block_hash)
        while len(self._suspects) > _MAX_SUSPECTS:
            self._suspects.popitem(last=False)

    def is_suspect(self, hashes: Sequence[bytes], depth: int) -> bool:
        """If so, the chain is to be computed from `depth` on, and not filled. For any thread."""
        return depth < len(hashes) and hashes[depth] in self._suspects

    def take_changes(self) -> BlockChanges:
        """Since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def take_offload_candidates(self, tier_blocks: int) -> list[CacheEntry]:
        """Those that have come within a quarter of the pool, or one prompt, of being evicted.

        They take up a tier while they are still here, so they never fill more than half of it.
        """
        lead = max(min(self.total, tier_blocks) / 4, min(self._burst_blocks, tier_blocks / 2))
        return self._idle.choose_next(math.ceil(lead) - len(self._free))

    def _list(self, entry: CacheEntry) -> None:
        self.entries[entry.hash] = self._entry_of[entry.block] = entry
        self._changes[entry.hash] = entry

    def _unlist(self, entry: CacheEntry) -> None:
        del self.entries[entry.hash], self._entry_of[entry.block]
        self._changes[entry.hash] = None

    def _drop(self, entry: CacheEntry) -> None:
        self._unlist(entry)
        if entry.block not in self._users:
            self._idle.remove(entry)
            self._free += self._joined.pop(entry.block, (entry.block,))

    def _retire_twin(self, private: CacheEntry, tail_priority: float) -> float:
        """The blocks after it hang off the listed one, which must outlast them."""
        listed = self.entries.get(private.hash)
        if not listed:
            self._list(private)
            return tail_priority
        priority = self._idle.value(listed, tail_priority)
        if listed.block not in self._users:
            self._idle.remove(listed)
            self._idle.add(listed)
        return priority

    def _take(self, count: int) -> list[int]:
        if count > self.available:
            raise ValueError(f"{count} blocks wanted; {self.available} available")
        free = self._free
        first = max(len(free) - count, 0)
        blocks = free[first:][::-1]
        del free[first:]
        self.touched = max(self.touched, self.total - first)
        for entry in self._idle.pop(count - len(blocks)) if len(blocks) < count else ():
            self._unlist(entry)
            blocks += self._joined.pop(entry.block, (entry.block,))
        free += blocks[count:]
        self._burst_blocks = max(self._burst_blocks - count / _BURST_MEMORY, count)
        return blocks[:count]
