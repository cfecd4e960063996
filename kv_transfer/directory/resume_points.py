"""Tells the directory where a worker can resume, for a model with windows or recurrent state.

Such a worker may hold a prefix's blocks and still lack the snapshot that it needs to go on from
there. So it publishes a hash under a tier only if it can resume after that block. The hashes
before such a point are `ON_THE_WAY`, which keeps every published chain whole for the look-up.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from splitserve.core.cache_layout import CacheLayout, block_key
from splitserve.core.holding import ON_THE_WAY, TIERS
from splitserve.engine.eviction import CacheEntry

Publish = Callable[[int, dict[bytes, bool]], None]
_FASTEST_FIRST = list(TIERS.values())


@dataclass(slots=True, eq=False)
class _Point:
    """The position after one block of a chain."""

    hash: bytes
    parent: "_Point | None"
    own_keys: list[bytes]  # its block in each group
    # The first block of each window. Eviction takes a window's blocks from one end or the other.
    window_keys: list[bytes]
    children: int = 0
    tier: int | None = None  # as published
    window_ends: set["_Point"] = field(default_factory=set)  # whose windows begin here


class ResumePoints:
    def __init__(self, layout: CacheLayout, publish: Publish) -> None:
        self._layout = layout
        self._publish = publish
        self._windows = [(i, group) for i, group in enumerate(layout.groups) if group.window]
        self._tier_bits: dict[bytes, int] = {}  # by key
        self._points: dict[bytes, _Point] = {}  # by `_stem`

    def update(
        self, tier: int, held: dict[bytes, bool], chains: Iterable[tuple[list[bytes], int]] = ()
    ) -> None:
        """`held` has the keys that the tier has gained or lost, and `chains` their hashes."""
        news = defaultdict[int, dict[bytes, bool]](dict)
        changed = [point for hashes, depth in chains for point in self._add(hashes, depth, news)]
        for key, is_held in held.items():
            before = self._tier_bits.pop(key, 0)
            if after := before | 1 << tier if is_held else before & ~(1 << tier):
                self._tier_bits[key] = after
            if point := self._points.get(_stem(key)):
                changed += point, *point.window_ends
        for point in dict.fromkeys(changed):
            self._judge(point, news)
        for point in dict.fromkeys(changed):
            self._prune(point, news)
        for number, changes in news.items():
            self._publish(number, changes)

    def _add(
        self, hashes: list[bytes], depth: int, news: dict[int, dict[bytes, bool]]
    ) -> list[_Point]:
        known = depth
        while known and _stem(hashes[known - 1]) not in self._points:
            known -= 1
        added, parent = [], self._points[_stem(hashes[known - 1])] if known else None
        for end in range(known + 1, depth + 1):
            block_hash = hashes[end - 1]
            own_keys = [block_key(i, block_hash) for i in range(len(self._layout.groups))]
            window_keys = [
                block_key(i, hashes[self._layout.needs(group, end).start])
                for i, group in self._windows
            ]
            point = self._points[_stem(block_hash)] = _Point(
                block_hash, parent, own_keys, window_keys
            )
            for key in window_keys:
                self._points[_stem(key)].window_ends.add(point)
            if parent:
                parent.children += 1
            news[ON_THE_WAY][block_hash] = True
            added.append(parent := point)
        return added

    def _judge(self, point: _Point, news: dict[int, dict[bytes, bool]]) -> None:
        """It is as slow as the slowest tier that one of its blocks must come from."""
        sets = {self._tier_bits.get(key, 0) for key in (*point.own_keys, *point.window_keys)}
        tier = None if 0 in sets else max(map(_fastest, sets), key=_FASTEST_FIRST.index)
        if tier != point.tier:
            if point.tier is not None:
                news[point.tier][point.hash] = False
            if tier is not None:
                news[tier][point.hash] = True
            point.tier = tier

    def _prune(self, point: _Point | None, news: dict[int, dict[bytes, bool]]) -> None:
        """Forget the end of a chain, as far as none of its blocks is held."""
        while point and not point.children and self._points.get(_stem(point.hash)) is point:
            if any(key in self._tier_bits for key in point.own_keys):
                return
            for key in point.window_keys:
                self._points[_stem(key)].window_ends.discard(point)
            del self._points[_stem(point.hash)]
            news[ON_THE_WAY][point.hash] = False
            if point := point.parent:
                point.children -= 1


def stored_chains(entries: Collection[CacheEntry]) -> list[tuple[list[bytes], int]]:
    """The chains that an earlier process left in a tier, as far as their blocks name each other."""
    by_hash = {entry.hash: entry for entry in entries}
    links = {
        entry.hash: by_hash[entry.parent]
        for entry in entries
        if entry.parent in by_hash and by_hash[entry.parent].depth == entry.depth - 1
    }
    parents = {entry.hash for entry in links.values()}
    chains = []
    for last in itertools.filterfalse(parents.__contains__, by_hash):
        chain = [by_hash[last]]
        while chain[-1].hash in links:
            chain.append(links[chain[-1].hash])
        if chain[-1].depth == 0 and not chain[-1].parent:
            chains.append(([entry.hash for entry in reversed(chain)], len(chain)))
    return chains


def _stem(key: bytes) -> bytes:
    """What the keys of all groups have in common at one position."""
    return key[:-1]


def _fastest(tier_bits: int) -> int:
    return next(tier for tier in _FASTEST_FIRST if tier_bits & 1 << tier)
