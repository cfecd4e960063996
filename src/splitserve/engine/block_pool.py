"""Who uses which KV block, and which blocks the prefix cache remembers. Holds no tensor."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Ledger:
    total: int
    free: int  # hold nothing
    cached: int  # hold a prefix that nobody uses now; evicted on demand
    in_use: int


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self.touched = 0  # blocks that have ever been allocated
        self._users: dict[int, int] = {}
        self._free = list(reversed(range(total)))  # a stack, so that few pages are ever touched
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def ledger(self) -> Ledger:
        return Ledger(self.total, len(self._free), len(self._cached), len(self._users))

    def longest_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = []
        for block_hash in hashes:
            if (block := self._by_hash.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def idle_among(self, blocks: Iterable[int]) -> int:
        """How many of `blocks` would leave `available` if they were shared."""
        return sum(block in self._cached for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        """Add a user to blocks that are cached or in use."""
        for block in blocks:
            self._cached.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1

    def allocate(self, count: int) -> list[int]:
        if count > self.available:
            raise ValueError(f"{count} blocks wanted; {self.available} available")
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self.touched = max(self.touched, self.total - len(self._free))
        self._users.update(dict.fromkeys(blocks, 1))
        return blocks

    def commit(self, block: int, block_hash: bytes) -> None:
        """Publish a complete block. If its twin got there first, this one stays private."""
        if block_hash not in self._by_hash:
            self._by_hash[block_hash] = block
            self._hash_of[block] = block_hash
            self._changes[block_hash] = True

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first, so that a tail is evicted before the prefix it depends on.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] == 0:
                del self._users[block]
                if block in self._hash_of:
                    self._cached[block] = None
                else:
                    self._free.append(block)

    def take_changes(self) -> dict[bytes, bool]:
        """The hashes gained (True) and lost (False) since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        del self._by_hash[block_hash]
        self._changes[block_hash] = False
        return block
