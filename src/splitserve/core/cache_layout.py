"""What a model keeps in the KV pool, as cache groups, and what it takes to resume from a position.

The pool is made of blocks of one size, and every group draws on it. A position is given as a depth:
the number of whole blocks of tokens before it.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["full", "latent", "window", "state"]
MAX_GROUPS = 256  # see `block_key`
_LEAST_INTERVAL_BLOCKS = 4


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Layers that keep the same kind of thing.

    `full` keeps K and V for every token, and `latent` one vector that every rank holds alike.
    `window` keeps K and V for the last `window` tokens. `state` keeps a recurrent state, which is
    valid at one position only: a copy for a block boundary is a snapshot, and spans several blocks.
    """

    kind: Kind = "full"
    layers: int = 1
    parts: int = 1  # that ranks split, such as KV heads. With more ranks, several hold each part.
    part_bytes: int = 1  # of one block of tokens, or of one snapshot
    window: int = 0  # the tokens that a query sees, itself included

    @property
    def keeps_all(self) -> bool:
        return self.kind in ("full", "latent")

    @property
    def whole_bytes(self) -> int:
        """Of one block or snapshot, over all ranks and with each part once."""
        return self.parts * self.part_bytes

    def own_parts(self, rank: int, ranks: int) -> range:
        first = self.parts * rank // ranks
        return range(first, first + max(self.parts // ranks, 1))

    def rank_bytes(self, ranks: int) -> int:
        return len(self.own_parts(0, ranks)) * self.part_bytes


class BlockRun(NamedTuple):
    """A group's blocks for the depths from `first` on. Of state, they are all one snapshot."""

    group: int
    first: int
    blocks: Sequence[int]


class BlockSlot(NamedTuple):
    """Where one block or snapshot that comes from outside the pool is to be written."""

    group: int
    depth: int
    key: bytes
    blocks: Sequence[int]


@dataclass(frozen=True)
class CacheLayout:
    """The first group is not state, and only it may keep all tokens. Only the last may be state.

    A block holds a rank's parts one after another. A snapshot holds them in the same way, and goes
    on from the end of one of its blocks at the start of the next.
    """

    block_size: int
    groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    ranks: int = 1

    def __post_init__(self) -> None:
        first, *others = self.groups
        assert first.kind != "state" and not any(group.keeps_all for group in others)
        assert all(group.kind != "state" for group in others[:-1]) and len(others) < MAX_GROUPS

    @functools.cached_property
    def keeps_all(self) -> bool:
        """Whether a cached prefix can be resumed after any of its blocks."""
        return len(self.groups) == 1 and self.groups[0].keeps_all

    @functools.cached_property
    def block_bytes(self) -> int:
        """Of a block of one rank's pool."""
        return max(g.rank_bytes(self.ranks) for g in self.groups if g.kind != "state")

    @functools.cached_property
    def state_blocks(self) -> int:
        """The blocks that one recurrent state takes, or 0."""
        last = self.groups[-1]
        return -(-last.rank_bytes(self.ranks) // self.block_bytes) if last.kind == "state" else 0

    @functools.cached_property
    def snapshot_interval(self) -> int:
        """In blocks. Windows and states kept this often take at most half of what the rest does."""
        if not (self.groups[0].keeps_all or self.state_blocks):
            return 1
        snapshot = self.state_blocks + sum(map(self.window_blocks, self.groups))
        return max(1 << (2 * snapshot - 1).bit_length(), _LEAST_INTERVAL_BLOCKS)

    def blocks_each(self, group: int) -> int:
        """The blocks of the pool that the group takes for one depth."""
        return self.state_blocks if self.groups[group].kind == "state" else 1

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def window_blocks(self, group: CacheGroup) -> int:
        """The blocks before a block boundary that the token after it sees. 0 without a window."""
        return max(self.blocks_for(group.window - 1), 1) if group.window else 0

    def needs(self, group: CacheGroup, depth: int, first: int = 0) -> range:
        """The depths of the group's blocks that take a sequence from depth `first` to `depth`."""
        if group.keeps_all:
            return range(first, depth)
        return range(max(depth - (self.window_blocks(group) if group.window else 1), first), depth)

    def resume_depth(
        self, hashes: Sequence[bytes], is_held: Callable[[bytes], bool], least: int = 0
    ) -> int:
        """The furthest depth that the held blocks allow, for a sequence that is at `least`."""
        depth = len(hashes)
        if depth > least and self.groups[0].keeps_all:
            leading = itertools.takewhile(is_held, itertools.islice(hashes, least, None))
            depth = least + len(list(leading))
        while depth > least and not self.keeps_all:
            missing = self._last_missing(hashes, is_held, least, depth)
            if missing is None:
                break
            depth = missing
        return max(depth, least)

    def moved_blocks(self, first: int, depth: int) -> int:
        """The blocks that bring a sequence from depth `first` to `depth`."""
        if depth <= first or self.keeps_all:
            return max(depth - first, 0)
        paged = (g for g in self.groups if g.kind != "state")
        return sum(len(self.needs(g, depth, first)) for g in paged) + self.state_blocks

    def shared_blocks(self, depth: int) -> int:
        """Those of a prefix that its streams hold together, and that move as they are computed."""
        return depth if self.groups[0].keeps_all else 0

    def stream_blocks(self, tokens: int) -> int:
        """What a stream of this length holds between two steps."""
        if self.keeps_all:
            return self.blocks_for(tokens)
        return self._paged_blocks(tokens, lambda window: window + 2) + self.state_blocks

    def window_span(self, group: CacheGroup, chunk_tokens: int) -> int:
        """The blocks that a window's table covers while a prompt is computed in such chunks."""
        return self.window_blocks(group) + self.blocks_for(chunk_tokens) + 2

    def peak_blocks(self, tokens: int, chunk_tokens: int) -> int:
        """The smallest pool in which a sequence of this length always advances.

        Beside its own window and state, it holds those of its cache hit and of its hand-off.
        """
        ahead = self.blocks_for(chunk_tokens) + 2
        return self._paged_blocks(tokens, lambda window: 2 * window + ahead) + 3 * self.state_blocks

    def longest_tokens(self, pool_blocks: int, chunk_tokens: int, most: int) -> int:
        """The longest sequence, up to `most`, that a pool of this size serves."""
        return bisect.bisect(
            range(1, most + 1), pool_blocks, key=lambda n: self.peak_blocks(n, chunk_tokens)
        )

    def _paged_blocks(self, tokens: int, most: Callable[[int], int]) -> int:
        blocks = self.blocks_for(tokens)
        windows = sum(min(blocks, most(self.window_blocks(g))) for g in self.groups if g.window)
        return windows + (blocks if self.groups[0].keeps_all else 0)

    def _last_missing(
        self, hashes: Sequence[bytes], is_held: Callable[[bytes], bool], least: int, depth: int
    ) -> int | None:
        for index, group in reversed(list(enumerate(self.groups))):  # state is missing most often
            if not group.keeps_all:
                for needed in reversed(self.needs(group, depth, least)):
                    if not is_held(block_key(index, hashes[needed])):
                        return needed
        return None


def block_key(group: int, block_hash: bytes) -> bytes:
    """The name of a group's block, from the hash of the tokens up to its end."""
    return block_hash[:-1] + bytes([block_hash[-1] ^ group]) if group else block_hash
