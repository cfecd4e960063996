"""A hand-off or a pull in virtual time, by the steps that workers take over a lease."""

from typing import NamedTuple

import simpy

from splitserve.engine.pinned_prefix import PinnedPrefix
from splitserve.engine.sequence import Reserved, Sequence
from splitserve.tools.planner.worker import Process, VirtualWorker


class Source(NamedTuple):
    worker: VirtualWorker
    lends_only: bool = False
    max_blocks: int = 0  # if not 0
    source: "Source | None" = None


class Fill:
    def __init__(self, env: simpy.Environment, lease_ms: float, timeout_ms: float) -> None:
        self._env, self._lease_ms, self._timeout_ms = env, lease_ms, timeout_ms

    def run(self, worker: VirtualWorker, reserved: Reserved, source: Source) -> Process:
        sequence, first, blocks, _ = reserved
        end = min(first + len(blocks), source.max_blocks or first + len(blocks))
        if end <= first:
            worker.call(worker.scheduler.complete_fill, sequence, first, len(sequence.tokens))
        else:
            yield self._env.timeout(self._lease_ms)
            pull = self._borrow if source.lends_only else self._lease
            yield from pull(worker, sequence, first, end, source)
        worker.call(worker.scheduler.release_fill, reserved)

    def _borrow(
        self, worker: VirtualWorker, sequence: Sequence, first: int, end: int, source: Source
    ) -> Process:
        peer, hashes = source.worker, sequence.hashes[:end]
        loan, end = (
            PinnedPrefix(peer.pool, hashes),
            max(len(peer.pool.prefix_entries(hashes)), first),
        )
        peer.call(loan.take, 0)
        yield self._env.timeout((end - first) * worker.facts.pull_block_ms)
        peer.call(loan.release)
        worker.call(worker.scheduler.complete_fill, sequence, end, len(sequence.tokens))

    def _lease(
        self, worker: VirtualWorker, sequence: Sequence, first: int, end: int, source: Source
    ) -> Process:
        env, peer, tokens = self._env, source.worker, end * worker.facts.block_size
        lease = Sequence([0] * tokens, tokens, None, source.source is not None)
        lease.hashes, lease.due_ms = sequence.hashes, sequence.due_ms
        events = peer.submit(lease)
        while first < end:
            event = events.get()
            while not event.triggered:
                yield event | env.timeout(self._timeout_ms)
                if not event.triggered and peer.worked_until_ms <= env.now - self._timeout_ms:
                    peer.release(lease)  # the two were waiting for each other's room
                    return worker.call(worker.scheduler.abandon_fill, sequence)
            if isinstance(event.value, Reserved):
                assert source.source
                env.process(self.run(peer, event.value, source.source))
            elif event.value and (ready := len(event.value.blocks)) > first:
                yield env.timeout((ready - first) * worker.facts.pull_block_ms)
                first = ready
        peer.release(lease)
        cached_tokens = (
            lease.cached_tokens if lease.cached_tokens < tokens else len(sequence.tokens)
        )
        worker.call(worker.scheduler.complete_fill, sequence, end, cached_tokens)
