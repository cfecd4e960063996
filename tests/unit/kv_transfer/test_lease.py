"""Both ends of a hand-off, between two engines and with no I/O."""

from collections import Counter

import pytest

from splitserve.engine.port import EnginePort
from splitserve.engine.sequence import Sequence
from splitserve.kv_transfer.lease import FillProgress, Lease
from support.hashing_device import BLOCK, add, assert_complete, contents, make, run

PROMPT = [1, 2, 3] * 6  # four whole blocks, and two tokens
LONG = [1, 2, 3, 4, 0] * 8 + [1]  # ten whole blocks


class Port(EnginePort):
    def __init__(self, blocks=8, layout="full"):
        self.engine = make(blocks, budget=2 * BLOCK, layout=layout)
        super().__init__(self.engine.scheduler)

    def _call(self, function, *arguments):
        function(*arguments)

    def in_use(self):
        return self._cache.pool.ledger().in_use

    def begin_fill(self, prompt=PROMPT, max_tokens=3):
        sequence = add(self.engine, prompt, {"wants_fill": True}, max_tokens=max_tokens)
        run(self.engine)
        (reserved,) = self._scheduler.take_events()
        return sequence, FillProgress(self, reserved)

    def warm(self, tokens, prompt=PROMPT):
        add(self.engine, [*prompt[:tokens], 0], max_tokens=1)
        run(self.engine)
        self._scheduler.take_events()


def read(reader, holder, fill, announcement):
    """Gives the blocks that moved, by group."""
    reads = fill.reads(announcement)
    for each in reads:
        reader.engine.runner.write(each.targets, holder.engine.runner.read(each.sources))
    fill.note_read(announcement, reads)
    return Counter({each.group: len(each.targets) for each in reads})


def test_blocks_are_announced_by_chunk_and_only_those_found_cached_count_as_hits():
    reader, holder = Port(), Port()
    holder.warm(BLOCK)
    sequence, fill = reader.begin_fill()
    lease, sizes = Lease(holder, fill.next_block), []
    lease.compute(Sequence(PROMPT[: 4 * BLOCK], 4 * BLOCK, None), print)
    run(holder.engine)
    for event in holder.engine.scheduler.take_events():
        announcement = lease.announce_computed(event)
        sizes.append(read(reader, holder, fill, announcement).total())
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


def hand_off(reader, holder, prompt):
    sequence, fill = reader.begin_fill(prompt)
    lease, tokens = Lease(holder, fill.next_block), prompt[: fill.end_block * BLOCK]
    lease.compute(Sequence(tokens, len(tokens), None), print)
    run(holder.engine)
    announcements = map(lease.announce_computed, holder.engine.scheduler.take_events())
    moved = sum((read(reader, holder, fill, each) for each in announcements), Counter())
    finish(reader, holder, sequence, lease, fill)
    return moved


def finish(reader, holder, sequence, lease, fill):
    lease.release()
    fill.complete()
    fill.release()
    reader.engine.runner.batches.clear()
    run(reader.engine)
    reader.engine.scheduler.take_events()
    assert_complete(sequence)
    assert (reader.in_use(), holder.in_use()) == (0, 0)


def first_computed(port):
    return port.engine.runner.batches[0].positions[0]


@pytest.mark.parametrize(
    ("layout", "moved"),
    [("window", {0: 2}), ("full+windows", {0: 10, 1: 1, 2: 2}), ("latent+state", {0: 10, 1: 2})],
)
def test_a_hand_off_moves_only_the_window_and_the_last_state(layout, moved):
    reader, holder = Port(64, layout), Port(64, layout)
    assert hand_off(reader, holder, LONG) == moved
    assert first_computed(reader) == 10 * BLOCK


def test_a_hand_off_skips_the_blocks_of_a_prefix_that_lacks_only_its_snapshot():
    reader, holder = Port(64, "latent+state"), Port(64, "latent+state")
    hand_off(reader, holder, LONG)
    assert hand_off(reader, holder, [*LONG[: 7 * BLOCK], *[2] * 9]) == {0: 2, 1: 2}


@pytest.mark.parametrize("layout", ["window", "full+windows", "latent+state", "window+state"])
def test_a_holder_lends_up_to_its_last_snapshot(layout):
    reader, holder = Port(64, layout), Port(64, layout)
    holder.warm(6 * BLOCK, LONG)
    sequence, fill = reader.begin_fill(LONG)
    lease = Lease(holder, fill.next_block)
    lease.pin(holder.hash_prefix(LONG, salt=""))
    read(reader, holder, fill, lease.announce_pinned())
    assert lease.is_intact() and fill.hit_origins() == ["peer"] * 6
    finish(reader, holder, sequence, lease, fill)
    assert first_computed(reader) == 6 * BLOCK


def test_a_window_that_a_tier_gave_in_part_is_not_mistaken_for_the_peers():
    reader, holder = Port(64, "window"), Port(64, "window")
    holder.warm(9 * BLOCK, LONG)
    sequence, fill = reader.begin_fill(LONG)
    slots = fill.reloads(fill.end_block)
    reader.engine.runner.write(slots[0].blocks, contents(reader.layout, 0, LONG, slots[0].depth))
    fill.note_reloaded(slots, ["disk"])
    lease = Lease(holder, fill.next_block)
    lease.pin(holder.hash_prefix(LONG, salt=""))
    read(reader, holder, fill, lease.announce_pinned())
    finish(reader, holder, sequence, lease, fill)
    assert first_computed(reader) == 9 * BLOCK


@pytest.mark.parametrize("layout", ["full+windows", "latent+state"])
@pytest.mark.parametrize("fill_ends_last", [False, True])
def test_a_snapshot_leaves_before_the_blocks_under_it(layout, fill_ends_last):
    reader, holder = Port(64, layout), Port(64, layout)
    holder.warm(10 * BLOCK, LONG)
    sequence, fill = reader.begin_fill(LONG, max_tokens=1)
    lease = Lease(holder, fill.next_block)
    lease.pin(holder.hash_prefix(LONG, salt=""))
    read(reader, holder, fill, lease.announce_pinned())
    fill.complete()
    if fill_ends_last:
        run(reader.engine)
    fill.release()
    run(reader.engine)
    pool = reader.engine.scheduler.cache.pool
    while any(entry.group for entry in pool.entries.values()):
        assert len(pool.longest_prefix(sequence.hashes)) == 10
        pool.allocate(1)
