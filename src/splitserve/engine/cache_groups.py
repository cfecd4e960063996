"""Which blocks a sequence holds in a cache group of attention layers. `KVCache` drives them."""

import abc
from array import array
from collections.abc import Callable, Iterable
from collections.abc import Sequence as ListOf

from splitserve.core.cache_layout import BlockRun, CacheLayout, block_key
from splitserve.core.tenancy import Tenancy
from splitserve.engine.batch import NO_BLOCK
from splitserve.engine.block_pool import BlockPool
from splitserve.engine.eviction import CacheEntry
from splitserve.engine.sequence import Sequence

Release = Callable[[ListOf[int]], None]  # once no step in flight can use them


class Group(abc.ABC):
    """Depths count whole blocks of tokens. A snapshot is known by the first of its blocks."""

    def __init__(self, index: int, layout: CacheLayout, pool: BlockPool, release: Release) -> None:
        self.index = index
        self._group = layout.groups[index]
        self._layout = layout
        self._pool = pool
        self._release = release

    def needs(self, depth: int, first: int = 0) -> range:
        """The depths of the blocks that take a sequence from depth `first` to `depth`."""
        return self._layout.needs(self._group, depth, first)

    def keys(self, hashes: list[bytes], depths: range) -> list[bytes]:
        own = hashes[depths.start : depths.stop]
        return [block_key(self.index, block_hash) for block_hash in own] if self.index else own

    def entries(self, hashes: list[bytes], depths: range) -> list[CacheEntry]:
        """Those of the blocks that the prefix cache has."""
        return list(filter(None, map(self._pool.entries.get, self.keys(hashes, depths))))

    def listed(self, hashes: list[bytes], depths: range) -> list[int]:
        return [entry.block for entry in self.entries(hashes, depths)]

    def publish(
        self, block: int, hashes: list[bytes], depth: int, tenancy: Tenancy | None = None
    ) -> CacheEntry:
        """Give the prefix cache a block."""
        key, before = block_key(self.index, hashes[depth]), depth if self.index else depth - 1
        follows = hashes[before] if before >= 0 else None
        entry = CacheEntry(key, follows, depth, block, self.index, self._layout.groups[0].keeps_all)
        entry.tenancy = tenancy
        self._pool.commit(entry)
        return entry

    @abc.abstractmethod
    def needed(self, sequence: Sequence, depth: int) -> int:
        """How many blocks it takes, beside those of its hit, if it is admitted at `depth`."""

    @abc.abstractmethod
    def attach(self, sequence: Sequence, depth: int, shared: list[int]) -> None:
        """Admit it at `depth`. It is already a user of `shared`."""

    @abc.abstractmethod
    def commit(self, sequence: Sequence, depth: int) -> None:
        """It has computed from `sequence.committed` to `depth`."""

    @abc.abstractmethod
    def jump(self, sequence: Sequence, depth: int, shared: list[int], filled: set[int]) -> None:
        """Go on from `depth` with `shared`. Its own `filled` blocks are no longer its to write."""

    @abc.abstractmethod
    def reserve(self, sequence: Sequence, depth: int) -> list[int]:
        """Blocks for a fill up to `depth` to write. The fill is one of their users."""

    @abc.abstractmethod
    def run(self, sequence: Sequence) -> BlockRun:
        """What a peer needs to go on from the sequence's last block boundary."""

    @abc.abstractmethod
    def held(self, sequence: Sequence) -> ListOf[int]:
        """In the order of their tokens."""


class PagedGroup(Group):
    """It gives each sequence a table, with a block for each depth."""

    def table(self, sequence: Sequence) -> "array[int]":
        return sequence.windows[self.index - 1] if self.index else sequence.blocks

    @abc.abstractmethod
    def missing(self, sequence: Sequence, tokens: int) -> int:
        """The blocks without which it cannot go on towards so many tokens."""

    def extend(self, sequence: Sequence, count: int) -> None:
        if count > 0:
            self.table(sequence).extend(self._pool.allocate(count))

    def attach(self, sequence: Sequence, depth: int, shared: list[int]) -> None:
        table = self.table(sequence)
        table.extend([NO_BLOCK] * (depth - len(shared)) + shared)
        self.extend(sequence, self.needed(sequence, depth))

    def commit(self, sequence: Sequence, depth: int) -> None:
        table = self.table(sequence)
        for complete in range(sequence.committed, depth):
            self.publish(table[complete], sequence.hashes, complete, sequence.tenancy)

    def reserve(self, sequence: Sequence, depth: int) -> list[int]:
        first = sequence.committed
        blocks = self.table(sequence)[first : first + len(self.needs(depth, first))].tolist()
        self._pool.share(blocks)
        return blocks

    def run(self, sequence: Sequence) -> BlockRun:
        depths = self.needs(sequence.committed)
        blocks = self.table(sequence)[depths.start : depths.stop].tolist()
        return BlockRun(self.index, depths.start, blocks)


