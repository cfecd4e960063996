"""The KV cache as the scheduler sees it: what is cached, room for more, commit and free.

Only this module decides which blocks a sequence holds. The scheduler speaks in tokens, and the
counts of blocks that it gets are amounts of room, which it only compares with each other.
"""

from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from splitserve.core.block_hash import extend_hashes, reusable_blocks, salted
from splitserve.engine.block_pool import BlockPool
from splitserve.engine.eviction import CacheEntry
from splitserve.engine.sequence import Computed, Event, Reserved, Sequence
from splitserve.engine.step import SchedulerOutput


class LowerTiers(Protocol):
    """Where blocks go when they leave the pool."""

    least_blocks: int  # the capacity of the smallest tier

    def reloadable(self, hashes: list[bytes], first: int) -> int:
        """How many blocks of a chain, from `first` on, are better reloaded than computed."""

    def offload(self, entries: list[CacheEntry]) -> None:
        """Begin to copy blocks that will soon be evicted."""


class PrefixHit(NamedTuple):
    """The start of a sequence that need not be computed. It holds until the cache changes."""

    tokens: int
    blocks: list[int]
    parent: Sequence | None  # that holds the blocks, if they are not from the prefix cache


@dataclass(slots=True)
class PinnedPrefix:
    """Blocks that stay where they are while a peer reads them. It needs no slot and no step."""

    hashes: list[bytes]
    blocks: list[int] = field(default_factory=list)
    ready: int = 0  # the leading blocks that hold their tokens; the rest await a reload


