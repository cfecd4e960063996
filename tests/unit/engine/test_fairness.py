"""How the scheduler shares steps, slots and blocks, on a device that checks every slot."""

import collections
import random

import pytest

from splitserve.core.tenancy import Tenancy
from splitserve.engine.sequence import State
from support.hashing_device import BLOCK, add, assert_complete, make, run

A, B, C = (Tenancy(name) for name in "abc")
HIGH, LOW = Tenancy("high", "high"), Tenancy("low", "low")


def ask(engine, tenancy, tokens, tag=0, max_tokens=1, **fields):
    prompt = [*divmod(tag, 40), *[1] * (tokens - 2)]
    fields |= {"tenancy": tenancy, "cache_salt": tenancy.name}
    return add(engine, prompt, fields, max_tokens=max_tokens)


def served(engine, sequences, steps):
    for _ in range(steps):
        assert engine.step()
    tokens = collections.Counter()
    for sequence in sequences:
        tokens[sequence.tenancy] += sequence.computed
    return tokens


def test_tenants_share_by_tokens_whatever_the_number_and_size_of_their_requests():
    engine = make(4000, budget=64)
    sequences = [ask(engine, A, 200, i) for i in range(30)]
    sequences += [ask(engine, B, 20, i) for i in range(300)]
    tokens = served(engine, sequences, 300)
    assert tokens[A] == pytest.approx(tokens[B], abs=32) and tokens[A] > 2000


def test_priorities_share_by_weight_however_many_tenants_they_have_and_none_starves():
    engine = make(4000, budget=64)
    sequences = [ask(engine, t, 64, i) for t in (LOW, A, B, C, HIGH) for i in range(200)]
    tokens = served(engine, sequences, 730)
    assert tokens[HIGH] == pytest.approx(64 * 160, rel=0.05)
    assert tokens[A] + tokens[B] + tokens[C] == pytest.approx(8 * 160, rel=0.15)
    assert tokens[LOW] == pytest.approx(160, abs=32)


@pytest.mark.parametrize("flood_tokens", [6, 100])
def test_a_quiet_tenant_goes_first_though_a_flood_has_every_slot(flood_tokens):
    engine = make(4000, seqs=4, budget=64)
    flood = [ask(engine, A, flood_tokens, i, max_tokens=50) for i in range(100)]
    served(engine, flood, 100)
    quiet = ask(engine, B, 64)
    served(engine, [], 4)
    assert quiet.state is State.FINISHED and not engine.scheduler.preemptions
    run(engine)
    for sequence in (quiet, *flood):
        assert_complete(sequence)
    assert max(len(batch.context_lens) for batch in engine.runner.batches) <= 4


def test_a_tenant_that_was_quiet_for_long_cannot_shut_out_the_others():
    engine = make(4000)
    steady = [ask(engine, A, 200, i) for i in range(40)]
    before = served(engine, steady, 300)[A]
    late = [ask(engine, B, 200, i) for i in range(40)]
    tokens = served(engine, steady + late, 100)
    assert tokens[B] - (tokens[A] - before) <= 9 * 16


def test_a_tenants_requests_go_by_slack_which_wins_it_nothing_from_others():
    engine = make(4000)
    patient, other = ask(engine, A, 64, 0, due_ms=900), ask(engine, B, 640, 1, due_ms=999)
    served(engine, [], 1)
    urgent = [ask(engine, A, 64, 2 + i, due_ms=50 - i) for i in range(4)]
    order = []
    while len(order) < 5:
        engine.step()
        order += [s for s in (patient, *urgent) if s.state is State.FINISHED and s not in order]
    assert order == [*reversed(urgent), patient]
    assert other.computed >= 4 * 64


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_tenant_that_fills_the_pool_gives_up_its_cheapest_sequence(overlaps):
    engine = make(40, overlaps, budget=256, beside_decode=256)
    sizes = (20, 6, 11)
    hogs = [ask(engine, A, n * BLOCK - 2, n, max_tokens=15 * BLOCK) for n in sizes]
    served(engine, [], 2)
    quiet = ask(engine, B, 6 * BLOCK)
    served(engine, [], 4)
    assert quiet.state is State.FINISHED and engine.scheduler.preemptions == {"a": 1}
    assert hogs[0].state is hogs[2].state is State.RUNNING
    run(engine)
    for sequence in (quiet, *hogs):
        assert_complete(sequence)


