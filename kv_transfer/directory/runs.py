"""Groups the blocks of a worker's caches into runs, and notes which runs have changed."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.core.holding import ON_THE_WAY, TIERS
from splitserve.engine.eviction import CacheEntry
from splitserve.kv_transfer.directory.layout import (
    SEGMENT_BLOCKS,
    STEM_BYTES,
    TAG_BYTES,
    shard_number,
)

# For each set of tiers, with a bit for each tier's number, the digit of the fastest.
_FASTEST = [
    next((b"%d" % number for number in (*TIERS.values(), ON_THE_WAY) if bits & (1 << number)), b"-")
    for bits in range(2 << ON_THE_WAY)
]


class Link(NamedTuple):
    """A block's place in its chain."""

    follows: bytes | None
    depth: int


@dataclass(slots=True, eq=False)
class _Run:
    shard: "ShardRuns"
    hashes: list[bytes] = field(default_factory=list)
    tier_bits: list[int] = field(default_factory=list)  # 0 for a gap
    has_branched: bool = False  # after its last block

    def encode(self) -> bytes:
        tags = [block_hash[:TAG_BYTES] for block_hash in self.hashes]
        return b"".join([*map(_FASTEST.__getitem__, self.tier_bits), *tags])


class ShardRuns:
    def __init__(self) -> None:
        self.runs: dict[bytes, _Run] = {}  # by first hash
        self.changed: dict[bytes, None] = {}  # first hashes, also of runs that are gone
        self.changed_blocks = 0  # since changes were last taken

    def change_all(self) -> None:
        self.changed = dict.fromkeys(self.runs)
        self.changed_blocks = len(self.runs) * SEGMENT_BLOCKS

    def take_changed(self, most: int) -> list[bytes]:
        taken = list(itertools.islice(self.changed, most))
        for first_hash in taken:
            del self.changed[first_hash]
        self.changed_blocks = 0
        return taken

    def encode(self, first_hash: bytes) -> tuple[bytes, bytes]:
        """Its stem, and its content, which is empty if it is gone."""
        run = self.runs.get(first_hash)
        return first_hash[:STEM_BYTES], run.encode() if run else b""


class Runs:
    def __init__(self, shards: int) -> None:
        self.shards = [ShardRuns() for _ in range(shards)]
        self._run_of: dict[bytes, _Run] = {}
        # Blocks that came before their parent, so that their shard is not known, with their tiers.
        self._orphans: dict[bytes, tuple[Link | CacheEntry, int]] = {}
        self._orphans_of: dict[bytes | None, set[bytes]] = {}  # by parent

    def gain(self, block_hash: bytes, link: Link | CacheEntry, tier: int) -> None:
        if run := self._run_of.get(block_hash):
            at = run.hashes.index(block_hash)
            self._set_tiers(run, at, run.tier_bits[at] | 1 << tier)
            return
        bits = self._orphans.get(block_hash, (link, 0))[1] | 1 << tier
        if link.depth and link.follows not in self._run_of:
            self._orphans[block_hash] = link, bits
            self._orphans_of.setdefault(link.follows, set()).add(block_hash)
            return
        waiting = [(block_hash, link, bits)]
        while waiting:
            block_hash, link, bits = waiting.pop()
            self._append(block_hash, link, bits)
            for child in self._orphans_of.pop(block_hash, ()):
                waiting.append((child, *self._orphans.pop(child)))

    def lose(self, block_hash: bytes, tier: int) -> None:
        if run := self._run_of.get(block_hash):
            at = run.hashes.index(block_hash)
            self._set_tiers(run, at, run.tier_bits[at] & ~(1 << tier))
            self._trim(run)
        elif block_hash in self._orphans:
            link, bits = self._orphans.pop(block_hash)
            if bits := bits & ~(1 << tier):
                self._orphans[block_hash] = link, bits
                return
            self._orphans_of[link.follows].remove(block_hash)
            if not self._orphans_of[link.follows]:
                del self._orphans_of[link.follows]

    def _append(self, block_hash: bytes, link: Link | CacheEntry, bits: int) -> None:
        if not link.follows:
            run = _Run(self.shards[shard_number(block_hash, len(self.shards))])
        else:
            run = self._run_of[link.follows]
            if run.hashes[-1] != link.follows:
                self._split(run, run.hashes.index(link.follows) + 1)
                run = _Run(run.shard)
            elif run.has_branched or not link.depth % SEGMENT_BLOCKS:
                run = _Run(run.shard)
        if not run.hashes:
            run.shard.runs[block_hash] = run
        self._run_of[block_hash] = run
        run.hashes.append(block_hash)
        run.tier_bits.append(0)
        self._set_tiers(run, -1, bits)

    def _split(self, run: _Run, at: int) -> None:
        """Each branch begins a run, so that the index tells it from a crowd's common prefix."""
        rest = _Run(run.shard, run.hashes[at:], run.tier_bits[at:], run.has_branched)
        del run.hashes[at:], run.tier_bits[at:]
        run.has_branched = True
        self._run_of.update(dict.fromkeys(rest.hashes, rest))
        run.shard.runs[rest.hashes[0]] = rest
        run.shard.changed.update(dict.fromkeys([rest.hashes[0], run.hashes[0]]))
        self._trim(run)

    def _trim(self, run: _Run) -> None:
        """A run never ends in a gap."""
        while run.hashes and not run.tier_bits[-1]:
            run.tier_bits.pop()
            run.has_branched = False
            del self._run_of[last := run.hashes.pop()]
            if not run.hashes:
                del run.shard.runs[last]

    def _set_tiers(self, run: _Run, at: int, bits: int) -> None:
        if _FASTEST[bits] != _FASTEST[run.tier_bits[at]]:
            run.shard.changed[run.hashes[0]] = None
            run.shard.changed_blocks += 1
        run.tier_bits[at] = bits
