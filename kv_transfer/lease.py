"""The two ends of a hand-off, with no I/O. Workers drive them over gRPC, the planner in simulation.

The holder has a `Lease`, and announces blocks as they become ready. The reader has a
`FillProgress`, reads each announcement, and completes the fill once the holder has confirmed
that the lease held throughout.
"""

from collections.abc import Sequence as ListOf
from typing import NamedTuple

from splitserve.engine.eviction import CacheEntry
from splitserve.engine.kv_cache import PinnedPrefix
from splitserve.engine.port import EnginePort, Listener
from splitserve.engine.sequence import Computed, Reserved, Score, Sequence


class Announcement(NamedTuple):
    """The next blocks that the reader may read from the holder's pool."""

    blocks: ListOf[int]
    computed_from: int | None = None  # the first token that the holder did not find cached
    scores: ListOf[Score] = ()


class Lease:
    """Holds a prefix for a reader that has the blocks before `first_block`."""

    def __init__(self, engine: EnginePort, first_block: int) -> None:
        self._engine = engine
        self._next_block = first_block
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
        sequence, size = event.sequence, self._engine.block_size
        blocks = event.blocks[self._next_block :]
        scores = sequence.scoring.scores if sequence.scoring else []
        scores = scores[self._next_block * size : len(event.blocks) * size]
        self._next_block += len(blocks)
        has_computed = sequence.cached_tokens < len(sequence.tokens)
        return Announcement(blocks, sequence.cached_tokens if has_computed else None, scores)

    def pin(self, hashes: list[bytes], wanted_blocks: int = 0) -> PinnedPrefix:
        """Lend what is cached, and compute nothing. The blocks are held from the step's end."""
        self._pinned = PinnedPrefix(hashes)
        self._engine.pin(self._pinned, wanted_blocks)
        return self._pinned

    def announce_pinned(self) -> Announcement:
        """It does not wait for the running step, which may evict them: see `is_intact`."""
        assert self._pinned
        self._lent = self._engine.cached_prefix(self._pinned.hashes)[self._next_block :]
        return Announcement([entry.block for entry in self._lent])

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
        self.next_block = reserved.first_block
        self.end_block = reserved.first_block + len(reserved.blocks)
        self.scores: list[Score] = []
        self._engine = engine
        self._reserved = reserved
        self._cached_tokens = len(reserved.sequence.tokens)  # before the first that was computed
        self._origins: list[str] = []  # of each block: a tier's name, or "peer"

    @property
    def has_more(self) -> bool:
        return self.next_block < self.end_block

    def stop_at(self, end_block: int) -> None:
        """The peer is asked for no more than that, and the rest is computed here."""
        self.end_block = min(self.end_block, end_block)

    def next_targets(self, count: int) -> list[int]:
        """The blocks of this pool that the next `count` go into."""
        arrived = len(self._origins)
        return self._reserved.blocks[
            arrived : arrived + min(count, self.end_block - self.next_block)
        ]

    def note_reloaded(self, tiers: list[str]) -> None:
        self._origins += tiers
        self.next_block += len(tiers)

    def note_read(self, announcement: Announcement) -> None:
        self.note_reloaded(["peer"] * len(self.next_targets(len(announcement.blocks))))
        self.scores += announcement.scores
        if announcement.computed_from is not None:
            self._cached_tokens = announcement.computed_from

    def hit_origins(self) -> list[str]:
        """Where each block came from, of those that nobody computed for this sequence."""
        size, first = self._engine.block_size, self._reserved.first_block
        numbered = enumerate(self._origins, first)
        return [origin for depth, origin in numbered if depth * size < self._cached_tokens]

    def complete(self) -> None:
        sequence = self._reserved.sequence
        self._engine.complete_fill(sequence, self.next_block, self._cached_tokens, self.scores)

    def abandon(self) -> None:
        self._engine.abandon_fill(self._reserved.sequence)

    def release(self) -> None:
        """However it has ended, and only once nothing can write to its blocks."""
        self._engine.release_fill(self._reserved)
