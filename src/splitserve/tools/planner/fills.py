"""Drives the product's own `Lease` and `FillProgress` in virtual time, in place of gRPC."""

from typing import NamedTuple

import simpy

from splitserve.engine.sequence import Computed, Reserved, Sequence
from splitserve.kv_transfer.lease import Announcement, FillProgress, Lease
from splitserve.tools.planner.worker import Process, VirtualWorker


class VirtualSource(NamedTuple):
    """The `Source` of prefill.proto, with a simulated worker."""

    worker: VirtualWorker
    lends_only: bool = False
    max_blocks: int = 0  # if not 0
    source: "VirtualSource | None" = None


class VirtualFills:
    def __init__(self, env: simpy.Environment, lease_ms: float, timeout_ms: float) -> None:
        self._env = env
        self._lease_ms = lease_ms
        self._timeout_ms = timeout_ms

    def run(self, reader: VirtualWorker, reserved: Reserved, source: VirtualSource) -> Process:
        fill = FillProgress(reader, reserved)
        if source.max_blocks:
            fill.stop_at(source.max_blocks)
        try:
            if fill.has_more:
                yield from self._pull(reader, reserved.sequence, fill, source)
            fill.complete()
        except TimeoutError:
            fill.abandon()
        fill.release()

    def _pull(
        self, reader: VirtualWorker, sequence: Sequence, fill: FillProgress, source: VirtualSource
    ) -> Process:
        env, holder = self._env, source.worker
        lease = Lease(holder, fill.next_block)

        def read(announcement: Announcement) -> Process:
            if reads := fill.reads(announcement):
                blocks = sum(len(each.targets) for each in reads)
                yield env.timeout(blocks * reader.facts.pull_block_ms)
            fill.note_read(announcement, reads)

        yield env.timeout(self._lease_ms)
        if source.lends_only:
            lease.pin(sequence.hashes[: fill.end_block])
            yield from read(lease.announce_pinned())
            return lease.release()
        tokens = fill.end_block * holder.block_size
        prompt = Sequence(
            [0] * tokens, tokens, None, hashes=sequence.hashes, due_ms=sequence.due_ms
        )
        prompt.wants_fill = source.source is not None
        prompt.tenancy = sequence.tenancy
        events = simpy.Store(env)
        lease.compute(prompt, events.put)
        while lease.has_more:
            event = events.get()
            while not event.triggered:
                yield event | env.timeout(self._timeout_ms)
                if not event.triggered and holder.worked_until_ms <= env.now - self._timeout_ms:
                    lease.release()
                    raise TimeoutError("the two were waiting for each other's room")
            if isinstance(event.value, Reserved):
                assert source.source
                env.process(self.run(holder, event.value, source.source))
            elif isinstance(event.value, Computed):
                yield from read(lease.announce_computed(event.value))
        lease.release()
