"""Blocks that this router knows of before the directory does: under way, or just computed."""

import bisect
from collections import deque
from dataclasses import dataclass

from splitserve.router.routing.placement.facts import Worker

_PUBLISHED_MS = 500  # by then the directory lists them


@dataclass(slots=True, eq=False)
class Promise:
    worker: Worker
    hashes: list[bytes]
    kept: bool = False


class Promises:
    def __init__(self) -> None:
        self._by_hash: dict[bytes, Promise] = {}
        self._kept: deque[tuple[float, Promise]] = deque()

    def make(self, worker: Worker, hashes: list[bytes]) -> Promise:
        """Each must be kept or withdrawn."""
        promise = Promise(worker, hashes)
        self._by_hash.update(dict.fromkeys(hashes, promise))
        return promise

    def keep(self, promise: Promise, now_ms: float) -> None:
        self._expire(now_ms)
        promise.kept = True
        self._kept.append((now_ms + _PUBLISHED_MS, promise))

    def withdraw(self, promise: Promise) -> None:
        for block_hash in promise.hashes:
            if self._by_hash.get(block_hash) is promise:
                del self._by_hash[block_hash]

    def longest(self, chain: list[bytes], first: int, now_ms: float) -> tuple[Promise, int] | None:
        """The one that reaches furthest beyond the `first` blocks, and how far."""
        self._expire(now_ms)
        if first >= len(chain) or chain[first] not in self._by_hash:
            return None
        end = bisect.bisect(chain, False, first + 1, key=lambda h: h not in self._by_hash)
        return self._by_hash[chain[end - 1]], end

    def _expire(self, now_ms: float) -> None:
        while self._kept and self._kept[0][0] < now_ms:
            self.withdraw(self._kept.popleft()[1])
