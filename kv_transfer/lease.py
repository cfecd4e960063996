"""The two ends of a hand-off, with no I/O. Workers drive them over gRPC, the planner in simulation.

The holder has a `Lease`, and announces blocks as they become ready. The reader has a
`FillProgress`, reads what it lacks of each announcement, and completes the fill once the holder has
confirmed that the lease held throughout.
"""

from collections.abc import Iterable
from collections.abc import Sequence as ListOf
from typing import NamedTuple

from splitserve.core.cache_layout import BlockRun, BlockSlot, block_key
from splitserve.engine.eviction import CacheEntry
from splitserve.engine.pinned_prefix import PinnedPrefix
from splitserve.engine.port import EnginePort, Listener
from splitserve.engine.sequence import Computed, Reserved, Score, Sequence


class Announcement(NamedTuple):
    """The next blocks that the reader may read from the holder's pool."""

    depth: int  # that they reach. Windows and state come with the last announcement only.
    runs: ListOf[BlockRun]
    computed_from: int | None = None  # the first token that the holder did not find cached
    scores: ListOf[Score] = ()


class Read(NamedTuple):
    """Blocks of one group: where they are in the holder's pool, and where they go."""

    group: int
    sources: ListOf[int]
    slots: list[BlockSlot]

    @property
    def targets(self) -> list[int]:
        return [block for slot in self.slots for block in slot.blocks]


class Lease:
    """Holds a prefix for a reader that could go on from depth `first_block`."""

    def __init__(self, engine: EnginePort, first_block: int) -> None:
        self._engine = engine
        self._first_block = self._next_block = first_block
        self._sequence: Sequence | None = None
        self._pinned: PinnedPrefix | None = None
        self._lent: list[CacheEntry] = []

    def compute(self, sequence: Sequence, listener: Listener) -> None:
        """The listener passes each `Computed` to `announce_computed`."""
        self._sequence = sequence
        self._engine.submit(sequence, listener)

    @property
    def has_more(self) -> bool:
        """Whether some of the blocks that it computes are still to be announced."""
        assert self._sequence
        return self._next_block < len(self._sequence.tokens) // self._engine.block_size

    def announce_computed(self, event: Computed) -> Announcement:
        sequence, size, groups = event.sequence, self._engine.block_size, self._engine.layout.groups
        runs = []
        for group, first, blocks in event.runs:
            known = self._next_block if groups[group].keeps_all else self._first_block
            if event.depth > known:
                runs.append(BlockRun(group, max(first, known), blocks[max(known - first, 0) :]))
        scores = sequence.scoring.scores if sequence.scoring else []
        scores = scores[self._next_block * size : event.depth * size]
        self._next_block = max(self._next_block, event.depth)
        has_computed = sequence.cached_tokens < len(sequence.tokens)
        computed_from = sequence.cached_tokens if has_computed else None
        return Announcement(event.depth, runs, computed_from, scores)

    def pin(self, hashes: list[bytes], wanted_depth: int = 0) -> PinnedPrefix:
        """Lend what is cached, and compute nothing. The blocks are held from the step's end."""
        self._pinned = PinnedPrefix(hashes)
        self._engine.pin(self._pinned, wanted_depth)
        return self._pinned

    def announce_pinned(self) -> Announcement:
        """It does not wait for the running step, which may evict them: see `is_intact`."""
        assert self._pinned
        depth, groups = self._engine.cached_prefix(self._pinned.hashes, self._first_block)
        self._lent = [entry for entries in groups for entry in entries]
        runs = [
            BlockRun(group, entries[0].depth, [block for e in entries for block in e.blocks])
            for group, entries in enumerate(groups)
            if entries
        ]
        return Announcement(depth, runs)

    def is_intact(self) -> bool:
        return self._engine.still_cached(self._lent)

    def release(self) -> None:
        if self._sequence:
            self._engine.release(self._sequence)
        if self._pinned:
            self._engine.unpin(self._pinned)


