"""A stream gets a token in every step, and only streams make a step short."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.config import Config
from splitserve.core.tenancy import Tenancy
from splitserve.engine.sequence import (
    GenerationParams,
    PromptScoring,
    Reserved,
    Sequence,
    State,
    Token,
)
from splitserve.engine.speculation.ngram import NgramDrafter
from splitserve.engine.step import SchedulerLimits
from splitserve.worker.profiles import role_profiles
from support.hashing_device import BLOCK, VOCAB, add, assert_complete, make, run, speculate

A, B, C, D = (Tenancy(name) for name in "abcd")
TENANTS = [Tenancy(), A, Tenancy("low", "low"), Tenancy("high", "high")]
PROFILES = st.builds(
    SchedulerLimits,
    max_num_seqs=st.integers(1, 12),
    max_num_batched_tokens=st.integers(1, 16),
    max_prefill_beside_decode=st.integers(1, 16),
)


def step(scheduler):
    """With no device, for prompts that are too long to check slot by slot."""
    plan = scheduler.schedule(0)
    scheduler.update([1] * sum(samples for *_, samples in plan.chunks), {})


def output(sequence):
    return len(sequence.tokens) - sequence.prompt_tokens


def resumed(engine, prompt, done, **fields):
    params = GenerationParams(max_tokens=done + 5)
    sequence = Sequence([*prompt, *[3] * done], len(prompt), params, **fields)
    engine.scheduler.add(sequence)
    return sequence


def steps_to_next_token(engine, sequence):
    length, steps = len(sequence.tokens), 0
    while len(sequence.tokens) == length:
        step(engine.scheduler)
        steps += 1
    return steps


@pytest.mark.parametrize("role", ["colocated", "decode", "prefill"])
def test_a_chat_that_overtakes_a_long_prompt_gets_a_token_in_every_step(role):
    profile = role_profiles(Config(max_num_batched_tokens=32), "cpu", threads=4)[role]
    engine = make(1000, False, profile.max_num_seqs, 32, profile.max_prefill_beside_decode)
    long, chat = add(engine, [1] * 1536, max_tokens=1), add(engine, [2] * 12, max_tokens=60)
    for steps in range(1, 51):
        step(engine.scheduler)
        assert output(chat) == steps
    assert long.computed == 8 + 49 * 31


@settings(max_examples=100)
@given(st.integers(), st.lists(PROFILES, min_size=1, max_size=2), st.booleans(), st.booleans())
def test_in_any_traffic_no_stream_misses_a_step_and_all_finish(seed, profiles, overlaps, drafts):
    rng, first = random.Random(seed), profiles[0]
    limits = first.max_num_seqs, first.max_num_batched_tokens, first.max_prefill_beside_decode
    engine = make(1000, overlaps, *limits)  # a pool that never fills
    scheduler, tenants = engine.scheduler, rng.sample(TENANTS, rng.randint(1, len(TENANTS)))
    if drafts:
        speculate(engine, NgramDrafter())
    sequences, streams = [], set()

    def arrive():
        prompt = rng.choices(range(VOCAB), k=rng.choice([1, 2, 5, 30]))
        fields = {"tenancy": rng.choice(tenants), "due_ms": rng.choice([0, 0, -1])}
        kind = rng.choice(["plain", "plain", "scored", "handed off", "forked"])
        if kind == "forked" and streams:
            parent = rng.choice([s for s in sequences if s in streams])
            prompt = parent.tokens[: parent.prompt_tokens]
            fields |= {"parent": parent, "tenancy": parent.tenancy}
        fields["cache_salt"] = fields["tenancy"].name
        fields["scoring"] = PromptScoring(prompt[1:], 0) if kind == "scored" else None
        fields["wants_fill"] = kind == "handed off"
        sequences.append(add(engine, prompt, fields, max_tokens=rng.randint(1, 15)))

    for turn in range(10_000):
        if turn < 30 and rng.random() < 0.6:
            arrive()
        if turn == 20:
            scheduler.change_limits(profiles[-1])
        stepped, events = engine.step(), scheduler.take_events()
        tokens = [event for event in events if isinstance(event, Token)]
        assert streams <= {token.sequence for token in tokens}
        streams = {t.sequence for t in tokens if t.sequence.state is State.RUNNING}
        for reserved in (event for event in events if isinstance(event, Reserved)):
            scheduler.abandon_fill(reserved.sequence)
            scheduler.cache.release_fill(reserved)
        if turn >= 30 and not (stepped or events):
            break

    for sequence in sequences:
        assert_complete(sequence)
    for batch in engine.runner.batches:
        assert len(batch.token_ids) <= max(p.max_num_batched_tokens for p in profiles)
        assert len(batch.context_lens) <= max(p.max_num_seqs for p in profiles)


@pytest.mark.parametrize(("seqs", "budget"), [(16, 64), (64, 16)])
def test_a_quiet_tenant_gets_in_beside_a_flood_and_no_stream_pauses(seqs, budget):
    engine = make(1000, seqs=seqs, budget=budget, beside_decode=budget)
    flood = [add(engine, [i], {"tenancy": A}, max_tokens=100) for i in range(80)]
    for _ in range(10):
        step(engine.scheduler)
    before = {stream: output(stream) for stream in flood if output(stream)}
    quiet = add(engine, [1, 2, 3], {"tenancy": B}, max_tokens=5)
    for _ in range(7):
        step(engine.scheduler)
    assert quiet.state is State.FINISHED and len(before) == 15
    assert {output(stream) - tokens for stream, tokens in before.items()} == {7}


@pytest.mark.parametrize("early", [0, 5], ids=["new", "with open slots"])
def test_no_tenant_takes_all_the_kept_slots(early):
    engine, streams = make(4000, seqs=64, budget=256, beside_decode=256), []

    def send(name, priority, count):
        """How many of them start. No older stream misses a step meanwhile."""
        fields = {"tenancy": Tenancy(name, priority)}
        sent = [add(engine, [i], fields, max_tokens=100) for i in range(count)]
        before = [output(stream) for stream in streams]
        for _ in range(3):
            engine.step()
        assert [output(stream) - 3 for stream in streams] == before
        streams.extend(filter(output, sent))
        return len(streams) - len(before)

    assert send("b", "low", early) + send("a", "low", 70) == 60
    assert [send("b", "low", 4), send("c", "high", 4), send("d", "high", 4)] == [2, 1, 1]


def test_without_tenants_every_slot_is_used():
    engine = make(1000, seqs=16, budget=64)
    streams = [add(engine, [i], max_tokens=9) for i in range(20)]
    step(engine.scheduler)
    assert sum(map(output, streams)) == 16


@pytest.mark.parametrize("tenancy", TENANTS, ids=lambda tenancy: tenancy.name)
def test_a_long_prompt_ends_though_streams_that_could_fill_the_budget_keep_coming(tenancy):
    engine = make(4000, seqs=64, budget=8, beside_decode=8)
    long = add(engine, [1] * 100, {"tenancy": tenancy}, max_tokens=1)
    for _ in range(1500):
        if engine.scheduler.waiting < 10:
            add(engine, [2], {"tenancy": A}, max_tokens=20)
        step(engine.scheduler)
    assert long.state is State.FINISHED


@pytest.mark.parametrize("order", [(A, B, C, D), (D, C, B, A)], ids=["first", "last"])
def test_tenants_share_what_the_streams_of_another_leave(order):
    engine = make(4000, seqs=64, budget=32, beside_decode=4)
    prompts = []
    for tenancy in order:
        if tenancy is A:
            for i in range(24):
                add(engine, [i], {"tenancy": A}, max_tokens=400)
        else:
            prompts.append(
                add(
                    engine,
                    [1] * 2000,
                    {"tenancy": tenancy, "cache_salt": tenancy.name},
                    max_tokens=1,
                )
            )
        step(engine.scheduler)
    for _ in range(300):
        step(engine.scheduler)
    assert [prompt.computed for prompt in prompts] == pytest.approx([400] * 3, abs=50)


def test_a_stream_that_needs_a_block_preempts_a_prompt_before_another_stream():
    engine = make(2 + 30, budget=64, beside_decode=16)
    streams = [add(engine, [i], max_tokens=3 * BLOCK) for i in range(2)]
    step(engine.scheduler)
    prompt = add(engine, [7] * 30 * BLOCK, max_tokens=1)
    for steps in range(2, 3 * BLOCK):
        step(engine.scheduler)
        assert [output(stream) for stream in streams] == [steps] * 2
    assert prompt.state is State.WAITING and engine.scheduler.preemptions.total() == 1


def test_a_resumed_stream_is_computed_again_in_whole_chunks():
    engine = make(1000, budget=256, beside_decode=8)
    assert steps_to_next_token(engine, resumed(engine, [1] * 1700, done=101)) == 8


def test_a_resumed_stream_still_keeps_steps_short_for_other_streams():
    engine = make(1000, budget=256, beside_decode=8)
    add(engine, [2], max_tokens=100)
    step(engine.scheduler)
    assert steps_to_next_token(engine, resumed(engine, [1] * 70, done=10)) == 10


def test_a_preempted_stream_is_computed_again_in_whole_chunks():
    engine = make(64, budget=64, beside_decode=16)
    first = add(engine, [1] * 30 * BLOCK, max_tokens=34 * BLOCK)
    second = add(engine, [2] * 30 * BLOCK, max_tokens=34 * BLOCK)
    while first.state is not State.FINISHED:
        step(engine.scheduler)
    assert second.state is State.WAITING and output(second)
    assert steps_to_next_token(engine, second) == 2


def test_a_moved_stream_slows_nothing_while_it_waits_for_its_blocks_or_computes_them():
    engine = make(1000, budget=64, beside_decode=2)
    moved = resumed(engine, [1] * 118, done=10, wants_fill=True)
    assert steps_to_next_token(engine, add(engine, [2] * 128, max_tokens=1)) == 2
    engine.scheduler.abandon_fill(moved)
    assert steps_to_next_token(engine, moved) == 2


@pytest.mark.parametrize("done", [0, 40])
def test_forks_that_lost_their_parent_compute_their_prefix_once_in_whole_chunks(done):
    engine = make(1000, budget=64, beside_decode=2)
    lost = Sequence([], 0, None, state=State.FINISHED)
    forks = [resumed(engine, [1] * (129 - done), done, parent=lost) for _ in range(3)]
    for _ in range(3):
        engine.step()
    assert [output(fork) for fork in forks] == [done + 1] * 3
    run(engine)
    assert sum(len(batch.token_ids) for batch in engine.runner.batches) == 128 + 3 * 5


def test_a_stream_whose_fill_failed_overtakes_a_long_prompt_like_any_short_one():
    engine = make(1000, budget=32, beside_decode=32)
    add(engine, [1] * 1536, max_tokens=1)
    moved = resumed(engine, [2] * 5, done=5, wants_fill=True)
    step(engine.scheduler)
    engine.scheduler.abandon_fill(moved)
    assert steps_to_next_token(engine, moved) == 1
