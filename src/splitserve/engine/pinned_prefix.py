"""Holds what a worker has of a prefix while a peer reads it. It needs no seat and no step."""

from splitserve.engine.block_pool import BlockPool


class PinnedPrefix:
    def __init__(self, pool: BlockPool, hashes: list[bytes]) -> None:
        self.blocks: list[int] = []
        self.ready = 0  # the leading blocks that hold their tokens
        self._pool = pool
        self._hashes = hashes

    def take(self, wanted_blocks: int) -> None:
        """Beyond those that the pool has, it gets blocks to reload into, if there is room."""
        hits = self._pool.longest_prefix(self._hashes)
        self._pool.share(hits, hit=True)
        self.ready = len(hits)
        missing = min(max(wanted_blocks - len(hits), 0), self._pool.available)
        self.blocks = hits + self._pool.allocate(missing)

    def commit(self, reloaded_blocks: int) -> None:
        for depth in range(self.ready, self.ready + reloaded_blocks):
            self._pool.commit(self.blocks[depth], self._hashes, depth)
        self.ready += reloaded_blocks

    def release(self) -> None:
        self._pool.release(self.blocks)