class FillProgress:
    """What has arrived in a sequence's reserved blocks. None of it counts before `complete`."""

    def __init__(self, engine: EnginePort, reserved: Reserved) -> None:
        self.next_block = reserved.first_block  # how far the tiers and the holder have come
        self.end_block = reserved.end_block
        self.scores: list[Score] = []
        self._engine = engine
        self._layout = engine.layout
        self._reserved = reserved
        self._hashes = reserved.sequence.hashes[: reserved.end_block]
        self._cached_tokens = len(reserved.sequence.tokens)  # before the first that was computed
        self._filled: list[BlockSlot] = []
        self._origins: dict[bytes, str] = {}  # by key: a tier's name, or "peer"

    @property
    def has_more(self) -> bool:
        return self.next_block < self.end_block

    def stop_at(self, end_block: int) -> None:
        """The peer is asked for no more than that, and the rest is computed here."""
        self.end_block = min(self.end_block, end_block)

    def reloads(self, depth: int) -> list[BlockSlot]:
        """What it lacks to go on from `depth`. A peer that goes further sends its own window."""
        self.end_block = max(self.end_block, depth)
        is_last = depth == self.end_block
        return [
            slot
            for index, group in enumerate(self._layout.groups)
            if is_last or group.keeps_all
            for slot in self._lacking(index, self._needs(index, depth))
        ]

    def note_reloaded(self, slots: list[BlockSlot], tiers: list[str]) -> None:
        """`tiers` has the name for each slot, as far as they have arrived."""
        arrivals = list(zip(slots, tiers, strict=False))
        if len(arrivals) < len(slots) and self._reserved.from_peer:
            # The peer may end elsewhere, and its window and state then take the same blocks.
            arrivals = [each for each in arrivals if self._layout.groups[each[0].group].keeps_all]
        self._note(arrivals)
        self.next_block = self._resume_depth()

    def reads(self, announcement: Announcement) -> list[Read]:
        """It skips blocks that this pool has, such as those of a prefix that lacks a snapshot."""
        reads = []
        for group, first, blocks in announcement.runs:
            if self._layout.groups[group].kind == "state":
                slots, sources = self._lacking(group, range(first, first + 1)), blocks
            else:
                depths = range(first, min(first + len(blocks), self.end_block))
                slots = self._lacking(group, depths)
                sources = [blocks[slot.depth - first] for slot in slots]
            if slots:
                reads.append(Read(group, sources, slots))
        return reads

    def note_read(self, announcement: Announcement, reads: list[Read]) -> None:
        self._note((slot, "peer") for read in reads for slot in read.slots)
        self.next_block = max(self.next_block, min(announcement.depth, self.end_block))
        self.scores += announcement.scores
        if announcement.computed_from is not None:
            self._cached_tokens = announcement.computed_from

    def hit_origins(self) -> list[str]:
        """Where each block's worth of tokens came from, of those that nobody computed for it.

        Tokens whose blocks did not move count for whoever gave the snapshot.
        """
        last = next(reversed(self._origins.values()), "device")
        cached = min(self._resume_depth(), self._layout.blocks_for(self._cached_tokens))
        hashes = self._hashes[self._reserved.first_block : cached]
        return [self._origins.get(block_hash, last) for block_hash in hashes]

    def complete(self) -> None:
        sequence = self._reserved.sequence
        self._engine.complete_fill(sequence, self._filled, self._cached_tokens, self.scores)

    def abandon(self) -> None:
        self._engine.abandon_fill(self._reserved.sequence)

    def release(self) -> None:
        """However it has ended, and only once nothing can write to its blocks."""
        self._engine.release_fill(self._reserved)

    def _needs(self, group: int, depth: int) -> range:
        return self._layout.needs(self._layout.groups[group], depth, self._reserved.first_block)

    def _lacking(self, group: int, depths: range) -> list[BlockSlot]:
        """A window's blocks are written wherever it ends, from the first that was reserved."""
        targets, each = self._reserved.targets[group], self._layout.blocks_each(group)
        first = self._needs(group, depths.stop).start
        slots = []
        for depth in depths:
            key = block_key(group, self._hashes[depth])
            if not self._has(key):
                start = (depth - first) * each
                slots.append(BlockSlot(group, depth, key, targets[start : start + each]))
        return slots

    def _note(self, arrivals: Iterable[tuple[BlockSlot, str]]) -> None:
        for slot, origin in arrivals:
            self._filled.append(slot)
            self._origins[slot.key] = origin

    def _has(self, key: bytes) -> bool:
        return key in self._origins or key in self._reserved.present

    def _resume_depth(self) -> int:
        hashes = self._hashes[: self.end_block]
        return self._layout.resume_depth(hashes, self._has, self._reserved.first_block)