@pytest.mark.parametrize("seed", range(20))
def test_tenants_that_fight_for_a_pool_all_finish(seed):
    engine, rng, sequences = make(100), random.Random(seed), []
    for step in range(600):
        if rng.random() < 0.04:
            shape = rng.randint(8, 200), step, rng.randint(5, 100)
            sequences.append(
                ask(engine, rng.choice([A, B, C]), *shape, due_ms=rng.choice([0, step]))
            )
        engine.step()
    run(engine)
    for sequence in sequences:
        assert_complete(sequence)


def test_forks_among_tenants_that_are_short_of_blocks_get_their_copies():
    for seed in range(150):
        rng, sequences = random.Random(seed), []
        engine = make(24, overlaps=True, seqs=rng.choice([4, 8]), budget=64)
        for step in range(70):
            if rng.random() < 0.3:
                shape = rng.choice([3, 7, 14, 30, 48]), step, rng.randint(2, 20)
                sequences.append(ask(engine, rng.choice([A, B, C]), *shape, due_ms=step))
            parents = [s for s in engine.scheduler.running if len(s.tokens) > s.prompt_tokens]
            if parents and rng.random() < 0.4:
                parent = rng.choice(parents)
                fields = {
                    "tenancy": parent.tenancy,
                    "cache_salt": parent.cache_salt,
                    "parent": parent,
                }
                sequences.append(
                    add(engine, parent.tokens[: parent.prompt_tokens], fields, max_tokens=3)
                )
            engine.step()
        run(engine)
        for sequence in sequences:
            assert_complete(sequence)
        assert engine.scheduler.cache.pool.available == 24


def test_a_prompt_that_waits_for_its_own_tenants_blocks_holds_up_no_other():
    engine = make(100, budget=64)
    stream = ask(engine, A, 40 * BLOCK, max_tokens=50 * BLOCK)
    served(engine, [], 12)
    blocked = ask(engine, A, 80 * BLOCK, 1)
    for tag in range(30):
        other = ask(engine, B, 30, tag)
        served(engine, [], 2)
        assert other.state is State.FINISHED
    assert (stream.state, blocked.state) == (State.RUNNING, State.WAITING)
    run(engine)
    assert_complete(blocked)


def test_a_stream_that_needs_a_block_preempts_the_cheapest_rather_than_the_youngest():
    engine = make(16, budget=256, beside_decode=256)
    oldest, cheapest, youngest = (ask(engine, A, n * BLOCK, n, max_tokens=3) for n in (4, 3, 9))
    served(engine, [], 2)
    assert [s.state is State.RUNNING for s in (oldest, cheapest, youngest)] == [True, False, True]


def test_admission_leaves_a_reserve_for_streams_to_grow_into():
    engine = make(100, budget=1000, beside_decode=1000)
    streams = [ask(engine, A, 25 * BLOCK, i, max_tokens=BLOCK) for i in range(4)]
    served(engine, [], 1)
    assert [s.state is State.RUNNING for s in streams] == [True, True, True, False]
    run(engine)
    assert not engine.scheduler.preemptions
    whole = ask(engine, A, 100 * BLOCK - 1, 9)
    run(engine)
    assert_complete(whole)


def test_steps_are_short_only_while_tenants_share_the_worker():
    scheduler = (engine := make(4000, budget=64, beside_decode=64)).scheduler

    def step_tokens(now_ms):
        plan = scheduler.schedule(now_ms)
        scheduler.update([1] * len(plan.chunks), {})
        return sum(end - start for _, start, end, _ in plan.chunks)

    ask(engine, A, 4000)
    sizes = [step_tokens(0)]
    ask(engine, B, 16)
    sizes += [step_tokens(now_ms) for now_ms in (1, 2, 59_000, 61_000)]
    assert sizes == [64, 16, 16, 16, 64]


def test_a_quiet_tenants_short_prompt_ends_in_one_step_beside_the_streams_but_not_twice_running():
    engine = make(4000, seqs=64, budget=256, beside_decode=4)
    streams = [ask(engine, A, 2, i, max_tokens=100) for i in range(40)]
    served(engine, streams, 30)
    for tag in range(4):
        ask(engine, B, 12, tag)
        served(engine, [], 1)
    sizes = [len(batch.token_ids) for batch in engine.runner.batches[-4:]]
    assert sizes[:3] == [40 + 12, 40 + 4, 40 + 20] and sizes[3] > 40
