"""The KV cache as the scheduler sees it: what is cached, room for more, commit and free.

Only this module and its cache groups decide which blocks a sequence holds. The scheduler speaks in
tokens, and the counts of blocks that it gets are amounts of room, which it only compares.
"""

import itertools
from array import array
from collections import deque
from collections.abc import Iterable
from collections.abc import Sequence as ListOf
from typing import NamedTuple, Protocol

from splitserve.core.block_hash import extend_hashes, reusable_blocks, salted
from splitserve.core.cache_layout import BlockSlot, CacheLayout
from splitserve.engine.block_pool import BlockChanges, BlockPool
from splitserve.engine.cache_groups import FullGroup, Group, PagedGroup, WindowGroup
from splitserve.engine.eviction import CacheEntry, EvictionPolicy
from splitserve.engine.sequence import Computed, Event, Reserved, Sequence
from splitserve.engine.state_group import StateGroup
from splitserve.engine.step import SchedulerOutput

_GROUP_TYPES: dict[str, type[Group]] = {
    "full": FullGroup,
    "latent": FullGroup,
    "window": WindowGroup,
    "state": StateGroup,
}


class LowerTiers(Protocol):
    """Where blocks go when they leave the pool."""

    least_blocks: int  # the capacity of the smallest tier

    def reloadable(self, hashes: list[bytes], first: int) -> int:
        """How much further than depth `first` a reload gets, where that beats computing."""

    def offload(self, entries: list[CacheEntry]) -> None:
        """Begin to copy blocks that will soon be evicted, or that are to be kept."""


class PrefixHit(NamedTuple):
    """The start of a sequence that need not be computed. It holds until the cache changes."""

    tokens: int
    blocks: list[list[int]]  # of each group
    parent: Sequence | None  # that holds the blocks, if they are not from the prefix cache


class CacheChanges(NamedTuple):
    held: BlockChanges
    # Hashes, and how many of them count. Only where a prefix cannot be resumed after every block.
    chains: list[tuple[list[bytes], int]]


