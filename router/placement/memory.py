"""What this router has sent to each worker: its guess at their caches, if there is no directory."""

import bisect
from collections import OrderedDict
from collections.abc import Container, Mapping
from weakref import ReferenceType, WeakKeyDictionary, ref

from splitserve.core.holding import Holding
from splitserve.router.placement.facts import Worker
from splitserve.router.placement.load import Account

# In blocks, each about a fifth more than the last.
_DEPTHS = sorted({round(2 ** (step / 4)) for step in range(100)})
_MAX_CHECKPOINTS = 2**18
_LAST_HOLDERS = 2


class BlockMemory:
    """Every block that each worker's pool has room for. It grows with the fleet."""

    def __init__(self) -> None:
        # Least recently used first. A worker keeps its account through changes of role.
        self._hashes = WeakKeyDictionary[Account, OrderedDict[bytes, None]]()

    def remember(self, worker: Worker, chain: list[bytes]) -> None:
        hashes = self._hashes.setdefault(worker.account, OrderedDict())
        known = count_leading(chain, hashes)
        # Like the pool, it forgets tails first.
        for block_hash in reversed(chain[known:]):
            hashes[block_hash] = None
        for block_hash in reversed(chain[:known]):
            hashes.move_to_end(block_hash)
        for _ in range(len(hashes) - worker.total_blocks):
            hashes.popitem(last=False)

    def guess(self, chain: list[bytes], workers: Mapping[Account, Worker]) -> dict[Worker, Holding]:
        holdings = {}
        for account, worker in workers.items():
            if blocks := count_leading(chain, self._hashes.get(account, ())):
                holdings[worker] = Holding(blocks, blocks, 0)
        return holdings


class CheckpointMemory:
    """For a large fleet: a few depths of each recent chain, and the last workers to have them."""

    def __init__(self) -> None:
        self._holders = OrderedDict[bytes, tuple[ReferenceType[Account], ...]]()

    def remember(self, worker: Worker, chain: list[bytes]) -> None:
        holders, latest = self._holders, ref(worker.account)
        for depth in reversed(_depths(chain)):
            earlier = holders.pop(chain[depth - 1], ())
            if latest not in earlier:
                earlier = (latest, *earlier[: _LAST_HOLDERS - 1])
            holders[chain[depth - 1]] = earlier
        while len(holders) > _MAX_CHECKPOINTS:
            holders.popitem(last=False)

    def guess(self, chain: list[bytes], workers: Mapping[Account, Worker]) -> dict[Worker, Holding]:
        holdings = {}
        for depth in _depths(chain):
            for holder in self._holders.get(chain[depth - 1], ()):
                if (account := holder()) and account in workers:
                    holdings[workers[account]] = Holding(depth, depth, 0)
        return holdings


def count_leading(chain: list[bytes], hashes: Container[bytes], least: int = 0) -> int:
    return bisect.bisect(chain, False, least, key=lambda block_hash: block_hash not in hashes)


def _depths(chain: list[bytes]) -> list[int]:
    return _DEPTHS[: bisect.bisect(_DEPTHS, len(chain))]
