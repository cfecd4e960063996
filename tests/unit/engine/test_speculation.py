"""How much is drafted, and what is kept. test_scheduler.py shows that output never changes."""

import itertools
from types import SimpleNamespace

import pytest

from splitserve.core.costs import StepCost
from splitserve.engine.batch import SPARE_SAMPLES
from splitserve.engine.sequence import Sequence
from splitserve.engine.speculation.ngram import NgramDrafter
from splitserve.engine.speculation.odds import Odds
from support.hashing_device import (
    BLOCK,
    add,
    assert_complete,
    make,
    model_drafter,
    run,
    speculate,
)

NEVER = 10**9


def drafted(streams, **drafter):
    """On a device that is bound by its arithmetic from 8 tokens on."""
    engine = make(1024, seqs=streams, budget=128, beside_decode=128)
    cost = StepCost({1: 10, 8: 10, 16: 20}, 0)
    speculator = speculate(engine, model_drafter(engine, **drafter), cost)
    sequences = [
        add(engine, [i % 5, i // 5], max_tokens=120 // streams + 20) for i in range(streams)
    ]
    run(engine)
    for sequence in sequences:
        assert_complete(sequence)
    return speculator


def test_right_drafts_are_all_kept():
    speculator = drafted(1, wrong_in=NEVER)
    assert speculator.kept_counts[5] > 20 and speculator.kept_counts[0] == 0
    assert speculator.drafted_tokens == sum(i * n for i, n in enumerate(speculator.kept_counts))


def test_drafts_shorten_as_the_batch_grows_and_end_when_it_is_compute_bound():
    assert max(i for i, n in enumerate(drafted(4, wrong_in=NEVER).kept_counts) if n) < 5
    assert drafted(16, wrong_in=NEVER).drafted_tokens == 0


def test_drafting_ends_when_drafts_are_wrong_or_cost_what_they_save():
    assert 0 < drafted(1, wrong_in=1, step_ms=3).drafted_tokens < 40
    assert drafted(1, wrong_in=NEVER, step_ms=10).drafted_tokens == 0


@pytest.mark.parametrize(("believed_ms", "real_ms"), [(0.5, 2), (2, 0.5)])
def test_the_draft_models_fit_follows_its_real_steps(monkeypatch, believed_ms, real_ms):
    clock = SimpleNamespace(monotonic=itertools.count(step=real_ms / 1e3).__next__)
    monkeypatch.setattr("splitserve.engine.speculation.draft_model.time", clock)
    cost = StepCost({1: believed_ms, 256: believed_ms}, 0)
    drafter = drafted(1, wrong_in=NEVER, cost=cost).drafter
    assert drafter.cost_ms(1) == pytest.approx(real_ms, rel=0.05)


def test_drafts_never_ask_for_more_samples_than_a_runner_has_room_for():
    engine = make(256, seqs=40, budget=512, beside_decode=512)
    speculate(engine, model_drafter(engine))
    for i in range(40):
        add(engine, [i % 5], max_tokens=20)
    run(engine)
    assert max(len(batch.sample_rows) for batch in engine.runner.batches) == 40 + SPARE_SAMPLES


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_full_pool_still_advances_its_oldest_request(overlaps):
    engine = make(7, overlaps, budget=32)
    speculator = speculate(engine, model_drafter(engine))
    old = add(engine, [1] * 4 * BLOCK, max_tokens=3 * BLOCK)
    young = add(engine, [2] * 3 * BLOCK, max_tokens=4 * BLOCK)
    run(engine)
    assert_complete(old)
    assert_complete(young)
    assert engine.scheduler.preemptions and sum(speculator.kept_counts[1:])
    assert engine.scheduler.cache.pool.ledger().in_use == 0


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 1, 2, 3], [4, 5, 6]),
        ([1, 2, 3, 4, 5, 6, 7, 9, 3, 4, 8, 8, 8, 1, 2, 3, 4], [5, 6, 7]),  # the longer match
        ([7, 1, 2, 1, 2, 1, 2], [1, 2, 1]),
        ([1, 2, 3, 4, 5, 1], []),
        ([256, 512, 0, 9, 1, 2], []),  # their bytes match, out of step
        ([1], []),
    ],
)
def test_look_up_goes_on_as_the_text_did_before(tokens, drafts):
    drafter, sequence = NgramDrafter(), Sequence(tokens, len(tokens), None)
    guessed = drafter.chances(sequence, 3) and drafter.draft({sequence: 3})[sequence]
    assert guessed == drafts


def test_a_run_of_misses_is_soon_forgotten_where_drafts_are_mostly_kept():
    odds, (usual, unlucky) = Odds(), (Sequence([1], 1, None) for _ in range(2))
    for sequence, kept, checks in ((usual, 1, 200), (unlucky, 0, 12)):
        for _ in range(checks):
            odds.chances(sequence, 1)
            odds.learn(sequence, 1, kept)
    (at_once,), *_, (later,) = (odds.chances(unlucky, 1) for _ in range(30))
    assert at_once < 0.5 and later > 0.7
