"""A tenant's chats beside another's flood: in virtual time, and on a device that checks slots."""

import itertools
import random
import statistics

import pytest

from splitserve.core.tenancy import Tenancy
from splitserve.engine.scheduler import Scheduler
from support.costs import SteadyCost
from support.floods import CHAT, DOCUMENT, MIXED, TenantCluster, arrivals
from support.hashing_device import add, assert_complete, make, run

ONE_WORKER = {"prefill": 0, "decode": 0, "colocated": 1}
FLOOD, QUIET = Tenancy("flood"), Tenancy("quiet")


def guarded(monkeypatch, blocks=4000, **options):
    """Each look at the clock takes 50 ms."""
    engine = make(blocks, **options)
    engine.scheduler = Scheduler(engine.scheduler.cache, engine.scheduler.limits, SteadyCost())
    ticks = itertools.count(step=50)
    monkeypatch.setattr("splitserve.engine.engine.clock_ms", ticks.__next__)
    return engine


def ask(engine, tenancy, tokens, tag, max_tokens=1):
    fields = {"tenancy": tenancy, "cache_salt": f"{tenancy.name} {tag}"}
    return add(engine, [1] * tokens, fields, max_tokens=max_tokens)


def step_sizes(engine, steps):
    for _ in range(steps):
        assert engine.step()
    return [len(batch.token_ids) for batch in engine.runner.batches[-steps:]]


@pytest.mark.parametrize(
    ("settings", "sizes", "rate_per_s"),
    [({}, MIXED, 5), ({}, [CHAT], 10), (ONE_WORKER, MIXED, 5), (ONE_WORKER, [DOCUMENT], 2)],
)
def test_chats_beside_a_flood_take_at_most_half_as_long_again(settings, sizes, rate_per_s):
    def ttft_ms(*flood):
        chats = arrivals(0.2, 100, [CHAT], "quiet", from_s=15)
        records = TenantCluster(**settings).serve(chats, *flood)
        return statistics.median(record.ttft_ms for record in records if record.label == "quiet")

    assert ttft_ms(arrivals(rate_per_s, 115, sizes, "flood")) <= 1.5 * ttft_ms()


def test_a_chat_has_a_step_of_its_own_and_then_the_floods_streams_take_turns(monkeypatch):
    engine = guarded(monkeypatch, seqs=64, budget=256, beside_decode=256)
    flood = [ask(engine, FLOOD, 2, i, max_tokens=500) for i in range(70)]
    assert step_sizes(engine, 20)[-1] == 60
    ask(engine, QUIET, 32, 0)
    own, *later = step_sizes(engine, 61)
    assert own == 32 and max(later) < 20
    lengths = [len(sequence.tokens) for sequence in flood[:60]]
    assert max(lengths) - min(lengths) <= 2 and min(lengths) > 25
    assert step_sizes(engine, 200)[-1] == 60  # the chats have stopped


@pytest.mark.parametrize(
    ("flood", "streams", "other", "tokens"),
    [
        (FLOOD, 70, FLOOD, 32),  # one tenant
        (FLOOD, 60, QUIET, 32),  # nothing waits
        (FLOOD, 70, QUIET, 200),  # no chat
        (Tenancy("flood", "high"), 70, QUIET, 32),
    ],
)
def test_otherwise_every_stream_has_a_token_in_every_step(
    monkeypatch, flood, streams, other, tokens
):
    engine = guarded(monkeypatch, seqs=64, budget=256, beside_decode=256)
    for tag in range(streams):
        ask(engine, flood, 2, tag, max_tokens=500)
    step_sizes(engine, 20)
    ask(engine, other, tokens, "other")
    assert min(step_sizes(engine, 20)) == 60


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_streams_that_rest_give_the_same_tokens_and_keep_the_limits(monkeypatch, seed, overlaps):
    rng, sequences = random.Random(seed), []
    engine = guarded(monkeypatch, rng.choice([60, 600]), overlaps=overlaps, seqs=24, budget=32)
    for step in range(150):
        tenancy, longest = (QUIET, 16) if rng.random() < 0.15 else (FLOOD, 40)
        sequences.append(ask(engine, tenancy, rng.randint(2, longest), step, rng.randint(1, 40)))
        engine.step()
    run(engine)
    for sequence in sequences:
        assert_complete(sequence)
    batches = engine.runner.batches
    assert all(len(b.token_ids) <= 32 and len(b.context_lens) <= 24 for b in batches)
    assert not engine.scheduler.cache.pool.ledger().in_use


def test_a_finished_sequence_is_forgotten_while_earlier_prompts_still_wait(monkeypatch):
    engine = guarded(monkeypatch, seqs=2)
    for tag in range(4):
        ask(engine, FLOOD, 2, tag, max_tokens=500)
    step_sizes(engine, 3)
    late = ask(engine, FLOOD, 2, "late")
    step_sizes(engine, 1)
    engine.scheduler.finish(late)
    assert not any(late in since_ms for since_ms in engine.scheduler._guard._unstarted.values())