class FullGroup(PagedGroup):
    """Keeps every token, as K and V or as a latent."""

    def needed(self, sequence: Sequence, depth: int) -> int:
        return self._layout.blocks_for(len(sequence.tokens)) - depth

    def missing(self, sequence: Sequence, tokens: int) -> int:
        return max(self._layout.blocks_for(tokens) - len(sequence.blocks), 0)

    def jump(self, sequence: Sequence, depth: int, shared: list[int], filled: set[int]) -> None:
        self._release(sequence.blocks[sequence.committed : depth])
        sequence.blocks[sequence.committed : depth] = array("i", shared)

    def held(self, sequence: Sequence) -> ListOf[int]:
        return sequence.blocks


class WindowGroup(PagedGroup):
    """Holds the window, and room for one chunk ahead of it.

    A block that leaves the window stays in the prefix cache only if it is part of a snapshot.
    """

    chunk_tokens = 1

    def needed(self, sequence: Sequence, depth: int) -> int:
        """A whole span, since a fill writes a window's worth of it."""
        return min(self._layout.blocks_for(len(sequence.tokens)) - depth, self._span)

    def missing(self, sequence: Sequence, tokens: int) -> int:
        blocks = self._layout.blocks_for(min(tokens, sequence.computed + 1))
        return max(blocks - len(self.table(sequence)), 0)

    def wanted(self, sequence: Sequence, tokens: int) -> int:
        """The blocks that would let it compute a whole chunk."""
        end = min(self._layout.blocks_for(tokens), self._start(sequence.committed) + self._span)
        return end - len(self.table(sequence))

    def commit(self, sequence: Sequence, depth: int) -> None:
        super().commit(sequence, depth)
        table = self.table(sequence)
        end = start = self._start(depth)
        while start and table[start - 1] != NO_BLOCK:
            start -= 1
        left, depths = table[start:end], range(start, end)
        table[start:end] = array("i", [NO_BLOCK]) * len(left)
        self._pool.release(left)  # at once: a step in flight begins at `depth` or later
        for old, key, block in zip(depths, self.keys(sequence.hashes, depths), left, strict=True):
            entry = self._pool.entries.get(key)
            if entry and entry.block == block and not self._is_in_snapshot(sequence, old):
                self._pool.drop_unused(entry)

    def jump(self, sequence: Sequence, depth: int, shared: list[int], filled: set[int]) -> None:
        table, first = self.table(sequence), sequence.committed
        start = self.needs(depth).start
        ahead = [block for block in table[first:] if block not in filled]
        kept = ahead[: self._layout.blocks_for(len(sequence.tokens)) - depth]
        blocks = [NO_BLOCK] * start + table[start:first].tolist() + shared + kept
        self._release([*_real(table[: min(start, first)]), *ahead[len(kept) :]])
        self._release([block for block in table[first:] if block in filled])
        table[:] = array("i", blocks)

    def held(self, sequence: Sequence) -> ListOf[int]:
        return _real(self.table(sequence))

    @property
    def _span(self) -> int:
        return self._layout.window_span(self._group, self.chunk_tokens)

    def _start(self, depth: int) -> int:
        """One block early, since a next turn or a move often branches off just before the end."""
        return self.needs(max(depth - 1, 0)).start

    def _is_in_snapshot(self, sequence: Sequence, depth: int) -> bool:
        interval = self._layout.snapshot_interval
        points = (depth // interval + 1) * interval, sequence.prompt_depth, sequence.branch_depth
        return any(depth in self.needs(point) for point in points)


def _real(blocks: Iterable[int]) -> list[int]:
    return [block for block in blocks if block != NO_BLOCK]