class KVCache:
    """It belongs to the engine's thread, but for the methods that say otherwise."""

    def __init__(
        self,
        total_blocks: int,
        layout: CacheLayout,
        root: bytes = b"",
        policy: EvictionPolicy | None = None,
    ) -> None:
        self.total_blocks = total_blocks
        self.layout = layout
        self.block_size = layout.block_size
        self.root = root  # of every chain of hashes
        self.pool = BlockPool(total_blocks, policy or EvictionPolicy())
        self.groups = [
            _GROUP_TYPES[group.kind](index, layout, self.pool, self._release)
            for index, group in enumerate(layout.groups)
        ]
        self.tiers: LowerTiers | None = None
        self.events: list[Event] = []  # the scheduler adds its own, so that all stay in order
        # The scheduler's steps that have not ended. A block that they may use is not given out.
        self.in_flight: deque[SchedulerOutput] = deque()
        self._paged = [group for group in self.groups if isinstance(group, PagedGroup)]
        self._windows = [group for group in self.groups if isinstance(group, WindowGroup)]
        self._state = next((g for g in self.groups if isinstance(g, StateGroup)), None)
        self._chains: list[tuple[list[bytes], int]] = []

    # What is cached

    def hash_prefix(self, tokens: list[int], salt: str) -> list[bytes]:
        """For any thread."""
        return extend_hashes([], salted(self.root, salt), tokens, self.block_size)

    def cached_depth(self, hashes: list[bytes], least: int = 0) -> int:
        """The furthest depth that a sequence at `least` could go on from. For any thread."""
        return self.layout.resume_depth(hashes, self.pool.entries.__contains__, least)

    def match(self, sequence: Sequence, parent: Sequence | None = None) -> PrefixHit:
        """A parent's window and state have moved on, so there a fork takes its snapshot."""
        cacheable = self._cacheable_blocks(sequence)
        if parent and self.layout.keeps_all:
            sequence.hashes = parent.hashes[:cacheable]
            blocks = [parent.blocks[:cacheable].tolist()]
            return PrefixHit(cacheable * self.block_size, blocks, parent)
        self._extend_hashes(sequence)
        depth = self.cached_depth(sequence.hashes[:cacheable])
        blocks = [group.listed(sequence.hashes, group.needs(depth)) for group in self.groups]
        return PrefixHit(depth * self.block_size, blocks, None)

    def is_being_computed(
        self, sequence: Sequence, position: int, scheduled: SchedulerOutput | None
    ) -> bool:
        """Whether `scheduled`, or a step in flight, will cache more of it after that position."""
        depth = self._shared_depth(sequence, position // self.block_size)
        if depth >= self._cacheable_blocks(sequence):
            return False
        steps = (scheduled, *self.in_flight)
        return any(sequence.hashes[depth] in step.completes for step in steps if step)

    def reloadable(self, hashes: list[bytes], first: int) -> int:
        """How much further than depth `first` to go with the lower tiers. For any thread."""
        if not self.tiers or self.pool.is_suspect(hashes, first):
            return 0
        return self.tiers.reloadable(hashes, first)

    def note_chain(self, hashes: list[bytes], depth: int) -> None:
        if not self.layout.keeps_all:
            self._chains.append((hashes, depth))

    def take_changes(self) -> CacheChanges:
        chains, self._chains = self._chains, []
        return CacheChanges(self.pool.take_changes(), chains)

    # Room

    @property
    def available_blocks(self) -> int:
        return self.pool.available

    def expect_chunks(self, tokens: int) -> None:
        """A window has room for so many tokens ahead."""
        for group in self._windows:
            group.chunk_tokens = tokens

    def held_blocks(self, sequence: Sequence) -> int:
        return sum(len(group.held(sequence)) for group in self._paged) + self.layout.state_blocks

    def needed_blocks(self, sequence: Sequence, hit: PrefixHit) -> int:
        """How many of the available blocks `allocate` and `begin_fill` would take."""
        depth = hit.tokens // self.block_size
        missing = sum(group.needed(sequence, depth) for group in self.groups)
        return missing + sum(map(self.pool.idle_among, hit.blocks))

    def allocate(
        self, sequence: Sequence, hit: PrefixHit, scheduled: SchedulerOutput | None
    ) -> None:
        """Give it room for its tokens. A forked sequence must then run in `scheduled`."""
        tokens, depth = len(sequence.tokens), hit.tokens // self.block_size
        sequence.blocks = array("i")
        sequence.windows = [array("i") for _ in self._paged[1:]]
        for shared in hit.blocks:
            self.pool.share(shared, hit=not hit.parent)
        for group, shared in zip(self.groups, hit.blocks, strict=True):
            group.attach(sequence, depth, shared)
        sequence.prompt_depth = self._reusable_blocks(sequence, sequence.prompt_tokens)
        self._resume_at(sequence, depth)
        if scheduled and hit.parent and hit.tokens < tokens - 1:
            source = hit.parent.blocks[depth]  # partly full, and each will write its own rest
            self.pool.share([source])
            scheduled.to_release.append([source])
            scheduled.copies.append((source, sequence.blocks[depth]))
            sequence.computed = tokens - 1

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Give it room to go on towards so many tokens. If there is too little, it gets none."""
        missing = [group.missing(sequence, tokens) for group in self._paged]
        if sum(missing) > self.pool.available:
            return False
        for group, count in zip(self._paged, missing, strict=True):
            group.extend(sequence, count)
        if self._windows:
            share = self.pool.available // len(self._windows)
            for window in self._windows:
                window.extend(sequence, min(window.wanted(sequence, tokens), share))
        self._set_capacity(sequence)
        return True

    def catch_up(self, sequence: Sequence) -> None:
        """Take what other sequences have computed of its prompt since it was admitted."""
        first = sequence.committed
        if sequence.computed // self.block_size != first:
            return
        depth = self.cached_depth(sequence.hashes[: self._cacheable_blocks(sequence)], first)
        if depth > first:
            self._jump(sequence, depth, is_hit=True)
        if (shared := self._shared_depth(sequence, depth)) > depth:
            sequence.branch_depth = shared

    # Steps

    def note_chunk(
        self, scheduled: SchedulerOutput, sequence: Sequence, start: int, end: int
    ) -> None:
        """So that other prompts with this prefix wait for it, and do not compute it too."""
        size = self.block_size
        scheduled.completes.update(sequence.hashes[start // size : end // size])

    def begin_step(self, scheduled: SchedulerOutput) -> None:
        if self._state:
            self._state.begin_step(scheduled)
        self.in_flight.append(scheduled)

    def add_drafts(self, scheduled: SchedulerOutput, sequence: Sequence, count: int) -> int:
        """How many of these drafts can be checked. `grow` has made room for their tokens."""
        return self._state.add_drafts(scheduled, sequence, count) if self._state else count

    def end_step(self, ended: SchedulerOutput) -> None:
        """Before its sequences end, so that a snapshot leaves before the blocks under it."""
        for blocks in ended.to_release:
            self.pool.release(blocks)

    def settle_drafts(self, ended: SchedulerOutput) -> None:
        """Once it is known which were kept."""
        if self._state:
            self._state.settle_drafts(ended)

    def commit(self, sequence: Sequence, tokens: int) -> None:
        """Its first `tokens` have been computed, so other sequences may use them."""
        depth = tokens // self.block_size
        self._extend_hashes(sequence)
        for group in self.groups:
            group.commit(sequence, depth)
        self._set_committed(sequence, depth)
        self._announce(sequence)

    def free(self, sequence: Sequence) -> None:
        if sequence.retention.keep_s and self.pool.policy.kept_share:
            self._keep(sequence)
        self._release(self._held(sequence))
        sequence.blocks, sequence.windows, sequence.recurrence = array("i"), [], None
        sequence.capacity = 0

    def distrust(self, sequence: Sequence) -> None:
        """Its KV may hold NaN, so none of it is used again, from here or from a copy."""
        hashes = sequence.hashes
        blocks = list(self._held(sequence))
        for group in self.groups:
            if not isinstance(group, FullGroup):  # it has left some of these behind
                blocks += group.listed(hashes, range(len(hashes)))
        self.pool.distrust(blocks, hashes)

    def offload(self) -> None:
        """Hand the lower tiers the blocks that are close to eviction."""
        if self.tiers and (entries := self.pool.take_offload_candidates(self.tiers.least_blocks)):
            self.tiers.offload(entries)

    # Blocks that come from outside the engine

    def begin_fill(self, sequence: Sequence, from_peer: bool) -> bool:
        """After `allocate`: reserve what a peer or a tier can supply. False if that is nothing."""
        first = sequence.committed
        hashes = sequence.hashes[: self._cacheable_blocks(sequence)]
        if from_peer and not self.pool.is_suspect(sequence.hashes, first):
            end = self._reusable_blocks(sequence, len(sequence.tokens))
        else:
            end = first + self.reloadable(hashes, first)
        if end <= first:
            self._announce(sequence)
            return False
        present = {}  # such as the blocks of a prefix that lacks only a snapshot
        targets = [group.reserve(sequence, end) for group in self.groups]
        for group in self.groups:
            keys = filter(
                self.pool.entries.__contains__, group.keys(hashes, group.needs(end, first))
            )
            present.update({key: self.pool.entries[key].block for key in keys})
        self.pool.share(present.values(), hit=True)
        self.events.append(Reserved(sequence, first, end, targets, present, from_peer, hashes))
        return True

    def complete_fill(self, sequence: Sequence, filled: list[BlockSlot]) -> None:
        """Of sequences that were filled side by side, all go on with the first one's blocks."""
        first, hashes, entries = sequence.committed, sequence.hashes, self.pool.entries
        keys = {slot.key for slot in filled}
        chain = hashes[: self._cacheable_blocks(sequence)]
        depth = self.layout.resume_depth(chain, lambda key: key in keys or key in entries, first)
        needs = [group.needs(depth, first) for group in self.groups]
        used = [slot for slot in filled if slot.depth in needs[slot.group]]
        for slot in used:
            self.groups[slot.group].publish(slot.blocks[0], hashes, slot.depth, sequence.tenancy)
        if depth > first:
            self._jump(sequence, depth, filled=(slot.blocks[0] for slot in used))
        else:
            self._announce(sequence)

    def release_fill(self, reserved: Reserved) -> None:
        """Nothing more will be written to the reserved blocks from outside."""
        held = list(reserved.present.values())
        for index, blocks in enumerate(reserved.targets):
            held += blocks[:: self.layout.blocks_each(index)]
        self.pool.release(held)  # together, so that a snapshot leaves before the blocks under it

    def _keep(self, sequence: Sequence) -> None:
        """For a later turn, which goes on from the end of the reply, or else of the prompt.

        The tiers get their copies now, so that no burst can evict a block before it is copied.
        """
        keep_s, tokens = sequence.retention
        end = min(sequence.committed, tokens // self.block_size if tokens else sequence.committed)
        points = (end,) if self.layout.keeps_all else (min(sequence.prompt_depth, end), end)
        depths = [self.cached_depth(sequence.hashes[:point]) for point in points]
        needed = (g.entries(sequence.hashes, g.needs(d)) for g in self.groups for d in depths)
        entries = list(dict.fromkeys(itertools.chain.from_iterable(needed)))
        self.pool.keep(entries, sequence.tenancy, 1e3 * keep_s)
        if self.tiers:
            self.tiers.offload(entries)

    def _jump(
        self, sequence: Sequence, depth: int, is_hit: bool = False, filled: Iterable[int] = ()
    ) -> None:
        """Go on from `depth`, with the prefix cache's blocks in the place of its next ones."""
        written = set(filled)
        for group in self.groups:
            shared = group.listed(sequence.hashes, group.needs(depth, sequence.committed))
            self.pool.share(shared, hit=is_hit)
            group.jump(sequence, depth, shared, written)
        self._resume_at(sequence, depth)
        self._announce(sequence)

    def _resume_at(self, sequence: Sequence, depth: int) -> None:
        sequence.computed = depth * self.block_size
        self._set_committed(sequence, depth)
        self._set_capacity(sequence)

    def _announce(self, sequence: Sequence) -> None:
        """A lease's window and state are of use to its reader only at its end."""
        depth = sequence.committed
        self.note_chain(sequence.hashes, depth)
        if not sequence.params:
            is_whole = depth * self.block_size == len(sequence.tokens)
            ready = (g for g in self.groups if is_whole or isinstance(g, FullGroup))
            self.events.append(Computed(sequence, depth, [group.run(sequence) for group in ready]))

    def _shared_depth(self, sequence: Sequence, depth: int) -> int:
        """How far from `depth` on other sequences have computed it, with or without a snapshot."""
        if self.layout.keeps_all or not self.layout.groups[0].keeps_all:
            return depth
        rest = sequence.hashes[depth : self._cacheable_blocks(sequence)]
        return depth + len(self.pool.longest_prefix(rest))

    def _held(self, sequence: Sequence) -> ListOf[int]:
        """Windows and snapshots come last, so that the blocks under them outlast them."""
        if self.layout.keeps_all:
            return sequence.blocks
        return [block for group in self.groups for block in group.held(sequence)]

    def _reusable_blocks(self, sequence: Sequence, tokens: int) -> int:
        if sequence.params:
            return reusable_blocks(tokens, self.block_size)
        return tokens // self.block_size  # nothing is sampled from its last token

    def _cacheable_blocks(self, sequence: Sequence) -> int:
        """Those of the reusable blocks that leave no score of the prompt unknown."""
        reusable = self._reusable_blocks(sequence, len(sequence.tokens))
        if sequence.scoring and sequence.scoring.pending:
            return min(reusable, len(sequence.scoring.scores) // self.block_size)
        return reusable

    def _extend_hashes(self, sequence: Sequence) -> None:
        root = salted(self.root, sequence.cache_salt)
        extend_hashes(sequence.hashes, root, sequence.tokens, self.block_size)

    def _set_committed(self, sequence: Sequence, blocks: int) -> None:
        sequence.committed = blocks
        sequence.next_commit = (blocks + 1) * self.block_size

    def _set_capacity(self, sequence: Sequence) -> None:
        sequence.capacity = min(map(len, (sequence.blocks, *sequence.windows))) * self.block_size

    def _release(self, blocks: ListOf[int]) -> None:
        if self.in_flight:
            self.in_flight[-1].to_release.append(blocks)
        else:
            self.pool.release(blocks)
