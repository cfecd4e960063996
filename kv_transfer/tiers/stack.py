"""A worker's tiers together: what the settings ask for, and when a reload beats computing."""

import importlib
from collections.abc import Callable

from splitserve.config import Config
from splitserve.core.cache_layout import BlockSlot
from splitserve.core.costs import StepCost
from splitserve.core.errors import StartupError
from splitserve.core.holding import TIERS
from splitserve.engine.eviction import CacheEntry
from splitserve.engine.scheduler import Scheduler
from splitserve.kv_transfer.pool_bytes import BlockBytes
from splitserve.kv_transfer.tiers.index import TierIndex
from splitserve.kv_transfer.tiers.tier import Store, Tier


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
        self._scheduler = scheduler
        self._cost = cost
        cache = scheduler.cache
        block_bytes = cache.layout.groups[0].whole_bytes
        capacities = []
        for name in list(TIERS)[1:]:
            module = importlib.import_module(f"{__package__}.{name}_store")
            store: Store | None = module.open_store(config, cache.root, block_bytes)
            if not store:
                continue
            setting = store.size_setting
            capacity = int(getattr(config, setting) * 2**30 // block_bytes)
            if not capacity:
                raise StartupError(f"{setting} is in GiB, and holds no block of {block_bytes:,} B")
            capacities.append(capacity)
            index = TierIndex(capacity, cache.pool.policy)
            self.tiers.append(Tier(name, store, index, cache.pool, open_memory(), block_bytes))
        self.least_blocks = min(capacities, default=0)

    def offload(self, entries: list[CacheEntry]) -> None:
        for tier in self.tiers:
            tier.offload(entries)

    def reloadable(self, hashes: list[bytes], first: int) -> int:
        """Only from tiers that could reload the rest of the chain sooner than it is computed."""
        if first >= len(hashes):
            return 0
        cache, chunk_tokens = self._scheduler.cache, self._scheduler.limits.max_num_batched_tokens
        size, blocks = cache.block_size, cache.layout.moved_blocks(first, len(hashes))
        compute_ms = self._cost.prompt_ms(first * size, len(hashes) * size, chunk_tokens)
        quick = [tier.entries for tier in self.tiers if tier.block_ms * blocks < compute_ms]

        def is_held(key: bytes) -> bool:
            return key in cache.pool.entries or any(key in entries for entries in quick)

        return cache.layout.resume_depth(hashes, is_held, first) - first

    def reload(self, slots: list[BlockSlot]) -> list[str]:
        """Blocks its thread. Gives the tier of each slot, up to the first that none has."""
        names = []
        for slot in slots:
            source = next((tier for tier in self.tiers if tier.reload(slot)), None)
            if not source:
                break
            names.append(source.name)
        return names

    def close(self) -> None:
        for tier in self.tiers:
            tier.close()
