"""Blocks in host memory."""

from splitserve.backends.cpu.memory import free_bytes
from splitserve.config import Config
from splitserve.core.errors import StartupError
from splitserve.engine.eviction import CacheEntry
from splitserve.kv_transfer.tiers.tier import Store


def open_store(config: Config, root: bytes, block_bytes: int) -> Store | None:
    if not config.kv_offloading_size:
        return None
    free_gib = free_bytes() / 2**30
    if config.kv_offloading_size > free_gib:
        raise StartupError(
            f"kv_offloading_size is {config.kv_offloading_size:g} GiB for each worker, "
            f"and {free_gib:.1f} GiB of memory is free"
        )
    return HostStore()


class HostStore(Store):
    size_setting = "kv_offloading_size"

    def __init__(self) -> None:
        self._blocks: dict[bytes, memoryview] = {}

    def write(self, entry: CacheEntry, data: memoryview) -> None:
        self._blocks[entry.hash] = data

    def read(self, entry: CacheEntry) -> memoryview | None:
        return self._blocks.get(entry.hash)

    def delete(self, entry: CacheEntry) -> None:
        self._blocks.pop(entry.hash, None)

    def close(self) -> None:
        self._blocks.clear()
