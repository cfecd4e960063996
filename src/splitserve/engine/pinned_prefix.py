"""A cached prefix that stays where it is while a peer reads it. It needs no slot and no step."""

from splitserve.core.cache_layout import BlockSlot
from splitserve.engine.kv_cache import KVCache


class PinnedPrefix:
    """Its methods belong to the engine's thread."""

    def __init__(self, hashes: list[bytes]) -> None:
        self.hashes = hashes
        self.missing: list[BlockSlot] = []  # held, and awaiting a reload
        self._blocks: list[int] = []

    def pin(self, cache: KVCache, wanted_depth: int) -> None:
        """Beyond the blocks that are cached, it gets some to reload into, if there is room."""
        pool, hashes = cache.pool, self.hashes
        depth = max(cache.cached_depth(hashes), wanted_depth)
        for group in cache.groups:  # all of them first, or a reload's room could evict one
            pool.share(group.listed(hashes, group.needs(depth)), hit=True)
        for group in cache.groups:
            depths = group.needs(depth)
            size = cache.layout.blocks_each(group.index)
            for at, key in zip(depths, group.keys(hashes, depths), strict=True):
                if entry := pool.entries.get(key):
                    self._blocks.append(entry.block)
                elif pool.available >= size:
                    blocks = pool.allocate_joined(size)
                    self.missing.append(BlockSlot(group.index, at, key, blocks))
                    self._blocks.append(blocks[0])

    def commit(self, cache: KVCache, reloaded: int) -> None:
        """So many of `missing` have arrived."""
        for slot in self.missing[:reloaded]:
            cache.groups[slot.group].publish(slot.blocks[0], self.hashes, slot.depth)
        cache.note_chain(self.hashes, len(self.hashes))

    def unpin(self, cache: KVCache) -> None:
        cache.pool.release(self._blocks)
