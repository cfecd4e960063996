"""Who holds a prompt's prefix: the directory's answer, merged with what this router knows.

The router knows of blocks before the directory does, since it has had them computed. While there
is no directory, the same knowledge is its only guess at each worker's cache.
"""

from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.core.holding import FEW_BLOCKS, FEW_BLOCKS_DELAY_S, Holding
from splitserve.router.placement.facts import KnownPrefix, RequestFeatures, Worker
from splitserve.router.placement.memory import BlockMemory, CheckpointMemory, count_leading
from splitserve.router.placement.shortlist import WorkerIndex, best_holders

# This long after blocks are computed the directory lists them: many, or only a few.
_PUBLISHED_MS = 500
_FEW_PUBLISHED_MS = _PUBLISHED_MS + FEW_BLOCKS_DELAY_S * 1e3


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
        # A queue for each lifetime, so that each is in order of expiry.
        self._expiries: dict[float, deque[tuple[float, Promise]]] = defaultdict(deque)
        self._memory: BlockMemory | CheckpointMemory = BlockMemory()

    def narrow(
        self, prefix: Prefix, workers: WorkerIndex, shortlist: list[Worker], now_ms: float
    ) -> tuple[Prefix, list[Worker]]:
        """In a large fleet: lists those that have most of it or soon will, and drops the rest."""
        if isinstance(self._memory, BlockMemory):  # for good, so that it forgets only once
            self._memory = CheckpointMemory()
        chain, holdings, _ = prefix
        if holdings is None:
            holdings = self._memory.guess(chain, workers.by_account)
        more = best_holders(holdings, shortlist)
        self._expire(now_ms)
        promise, _ = self._promise_beyond(chain, _most_blocks(holdings))
        if promise and (owner := workers.by_account.get(promise.worker.account)):
            more.append(owner)
        shortlist = list(dict.fromkeys(shortlist + more))
        held = {worker: holdings[worker] for worker in shortlist if worker in holdings}
        return prefix._replace(holdings=held), shortlist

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
            accounts = {worker.account: worker for worker in workers if worker.kv_key == kv_key}
            holdings = self._memory.guess(chain, accounts)
        blocks = _most_blocks(holdings)
        features.holdings |= holdings
        features.key = b"".join(chain[blocks : blocks + 1])
        self._expire(now_ms)
        promise, end = self._promise_beyond(chain, blocks)
        owners = (w for w in workers if promise and w.account is promise.worker.account)
        if cacheable and promise and (owner := next(owners, None)):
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
        lifetime_ms = _FEW_PUBLISHED_MS if len(promise.hashes) < FEW_BLOCKS else _PUBLISHED_MS
        self._expiries[lifetime_ms].append((now_ms + lifetime_ms, promise))
        if self._remembers and promise.chain:
            for worker in {promise.worker, reader or promise.worker}:
                self._memory.remember(worker, promise.chain)

    def withdraw(self, promise: Promise) -> None:
        for block_hash in promise.hashes:
            if self._promised.get(block_hash) is promise:
                del self._promised[block_hash]

    def _expire(self, now_ms: float) -> None:
        for expiries in self._expiries.values():
            while expiries and expiries[0][0] < now_ms:
                _, promise = expiries.popleft()
                self.withdraw(promise)

    def _promise_beyond(self, chain: list[bytes], blocks: int) -> tuple[Promise | None, int]:
        """The promise that takes the chain furthest past so many blocks, and how far."""
        if blocks >= len(chain) or chain[blocks] not in self._promised:
            return None, blocks
        end = count_leading(chain, self._promised, blocks + 1)
        return self._promised[chain[end - 1]], end


def _most_blocks(holdings: dict[Worker, Holding]) -> int:
    return max((holding.blocks for holding in holdings.values()), default=0)