class KVCache:
    """It belongs to the engine's thread, but for the methods that say otherwise."""

    def __init__(
        self, total_blocks: int, block_size: int, root: bytes = b"", cost_growth: float = 0.0
    ) -> None:
        self.total_blocks = total_blocks
        self.block_size = block_size
        self.root = root  # of every chain of hashes
        self.pool = BlockPool(total_blocks, cost_growth)
        self.tiers: LowerTiers | None = None
        self.events: list[Event] = []  # the scheduler adds its own, so that all stay in order
        # The scheduler's steps that have not ended. A block that they may use is not given out.
        self.in_flight: deque[SchedulerOutput] = deque()

    # What is cached

    def hash_prefix(self, tokens: list[int], salt: str) -> list[bytes]:
        """For any thread."""
        return extend_hashes([], salted(self.root, salt), tokens, self.block_size)

    def match(self, sequence: Sequence, parent: Sequence | None = None) -> PrefixHit:
        cacheable = self._cacheable_blocks(sequence)
        if parent:
            sequence.hashes = parent.hashes[:cacheable]
            blocks = parent.blocks[:cacheable].tolist()
        else:
            self._extend_hashes(sequence)
            blocks = self.pool.longest_prefix(sequence.hashes[:cacheable])
        return PrefixHit(len(blocks) * self.block_size, blocks, parent)

    def is_being_computed(
        self, sequence: Sequence, position: int, scheduled: SchedulerOutput | None
    ) -> bool:
        """Whether `scheduled`, or a step in flight, will cache the token at that position."""
        depth = position // self.block_size
        if depth >= self._cacheable_blocks(sequence):
            return False
        steps = (scheduled, *self.in_flight)
        return any(sequence.hashes[depth] in step.completes for step in steps if step)

    def reloadable(self, hashes: list[bytes], first: int) -> int:
        """How many blocks from `first` on to take from the lower tiers. For any thread."""
        if not self.tiers or self.pool.is_suspect(hashes, first):
            return 0
        return self.tiers.reloadable(hashes, first)

    # Room

    @property
    def available_blocks(self) -> int:
        return self.pool.available

    def held_blocks(self, sequence: Sequence) -> int:
        return len(sequence.blocks)

    def needed_blocks(self, sequence: Sequence, hit: PrefixHit) -> int:
        """How many of the available blocks `allocate` would take."""
        missing = self._blocks_for(len(sequence.tokens)) - len(hit.blocks)
        return missing + self.pool.idle_among(hit.blocks)

    def allocate(
        self, sequence: Sequence, hit: PrefixHit, scheduled: SchedulerOutput | None
    ) -> None:
        """Give it room for all its tokens. A forked sequence must then run in `scheduled`."""
        tokens, shared = len(sequence.tokens), len(hit.blocks)
        self.pool.share(hit.blocks, hit=not hit.parent)
        own = self.pool.allocate(self._blocks_for(tokens) - shared)
        sequence.blocks = array("i", hit.blocks + own)
        sequence.capacity = len(sequence.blocks) * self.block_size
        sequence.computed = hit.tokens
        self._set_committed(sequence, shared)
        if scheduled and hit.parent and hit.tokens < tokens - 1:
            source = hit.parent.blocks[shared]  # partly full, and each will write its own rest
            self.pool.share([source])
            scheduled.to_release.append([source])
            scheduled.copies.append((source, own[0]))
            sequence.computed = tokens - 1

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Give it room for so many tokens in all. If there is too little, it gets none."""
        missing = self._blocks_for(tokens) - len(sequence.blocks)
        if missing > self.pool.available:
            return False
        if missing > 0:
            sequence.blocks.extend(self.pool.allocate(missing))
            sequence.capacity += missing * self.block_size
        return True

    def catch_up(self, sequence: Sequence) -> None:
        """Take what other sequences have computed of its prompt since it was admitted."""
        if sequence.computed // self.block_size == sequence.committed:
            rest = sequence.hashes[sequence.committed : self._cacheable_blocks(sequence)]
            if blocks := self.pool.longest_prefix(rest):
                self.pool.share(blocks, hit=True)
                self._adopt(sequence, blocks)

    # Steps

    def note_chunk(
        self, scheduled: SchedulerOutput, sequence: Sequence, start: int, end: int
    ) -> None:
        """So that other prompts with this prefix wait for it, and do not compute it too."""
        size = self.block_size
        scheduled.completes.update(sequence.hashes[start // size : end // size])

    def release_after(self, ended: SchedulerOutput) -> None:
        for blocks in ended.to_release:
            self.pool.release(blocks)

    def commit(self, sequence: Sequence, tokens: int) -> None:
        """Its first `tokens` have been computed, so other sequences may use them."""
        complete = tokens // self.block_size
        self._extend_hashes(sequence)
        self._list(sequence, complete)
        self._set_committed(sequence, complete)
        if not sequence.params:
            self.events.append(Computed(sequence, sequence.blocks[:complete].tolist()))

    def free(self, sequence: Sequence) -> None:
        self._release(sequence.blocks)
        sequence.blocks = array("i")
        sequence.capacity = 0

    def distrust(self, sequence: Sequence) -> None:
        """Its KV may hold NaN, so none of it is used again, from here or from a copy."""
        self.pool.distrust(sequence.blocks, sequence.hashes)

    def offload(self) -> None:
        """Hand the lower tiers the blocks that are close to eviction."""
        if self.tiers and (entries := self.pool.take_offload_candidates(self.tiers.least_blocks)):
            self.tiers.offload(entries)

    # Blocks that come from outside the engine, or go there

    def begin_fill(self, sequence: Sequence, from_peer: bool) -> bool:
        """After `allocate`: reserve what a peer or a tier can supply. False if that is nothing."""
        first = sequence.committed
        hashes = sequence.hashes[: self._cacheable_blocks(sequence)]
        if from_peer and not self.pool.is_suspect(sequence.hashes, first):
            end = self._reusable_blocks(sequence)
        else:
            end = first + self.reloadable(hashes, first)
        blocks = sequence.blocks[first:end].tolist()
        if blocks:
            self.pool.share(blocks)
            self.events.append(Reserved(sequence, first, blocks, from_peer, hashes))
        elif not sequence.params:
            self.events.append(Computed(sequence, sequence.blocks[:first].tolist()))
        return bool(blocks)

    def complete_fill(self, sequence: Sequence, end_block: int) -> None:
        """Of sequences that were filled side by side, all go on with the first one's blocks."""
        self._list(sequence, end_block)
        listed = self.pool.longest_prefix(sequence.hashes[sequence.committed : end_block])
        self.pool.share(listed)
        self._adopt(sequence, listed)

    def release_fill(self, reserved: Reserved) -> None:
        """Nothing more will be written to the reserved blocks from outside."""
        self.pool.release(reserved.blocks)

    def pin(self, prefix: PinnedPrefix, wanted_blocks: int) -> None:
        """Beyond the blocks that are cached, it gets some to reload into, if there is room."""
        cached = self.pool.longest_prefix(prefix.hashes)
        self.pool.share(cached, hit=True)
        missing = min(max(wanted_blocks - len(cached), 0), self.pool.available)
        prefix.ready = len(cached)
        prefix.blocks = cached + self.pool.allocate(missing)

    def commit_pinned(self, prefix: PinnedPrefix, reloaded_blocks: int) -> None:
        for depth in range(prefix.ready, prefix.ready + reloaded_blocks):
            self.pool.commit(prefix.blocks[depth], prefix.hashes, depth)
        prefix.ready += reloaded_blocks

    def unpin(self, prefix: PinnedPrefix) -> None:
        self.pool.release(prefix.blocks)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _reusable_blocks(self, sequence: Sequence) -> int:
        if sequence.params:
            return reusable_blocks(len(sequence.tokens), self.block_size)
        return len(sequence.tokens) // self.block_size  # nothing is sampled from its last token

    def _cacheable_blocks(self, sequence: Sequence) -> int:
        """Those of the reusable blocks that leave no score of the prompt unknown."""
        reusable = self._reusable_blocks(sequence)
        if sequence.scoring and sequence.scoring.pending:
            return min(reusable, len(sequence.scoring.scores) // self.block_size)
        return reusable

    def _extend_hashes(self, sequence: Sequence) -> None:
        root = salted(self.root, sequence.cache_salt)
        extend_hashes(sequence.hashes, root, sequence.tokens, self.block_size)

    def _list(self, sequence: Sequence, end_block: int) -> None:
        for depth in range(sequence.committed, end_block):
            self.pool.commit(sequence.blocks[depth], sequence.hashes, depth)

    def _set_committed(self, sequence: Sequence, blocks: int) -> None:
        sequence.committed = blocks
        sequence.next_commit = (blocks + 1) * self.block_size

    def _adopt(self, sequence: Sequence, shared: list[int]) -> None:
        """Put complete blocks in the place of its next ones."""
        own, first = sequence.blocks, sequence.committed
        end = first + len(shared)
        sequence.blocks = own[:first] + array("i", shared) + own[end:]
        self._release(own[first:end])
        sequence.computed = end * self.block_size
        sequence.committed = end
        self.commit(sequence, sequence.computed)

    def _release(self, blocks: "array[int]") -> None:
        if self.in_flight:
            self.in_flight[-1].to_release.append(blocks)
        else:
            self.pool.release(blocks)
