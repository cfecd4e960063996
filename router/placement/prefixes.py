"""Who holds a prompt's prefix: the directory's answer, merged with what this router knows.

The router knows of blocks before the directory does, since it has had them computed. While there
is no directory, the same knowledge is its only guess at each worker's cache.
"""

import bisect
from collections import OrderedDict, deque
from collections.abc import Collection, Container
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from splitserve.core.holding import Holding
from splitserve.router.placement.facts import KnownPrefix, RequestFeatures, Worker
from splitserve.router.placement.load import Account

_PUBLISHED_MS = 500  # this long after blocks are computed, the directory lists them


class Prefix(NamedTuple):
    """A prompt among the workers of one KV compatibility key."""

    chain: list[bytes]
    holdings: dict[Worker, Holding] | None  # the directory's answer, if it gave one
    cacheable: bool


@dataclass(slots=True, eq=False)
class Promise:
    """Blocks that a worker is computing, or has just computed."""

    worker: Worker
    chain: list[bytes]
    hashes: list[bytes]  # the end of the chain, which no worker had
    is_computed: bool = False


class PrefixIndex:
    def __init__(self, remembers: bool = True) -> None:
        """A simulation, whose directory never fails, saves time if it `remembers` nothing."""
        self._remembers = remembers
        self._promised: dict[bytes, Promise] = {}
        self._expiries: deque[tuple[float, Promise]] = deque()
        # Least recently used first. A worker keeps its account through changes of role.
        self._remembered = WeakKeyDictionary[Account, OrderedDict[bytes, None]]()

    def locate(
        self,
        kv_key: bytes,
        prefix: Prefix,
        workers: Collection[Worker],
        features: RequestFeatures,
        now_ms: float,
    ) -> None:
        """Writes into `features` which workers have the prompt's blocks, and which soon will."""
        chain, holdings, cacheable = prefix
        if holdings is None:
            holdings = self._guess_holdings(chain, [w for w in workers if w.kv_key == kv_key])
        blocks = max((holding.blocks for holding in holdings.values()), default=0)
        features.holdings |= holdings
        features.key = b"".join(chain[blocks : blocks + 1])
        self._expire(now_ms)
        if cacheable and blocks < len(chain) and chain[blocks] in self._promised:
            end = _count_leading(chain, self._promised, blocks + 1)
            promise = self._promised[chain[end - 1]]
            if owner := next((w for w in workers if w.account is promise.worker.account), None):
                blocks = end
                if promise.is_computed:
                    features.holdings[owner] = Holding(blocks, blocks, 0)
                else:
                    features.promises[owner] = blocks
        features.known[kv_key] = KnownPrefix(chain[blocks - 1] if blocks else b"", blocks)

    def promise(self, worker: Worker, chain: list[bytes], known_blocks: int) -> Promise:
        """The worker will compute the rest of the chain. Call `keep` or `withdraw` later."""
        promise = Promise(worker, chain, chain[known_blocks:])
        self._promised.update(dict.fromkeys(promise.hashes, promise))
        return promise

    def keep(self, promise: Promise, now_ms: float, reader: Worker | None = None) -> None:
        """The worker has computed the blocks, and a `reader` has pulled them."""
        self._expire(now_ms)
        promise.is_computed = True
        self._expiries.append((now_ms + _PUBLISHED_MS, promise))
        if self._remembers and promise.chain:
            for worker in {promise.worker, reader or promise.worker}:
                self._remember(worker, promise.chain)

    def withdraw(self, promise: Promise) -> None:
        for block_hash in promise.hashes:
            if self._promised.get(block_hash) is promise:
                del self._promised[block_hash]

    def _expire(self, now_ms: float) -> None:
        while self._expiries and self._expiries[0][0] < now_ms:
            _, promise = self._expiries.popleft()
            self.withdraw(promise)

    def _remember(self, worker: Worker, chain: list[bytes]) -> None:
        hashes = self._remembered.setdefault(worker.account, OrderedDict())
        hashes.update(dict.fromkeys(chain[_count_leading(chain, hashes) :]))
        for block_hash in reversed(chain):  # like the pool, it forgets tails first
            hashes.move_to_end(block_hash)
        while len(hashes) > worker.total_blocks:
            hashes.popitem(last=False)

    def _guess_holdings(
        self, chain: list[bytes], workers: Collection[Worker]
    ) -> dict[Worker, Holding]:
        holdings = {}
        for worker in workers:
            if blocks := _count_leading(chain, self._remembered.get(worker.account, ())):
                holdings[worker] = Holding(blocks, blocks, 0)
        return holdings


def _count_leading(chain: list[bytes], hashes: Container[bytes], least: int = 0) -> int:
    return bisect.bisect(chain, False, least, key=lambda block_hash: block_hash not in hashes)
