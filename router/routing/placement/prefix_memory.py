"""What this router has sent to a worker: its guess at that worker's cache when Redis is absent."""

import bisect
from collections import OrderedDict
from collections.abc import Sequence


class PrefixMemory:
    def __init__(self, capacity_blocks: int) -> None:
        self._capacity = capacity_blocks
        self._hashes: OrderedDict[bytes, None] = OrderedDict()

    def remember(self, hashes: Sequence[bytes]) -> None:
        for block_hash in reversed(hashes):  # like the pool, forget tails first
            self._hashes[block_hash] = None
            self._hashes.move_to_end(block_hash)
        while len(self._hashes) > self._capacity:
            self._hashes.popitem(last=False)

    def longest_prefix(self, hashes: Sequence[bytes]) -> int:
        return bisect.bisect(hashes, False, key=lambda block_hash: block_hash not in self._hashes)
