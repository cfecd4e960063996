"""The one interface through which the role services and the planner reach an engine."""

import abc
from collections.abc import Callable
from typing import TypeVarTuple

from splitserve.core.cache_layout import BlockSlot
from splitserve.engine.eviction import CacheEntry
from splitserve.engine.pinned_prefix import PinnedPrefix
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Event, Reserved, Score, Sequence, State
from splitserve.engine.step import SchedulerLimits

Arguments = TypeVarTuple("Arguments")
Listener = Callable[[Event], object]


class EnginePort(abc.ABC):
    """A question is answered at once, even during a step. An order is run between two steps.

    `EngineThread` runs the steps on a device, and the planner's workers in virtual time.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.block_size = scheduler.cache.block_size
        self.layout = scheduler.cache.layout
        self.preemptions = scheduler.preemptions  # by tenant
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._listeners: dict[Sequence, Listener] = {}

    # Questions

    @property
    def limits(self) -> SchedulerLimits:
        return self._scheduler.limits

    def hash_prefix(self, tokens: list[int], salt: str) -> list[bytes]:
        return self._cache.hash_prefix(tokens, salt)

    def count_cached(self, hashes: list[bytes]) -> int:
        """The furthest depth of the chain that the pool lets a sequence go on from."""
        return self._cache.cached_depth(hashes)

    def cached_prefix(self, hashes: list[bytes], first: int) -> tuple[int, list[list[CacheEntry]]]:
        """That depth, and each group's entries that take a peer there from depth `first`.

        Bytes that are read from their blocks are right if `still_cached` holds afterwards.
        """
        entries, found = self._cache.pool.entries, {}

        def find(key: bytes) -> bool:  # the engine's thread may evict between two looks
            if entry := entries.get(key):
                found[key] = entry
            return entry is not None

        depth = self.layout.resume_depth(hashes, find)
        keys = (group.keys(hashes, group.needs(depth, first)) for group in self._cache.groups)
        return depth, [[found[key] for key in each] for each in keys]

    def still_cached(self, entries: list[CacheEntry]) -> bool:
        return self._cache.pool.still_lists(entries)

    def reloadable(self, hashes: list[bytes], first: int) -> int:
        """How much further than depth `first` a reload gets, where that beats computing."""
        return self._cache.reloadable(hashes, first)

    # Orders

    def submit(self, sequence: Sequence, listener: Listener) -> None:
        self._listeners[sequence] = listener
        self._call(self._scheduler.add, sequence)

    def release(self, sequence: Sequence) -> None:
        """End a sequence, finished or not. Every `submit` needs one."""
        self.ignore(sequence)
        if sequence.state is not State.FINISHED:
            self._call(self._scheduler.finish, sequence)

    def ignore(self, sequence: Sequence) -> None:
        """It has no more events to give, and no longer counts as a request."""
        self._listeners.pop(sequence, None)

    def change_limits(self, limits: SchedulerLimits) -> None:
        self._call(self._scheduler.change_limits, limits)

    def complete_fill(
        self, sequence: Sequence, filled: list[BlockSlot], cached_tokens: int, scores: list[Score]
    ) -> None:
        self._call(self._scheduler.complete_fill, sequence, filled, cached_tokens, scores)

    def abandon_fill(self, sequence: Sequence) -> None:
        self._call(self._scheduler.abandon_fill, sequence)

    def release_fill(self, reserved: Reserved) -> None:
        """Every `Reserved` needs one, once nothing more can be written to its blocks."""
        self._call(self._cache.release_fill, reserved)

    def pin(self, prefix: PinnedPrefix, wanted_depth: int) -> None:
        self._call(prefix.pin, self._cache, wanted_depth)

    def commit_pinned(self, prefix: PinnedPrefix, reloaded: int) -> None:
        self._call(prefix.commit, self._cache, reloaded)

    def unpin(self, prefix: PinnedPrefix) -> None:
        self._call(prefix.unpin, self._cache)

    @abc.abstractmethod
    def _call(self, function: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        """Run a function between two steps, after those that were given before it."""

    def _discard(self, event: Event) -> None:
        """For an event that no listener has taken."""
        if isinstance(event, Reserved):
            self.release_fill(event)
