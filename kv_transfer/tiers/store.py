"""Where a tier keeps its bytes, and the store in host memory."""

from typing import Protocol

from splitserve.engine.eviction import CacheEntry


class Store(Protocol):
    """Reads may run beside a write or a deletion."""

    def found(self) -> list[CacheEntry]:
        """What an earlier process left, parents first."""

    def write(self, entry: CacheEntry, data: memoryview) -> None:
        """Raises OSError if it cannot. The caller does not use `data` again."""

    def read(self, entry: CacheEntry) -> memoryview | None: ...

    def delete(self, entry: CacheEntry) -> None: ...

    def close(self) -> None: ...


class HostStore:
    def __init__(self) -> None:
        self._blocks: dict[bytes, memoryview] = {}

    def found(self) -> list[CacheEntry]:
        return []

    def write(self, entry: CacheEntry, data: memoryview) -> None:
        self._blocks[entry.hash] = data

    def read(self, entry: CacheEntry) -> memoryview | None:
        return self._blocks.get(entry.hash)

    def delete(self, entry: CacheEntry) -> None:
        self._blocks.pop(entry.hash, None)

    def close(self) -> None:
        self._blocks.clear()
