"""A worker's tiers together: what the settings ask for, and when a reload beats computing."""

from collections.abc import Callable
from pathlib import Path

from splitserve.backends.cpu.memory import free_bytes
from splitserve.config import Config
from splitserve.core.costs import StepCost
from splitserve.core.errors import StartupError
from splitserve.engine.eviction import CacheEntry
from splitserve.engine.scheduler import Scheduler
from splitserve.kv_transfer.pool_bytes import BlockBytes
from splitserve.kv_transfer.tiers.disk_store import DiskStore
from splitserve.kv_transfer.tiers.index import TierIndex
from splitserve.kv_transfer.tiers.store import HostStore, Store
from splitserve.kv_transfer.tiers.tier import Tier


class TierStack:
    """Each tier takes its copy from the pool, so none waits for another."""

    def __init__(
        self,
        config: Config,
        open_memory: Callable[[], BlockBytes],
        scheduler: Scheduler,
        cost: StepCost,
    ) -> None:
        self.tiers: list[Tier] = []  # fastest first
        self.least_blocks = 0  # that one of them has room for
        self._scheduler = scheduler
        self._cost = cost
        pool, block_bytes = scheduler.pool, open_memory().block_bytes

        def add(name: str, store: Store, setting: str) -> None:
            if not (capacity := int(getattr(config, setting) * 2**30 // block_bytes)):
                raise StartupError(f"{setting} is in GiB, and holds no block of {block_bytes:,} B")
            self.least_blocks = min(self.least_blocks or capacity, capacity)
            index = TierIndex(capacity, pool.cost_growth)
            self.tiers.append(Tier(name, store, index, pool, open_memory()))

        if config.kv_offloading_size:
            if config.kv_offloading_size > (free_gib := free_bytes() / 2**30):
                raise StartupError(
                    f"kv_offloading_size is {config.kv_offloading_size:g} GiB for each worker, "
                    f"and {free_gib:.1f} GiB of memory is free"
                )
            add("host", HostStore(), "kv_offloading_size")
        if config.kv_disk_path:
            store = DiskStore(Path(config.kv_disk_path), scheduler.root, block_bytes)
            add("disk", store, "kv_disk_size")

    def demote(self, entries: list[CacheEntry]) -> None:
        for tier in self.tiers:
            tier.demote(entries)

    def reloadable(self, hashes: list[bytes], first: int) -> int:
        """How many blocks from `first` on are better reloaded than computed."""
        if not self.tiers or first >= len(hashes):
            return 0
        size, profile = self._scheduler.block_size, self._scheduler.profile
        all_ms = self._cost.prompt_ms(
            first * size, len(hashes) * size, profile.max_num_batched_tokens
        )
        quick = [
            tier.entries for tier in self.tiers if tier.block_ms * (len(hashes) - first) < all_ms
        ]
        end = first
        while end < len(hashes) and any(hashes[end] in entries for entries in quick):
            end += 1
        return end - first

    def reload(self, hashes: list[bytes], blocks: list[int]) -> list[str]:
        """Blocks its thread. Gives the tier of each block, up to the first that none has."""
        names = []
        for block_hash, block in zip(hashes, blocks, strict=True):
            if not (source := next((t for t in self.tiers if t.reload(block_hash, block)), None)):
                break
            names.append(source.name)
        return names

    def close(self) -> None:
        for tier in self.tiers:
            tier.close()
