"""Tells the directory where a worker can resume, for a model with windows or recurrent state.

Such a worker may hold a prefix's blocks and still lack the snapshot that it needs to go on from
there. So it publishes a hash under a tier only if it can resume after that block. The hashes
before such a point are `ON_THE_WAY`, which keeps every published chain whole for the look-up.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from splitserve.core.cache_layout import CacheLayout, block_key
from splitserve.core.holding import ON_THE_WAY, TIERS
from splitserve.engine.block_pool import BlockChanges
from splitserve.engine.eviction import CacheEntry
from splitserve.kv_transfer.directory.runs import Link

_Changes = dict[bytes, Link | None]
Publish = Callable[[int, _Changes], None]
_FASTEST_FIRST = list(TIERS.values())


@dataclass(slots=True, eq=False)
class _Point:
    """The position after one block of a chain."""

    hash: bytes
    parent: "_Point | None"
    own_keys: list[bytes]  # its block in each group
    window_keys: list[bytes]  # the first block of each window
    depth: int
    children: set["_Point"] = field(default_factory=set)
    tier: int | None = None  # as published
    window_ends: set["_Point"] = field(default_factory=set)  # whose windows begin here

    @property
    def link(self) -> Link:
        return Link(self.parent.hash if self.parent else None, self.depth - 1)


class ResumePoints:
    def __init__(self, layout: CacheLayout, publish: Publish) -> None:
        self._layout = layout
        self._publish = publish
        groups = enumerate(layout.groups)
        self._windows = {i: layout.window_blocks(group) for i, group in groups if group.window}
        self._tier_bits: dict[bytes, int] = {}  # by key
        self._points: dict[bytes, _Point] = {}  # by `_stem`

    def update(
        self, tier: int, held: BlockChanges, chains: Iterable[tuple[list[bytes], int]] = ()
    ) -> None:
        """`held` has the keys that the tier has gained or lost, and `chains` their hashes."""
        news = defaultdict[int, _Changes](dict)
        changed = [point for hashes, depth in chains for point in self._add(hashes, depth, news)]
        for key, is_held in held.items():
            before = self._tier_bits.pop(key, 0)
            if after := before | 1 << tier if is_held else before & ~(1 << tier):
                self._tier_bits[key] = after
            if point := self._points.get(_stem(key)):
                changed += point, *point.window_ends
                if bool(before) != bool(after):
                    changed += self._straddling(point, group=key[-1] ^ point.hash[-1])
        for point in sorted(set(changed), key=attrgetter("depth")):  # parents first
            self._judge(point, news)
        for point in dict.fromkeys(changed):
            self._prune(point, news)
        for number, changes in news.items():
            self._publish(number, changes)

    def _add(self, hashes: list[bytes], depth: int, news: dict[int, _Changes]) -> list[_Point]:
        known = depth
        while known and _stem(hashes[known - 1]) not in self._points:
            known -= 1
        added, parent = [], self._points[_stem(hashes[known - 1])] if known else None
        for end in range(known + 1, depth + 1):
            block_hash = hashes[end - 1]
            own_keys = [block_key(i, block_hash) for i in range(len(self._layout.groups))]
            window_keys = [
                block_key(i, hashes[max(end - blocks, 0)]) for i, blocks in self._windows.items()
            ]
            point = self._points[_stem(block_hash)] = _Point(
                block_hash, parent, own_keys, window_keys, end
            )
            for key in window_keys:
                self._points[_stem(key)].window_ends.add(point)
            if parent:
                parent.children.add(point)
            news[ON_THE_WAY][block_hash] = point.link
            added.append(parent := point)
        return added

    def _straddling(self, point: _Point, group: int) -> Iterator[_Point]:
        """Later points whose windows have held blocks on both sides of this one.

        There are mostly none, since blocks come and go at the ends of a run.
        """
        if group not in self._windows or not (point.parent and self._holds(point.parent, group)):
            return
        points = [point]
        for _ in range(self._windows[group] - 2):
            points = [c for each in points for c in each.children if self._holds(c, group)]
            if not points:
                return
            yield from points

    def _has_whole_windows(self, point: _Point) -> bool:
        """Their last blocks are known to be held."""
        if point.parent and point.parent.tier is not None:
            return True
        return all(
            self._holds(earlier, group)
            for group, blocks in self._windows.items()
            for earlier in itertools.islice(_ancestors(point), blocks - 1)
        )

    def _holds(self, point: _Point, group: int) -> bool:
        return point.own_keys[group] in self._tier_bits

    def _judge(self, point: _Point, news: dict[int, _Changes]) -> None:
        """It is as slow as the slowest tier of its own blocks and the first of each window."""
        sets = {self._tier_bits.get(key, 0) for key in (*point.own_keys, *point.window_keys)}
        tier = None
        if 0 not in sets and self._has_whole_windows(point):
            tier = max(map(_fastest, sets), key=_FASTEST_FIRST.index)
        if tier != point.tier:
            if point.tier is not None:
                news[point.tier][point.hash] = None
            if tier is not None:
                news[tier][point.hash] = point.link
            point.tier = tier

    def _prune(self, point: _Point | None, news: dict[int, _Changes]) -> None:
        """Forget the end of a chain, as far as none of its blocks is held."""
        while point and not point.children and self._points.get(_stem(point.hash)) is point:
            if any(key in self._tier_bits for key in point.own_keys):
                return
            for key in point.window_keys:
                self._points[_stem(key)].window_ends.discard(point)
            del self._points[_stem(point.hash)]
            news[ON_THE_WAY][point.hash] = None
            if point.parent:
                point.parent.children.remove(point)
            point = point.parent


def stored_chains(entries: Collection[CacheEntry]) -> list[tuple[list[bytes], int]]:
    """The chains that an earlier process left in a tier, as far as their blocks name each other."""
    by_hash = {entry.hash: entry for entry in entries}
    links = {
        entry.hash: by_hash[entry.follows]
        for entry in entries
        if entry.follows in by_hash and by_hash[entry.follows].depth == entry.depth - 1
    }
    parents = {entry.hash for entry in links.values()}
    chains = []
    for last in itertools.filterfalse(parents.__contains__, by_hash):
        chain = [by_hash[last]]
        while chain[-1].hash in links:
            chain.append(links[chain[-1].hash])
        if chain[-1].depth == 0 and not chain[-1].follows:
            chains.append(([entry.hash for entry in reversed(chain)], len(chain)))
    return chains


def _ancestors(point: _Point) -> Iterator[_Point]:
    while point.parent:
        yield (point := point.parent)


def _stem(key: bytes) -> bytes:
    """What the keys of all groups have in common at one position."""
    return key[:-1]


def _fastest(tier_bits: int) -> int:
    return next(tier for tier in _FASTEST_FIRST if tier_bits & 1 << tier)
