"""One tier: a thread that copies blocks out of the pool before eviction, and their reload."""

import abc
import dataclasses
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from splitserve.core.cache_layout import BlockSlot
from splitserve.engine.block_pool import BlockChanges, BlockPool
from splitserve.engine.engine import clock_ms
from splitserve.engine.eviction import CacheEntry
from splitserve.kv_transfer.pool_bytes import BlockBytes
from splitserve.kv_transfer.tiers.index import TierIndex

logger = logging.getLogger(__name__)
_PAUSE_S = 10.0  # after a write has failed
_STUCK_S = 1.0
_TIMING_RATE = 0.05
_TIMING_HALF_LIFE_S = 60.0  # so that a tier that was once slow is tried again


class Store(abc.ABC):
    """Where a tier keeps its bytes. Reads may run beside a write or a deletion."""

    size_setting: str  # the name of the setting that gives its size in GiB

    def found(self) -> list[CacheEntry]:
        """What an earlier process left, parents first."""
        return []

    @abc.abstractmethod
    def write(self, entry: CacheEntry, data: memoryview) -> None:
        """Raises OSError if it cannot. The caller does not use `data` again."""

    @abc.abstractmethod
    def read(self, entry: CacheEntry) -> memoryview | None:
        """None if the block is lost or damaged."""

    @abc.abstractmethod
    def delete(self, entry: CacheEntry) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class Tier:
    def __init__(
        self,
        name: str,
        store: Store,
        index: TierIndex,
        pool: BlockPool,
        memory: BlockBytes,
        block_bytes: int,
    ) -> None:
        """Its room is counted in blocks of `block_bytes`, and a snapshot takes several."""
        self.name = name
        self.entries = index.entries  # any thread may look one up
        self.write_failures = 0
        self._store = store
        self._index = index
        self._pool = pool
        self._memory = memory
        self._block_bytes = block_bytes
        self._lock = threading.Lock()  # of the index
        self._on_change: Callable[[BlockChanges], object] = lambda _: None
        self._to_save: deque[CacheEntry] = deque(maxlen=pool.total)
        self._refused: set[bytes] = set()  # in this round of saving, with the blocks after them
        self._has_work = threading.Event()
        self._closed = False
        self._paused_until_s = -math.inf
        self._read_ms, self._timed_s = 0.0, time.monotonic()
        self._reads_began_s: list[float] = []
        self._thread = threading.Thread(target=self._run, name=f"{name} tier", daemon=True)
        for entry in store.found():
            if self._make_room(entry):
                index.add(entry)
            elif entry.hash not in self.entries:
                store.delete(entry)

    @property
    def blocks(self) -> int:
        return self._index.blocks

    @property
    def block_ms(self) -> float:
        """What reloading a block is expected to take."""
        now_s = time.monotonic()
        waited_s = now_s - min(self._reads_began_s, default=now_s)
        if waited_s > _STUCK_S:
            return 1e3 * waited_s
        return self._usual_ms(now_s)

    def start(self, on_change: Callable[[BlockChanges], object]) -> None:
        """`on_change` is called from several threads."""
        self._on_change = on_change
        self._thread.start()

    def offload(self, entries: list[CacheEntry]) -> None:
        self._to_save.extend(entries)
        self._has_work.set()

    def reload(self, slot: BlockSlot) -> bool:
        block_hash = slot.key
        if not (entry := self.entries.get(block_hash)):
            return False
        began_s = time.monotonic()
        self._reads_began_s.append(began_s)
        if data := self._store.read(entry):
            self._memory.put(slot.blocks, slot.group, data)
        self._reads_began_s.remove(began_s)
        with self._lock:
            self._note_read(began_s, time.monotonic(), entry.size)
            self._index.renew(entry, hits=1)
            if not data and self._index.drop(block_hash):
                self._on_change({block_hash: None})
        if not data:
            self._store.delete(entry)
        return bool(data)

    def close(self) -> None:
        self._closed = True
        self._on_change = lambda _: None
        self._has_work.set()
        self._thread.join(_STUCK_S)
        self._store.close()

    def _usual_ms(self, now_s: float) -> float:
        return self._read_ms * math.exp2((self._timed_s - now_s) / _TIMING_HALF_LIFE_S)

    def _note_read(self, began_s: float, now_s: float, blocks: int) -> None:
        """Bounded, or one stalled read would keep the tier from the reads that correct it."""
        usual_ms = self._usual_ms(now_s)
        took_ms = min(1e3 * (now_s - began_s) / blocks, 4 * max(usual_ms, 1))
        self._read_ms = usual_ms + _TIMING_RATE * (took_ms - usual_ms)
        self._timed_s = now_s

    def _run(self) -> None:
        while self._has_work.wait() and not self._closed:
            self._has_work.clear()
            self._refused.clear()
            while self._to_save and not self._closed and not self._has_work.is_set():
                entry = self._to_save.popleft()
                if time.monotonic() < self._paused_until_s:
                    continue
                try:
                    self._save_chain(entry)
                except Exception as error:  # a full disk, mostly; none may end this thread
                    if not self.write_failures:
                        logger.warning("the %s tier cannot take blocks: %r", self.name, error)
                    self._paused_until_s = time.monotonic() + _PAUSE_S
                    self.write_failures += 1

    def _save_chain(self, last: CacheEntry) -> None:
        with self._lock:
            self._index.set_clock(clock_ms())
            self._index.renew(last, hits=0)
        unsaved: list[CacheEntry] = []
        entry: CacheEntry | None = last
        while entry and entry.hash not in self.entries:
            unsaved.append(entry)
            if entry.hash in self._refused:
                break
            entry = self._pool.entries.get(entry.parent) if entry.parent else None
        for entry in reversed(unsaved):
            if self._closed or entry.hash in self._refused or not self._save(entry):
                self._refused.update(each.hash for each in unsaved if each.depth >= entry.depth)
                return

    def _save(self, cached: CacheEntry) -> bool:
        data = self._memory.get(cached.blocks, cached.group)  # not held: no request waits for this
        entry = dataclasses.replace(cached, joined=(), size=-(-len(data) // self._block_bytes))
        if not (self._pool.still_lists([cached]) and self._make_room(entry)):
            return False
        self._store.write(entry, data)
        with self._lock:
            self._index.add(entry)
            self._on_change({entry.hash: entry})
        return True

    def _make_room(self, entry: CacheEntry) -> bool:
        with self._lock:
            if entry.hash in self.entries:
                return False
            evicted = self._index.make_room(entry.parent, entry.size)
            has_room = self._index.has_room(entry.parent, entry.size)
            if evicted:
                self._on_change({old.hash: None for old in evicted})
        for old in evicted:
            self._store.delete(old)
        return has_room
