"""Both ends of a hand-off, between two engines and with no I/O."""

from splitserve.engine.port import EnginePort
from splitserve.engine.sequence import Sequence
from splitserve.kv_transfer.lease import FillProgress, Lease
from support.hashing_device import BLOCK, add, assert_complete, make, run

PROMPT = [1, 2, 3] * 6  # four whole blocks, and two tokens


class Port(EnginePort):
    def __init__(self):
        self.engine = make(8, budget=2 * BLOCK)
        super().__init__(self.engine.scheduler)

    def _call(self, function, *arguments):
        function(*arguments)

    def in_use(self):
        return self._cache.pool.ledger().in_use

    def begin_fill(self):
        sequence = add(self.engine, PROMPT, {"wants_fill": True}, max_tokens=3)
        run(self.engine)
        (reserved,) = self._scheduler.take_events()
        return sequence, FillProgress(self, reserved)

    def warm(self, tokens):
        add(self.engine, [*PROMPT[:tokens], 0], max_tokens=1)
        run(self.engine)
        self._scheduler.take_events()


def read(reader, holder, fill, announcement):
    targets = fill.next_targets(len(announcement.blocks))
    for source, target in zip(announcement.blocks, targets, strict=True):
        for i in range(BLOCK):
            value = holder.engine.runner.slots[source * BLOCK + i]
            reader.engine.runner.slots[target * BLOCK + i] = value
    fill.note_read(announcement)


def test_blocks_are_announced_by_chunk_and_only_those_found_cached_count_as_hits():
    reader, holder = Port(), Port()
    holder.warm(BLOCK)
    sequence, fill = reader.begin_fill()
    lease, sizes = Lease(holder, fill.next_block), []
    lease.compute(Sequence(PROMPT[: 4 * BLOCK], 4 * BLOCK, None), print)
    run(holder.engine)
    for event in holder.engine.scheduler.take_events():
        announcement = lease.announce_computed(event)
        sizes.append(len(announcement.blocks))
        read(reader, holder, fill, announcement)
    assert sizes == [1, 2, 1] and not (lease.has_more or fill.has_more)
    assert fill.hit_origins() == ["peer"]
    lease.release()
    fill.complete()
    fill.release()
    run(reader.engine)
    assert_complete(sequence)
    assert (sequence.cached_tokens, reader.in_use(), holder.in_use()) == (BLOCK, 0, 0)


def test_a_holder_lends_what_it_has_and_the_reader_computes_the_rest():
    reader, holder = Port(), Port()
    holder.warm(2 * BLOCK)
    sequence, fill = reader.begin_fill()
    lease = Lease(holder, fill.next_block)
    lease.pin(holder.hash_prefix(PROMPT, salt=""))
    read(reader, holder, fill, lease.announce_pinned())
    assert lease.is_intact() and holder.in_use() == 2
    lease.release()
    fill.complete()
    fill.release()
    run(reader.engine)
    assert_complete(sequence)
    assert (sequence.cached_tokens, reader.in_use(), holder.in_use()) == (2 * BLOCK, 0, 0)


def test_an_abandoned_fill_keeps_its_blocks_until_it_is_released():
    reader = Port()
    sequence, fill = reader.begin_fill()
    fill.abandon()
    run(reader.engine)
    assert reader.in_use() == 4
    fill.release()
    run(reader.engine)
    assert_complete(sequence)
    assert reader.in_use() == 0
