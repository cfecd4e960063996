"""The scheduler, on a device that checks every slot that it reads."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.core.cache_layout import BlockSlot, block_key
from splitserve.core.retention import Retention
from splitserve.core.tenancy import Tenancy
from splitserve.engine.processors import ProcessorError
from splitserve.engine.sequence import (
    Computed,
    Failed,
    PromptScoring,
    Reserved,
    Sequence,
    State,
    Token,
)
from splitserve.engine.speculation.ngram import NgramDrafter
from support.hashing_device import (
    BLOCK,
    LAYOUTS,
    VOCAB,
    add,
    assert_complete,
    contents,
    kv_of,
    make,
    model_drafter,
    prompt_scores,
    run,
    score_of,
    speculate,
)

TENANTS = [Tenancy(), Tenancy("b"), Tenancy("c", "low"), Tenancy("d", "high")]
SALTS = {"default": "", "b": "", "c": "c", "d": "d"}


class Traffic:
    """Requests, their forks, leases, cancellations, and fills that succeed, fail or land late."""

    def __init__(self, engine, rng):
        self.engine, self.scheduler, self.rng = engine, engine.scheduler, rng
        self.layout, self.limits = self.scheduler.cache.layout, self.scheduler.limits
        blocks, self.budget = self.scheduler.cache.total_blocks, self.limits.max_num_batched_tokens
        self.capacity = self.layout.longest_tokens(blocks, self.budget, 48)
        self.stems = [rng.choices(range(VOCAB), k=self.capacity) for _ in range(2)]
        self.requests, self.leases, self.fills, self.late_reads = [], {}, [], []
        self.scores, self.tenants = {}, TENANTS[: rng.randint(1, len(TENANTS))]
        self.scheduler.cache.tiers = self

    def reloadable(self, hashes, depth):
        return self.rng.randint(0, max(len(hashes) - depth, 0)) if self.rng.random() < 0.3 else 0

    def offload(self, entries):
        assert self.scheduler.cache.pool.still_lists(entries)

    def request(self):
        length = self.rng.randint(1, self.capacity - 1)
        shared = self.rng.randint(0, length)
        prompt = self.rng.choice(self.stems)[:shared]
        prompt += self.rng.choices(range(VOCAB), k=length - shared)
        scoring = PromptScoring(prompt[1:], 0) if self.rng.random() < 0.2 else None
        self.add(prompt, wants_fill=self.rng.random() < 0.4, scoring=scoring)

    def fork(self):
        if self.requests:
            parent = self.rng.choice(self.requests)
            shared = self.rng.randint(0, min(len(parent.tokens), self.capacity - 2))
            self.add([*parent.tokens[:shared], self.rng.randrange(VOCAB)], parent=parent)

    def add(self, prompt, **fields):
        params = {
            "max_tokens": self.rng.randint(1, self.capacity - len(prompt)),
            "stop_token_ids": frozenset(self.rng.choice([(), (), (0,)])),
            "num_top_logprobs": self.rng.choice([None, 0]),
        }
        fields["parks"] = self.rng.random() < 0.3
        fields |= {"tenancy": self.rng.choice(self.tenants), "due_ms": self.rng.choice([0, 0, -1])}
        fields["retention"] = Retention(self.rng.choice([0, 0.001, 60]), self.rng.choice([0, 9]))
        fields["cache_salt"] = SALTS[fields["tenancy"].name]
        self.requests.append(add(self.engine, prompt, fields, **params))

    def lease(self):
        tokens = self.rng.choice(self.stems)[: self.rng.randint(1, self.capacity // BLOCK) * BLOCK]
        sequence = Sequence(tokens, len(tokens), None, tenancy=self.rng.choice(self.tenants))
        sequence.cache_salt = SALTS[sequence.tenancy.name]
        self.leases[sequence] = Computed(sequence, 0, [])
        sequence.wants_fill = self.rng.random() < 0.3
        if self.rng.random() < 0.3:
            sequence.scoring = PromptScoring([*tokens[1:], 0], 0)
        self.scheduler.add(sequence)

    def cancel(self):
        if self.requests:
            sequence = self.requests.pop(self.rng.randrange(len(self.requests)))
            self.scheduler.finish(sequence)
            self.scheduler.finish(sequence)

    def end_lease(self):
        if self.leases:
            self.scheduler.finish(sequence := self.rng.choice(list(self.leases)))
            del self.leases[sequence]

    def end_whole_lease(self):
        """As a reader does that never gives up."""
        for sequence, depth, _ in list(self.leases.values()):
            if depth * BLOCK == len(sequence.tokens):
                self.scheduler.finish(sequence)
                del self.leases[sequence]

    def change_role(self):
        budget = self.rng.randint(min(self.limits.max_num_seqs, self.budget), self.budget)
        self.scheduler.change_limits(replace(self.limits, max_num_batched_tokens=budget))

    def end_fill(self):
        if not self.fills:
            return
        reserved = self.fills.pop(self.rng.randrange(len(self.fills)))
        if self.rng.random() < 0.4:
            self.scheduler.abandon_fill(reserved.sequence)
            self.late_reads.append(reserved)
            return
        sequence, first, end = reserved[:3]
        depth, slots = self.rng.choice([end, self.rng.randint(first, end)]), []
        for index, group in enumerate(self.layout.groups):
            targets, each = reserved.targets[index], self.layout.blocks_each(index)
            for i, at in enumerate(self.layout.needs(group, depth, first)):
                key, blocks = block_key(index, sequence.hashes[at]), targets[i * each :][:each]
                if key not in reserved.present:
                    slots.append(BlockSlot(index, at, key, blocks))
        scored = sequence.scoring and sequence.scoring.pending and reserved.from_peer
        if not scored and self.rng.random() < 0.2:  # a tier has lost one
            del slots[self.rng.randint(0, len(slots)) :]
        for group, at, _, blocks in slots:
            self.engine.runner.write(blocks, contents(self.layout, group, sequence.tokens, at))
        scores = prompt_scores([*sequence.tokens, 0])[first * BLOCK : depth * BLOCK]
        self.scheduler.complete_fill(sequence, slots, 0, scores if scored else ())
        self.scheduler.cache.release_fill(reserved)

    def land_late(self):
        if self.late_reads:
            reserved = self.late_reads.pop()
            for blocks in reserved.targets:
                self.engine.runner.write(blocks, [(0, "garbage")] * len(blocks) * BLOCK)
            self.scheduler.cache.release_fill(reserved)

    def step(self):
        stepped = self.engine.step()
        for event in self.scheduler.take_events():
            if isinstance(event, Reserved):
                self.fills.append(event)
            elif isinstance(event, Computed) and event.sequence in self.leases:
                self.leases[event.sequence] = event
            elif isinstance(event, Token):
                self.scores.setdefault(event.sequence, []).append(event.score)
        for sequence, depth, runs in self.leases.values():
            for group, first, blocks in runs:
                depths = self.layout.needs(self.layout.groups[group], depth)
                held = [contents(self.layout, group, sequence.tokens, at) for at in depths]
                assert first == depths.start
                assert self.engine.runner.read(blocks) == [value for each in held for value in each]
            assert len(runs) == len(self.layout.groups) or depth * BLOCK < len(sequence.tokens)
            if scoring := sequence.scoring:
                scores = [*map(score_of, kv_of(sequence.tokens[: depth * BLOCK]), scoring.targets)]
                assert scoring.scores[: len(scores)] == scores
        ledger = self.scheduler.cache.pool.ledger()
        assert ledger.free + ledger.cached + ledger.in_use == ledger.total
        return stepped


@settings(max_examples=300)
@given(
    seed=st.integers(),
    layout=st.sampled_from(list(LAYOUTS)),
    longest=st.integers(2, 12),
    spare=st.sampled_from([0, 0, 1, 5, 20]),
    overlaps=st.booleans(),
    drafter=st.sampled_from([None, lambda _: NgramDrafter(), model_drafter]),
    seqs=st.integers(1, 6),
    budget=st.integers(1, 20),
    beside_decode=st.integers(1, 20),
)
def test_any_traffic_gives_the_right_tokens_and_leaves_no_block(
    seed, drafter, longest, spare, **shape
):
    blocks = LAYOUTS[shape["layout"]].peak_blocks(longest * BLOCK, shape["budget"]) + spare
    engine, rng = make(blocks, **shape), random.Random(seed)
    if drafter:
        speculate(engine, drafter(engine))
    t = Traffic(engine, rng)
    weights = {t.step: 12, t.request: 3, t.fork: 2, t.lease: 1, t.cancel: 1, t.change_role: 0.5}
    weights |= {t.end_fill: 2, t.land_late: 1, t.end_lease: 1}
    for action in rng.choices(list(weights), list(weights.values()), k=120):
        action()
    for _ in range(10_000):
        if not (t.step() or t.fills or t.late_reads or t.leases):
            break
        rng.choice([t.end_fill, t.land_late, t.end_whole_lease])()

    scheduler = engine.scheduler
    for sequence in t.requests:
        assert_complete(sequence)
        if sequence.params.num_top_logprobs is not None:
            scores = prompt_scores(sequence.tokens)[sequence.prompt_tokens - 1 :]
            assert t.scores[sequence] == scores
        if sequence.parks:
            scheduler.finish(sequence)
    assert (scheduler.cache.pool.ledger().in_use, scheduler.running, scheduler.waiting) == (
        0,
        [],
        0,
    )
    draft_batches = engine.speculator.drafter._runner.batches if drafter is model_drafter else []
    for batch in engine.runner.batches + draft_batches:
        assert len(batch.token_ids) <= shape["budget"]
        assert len(batch.context_lens) <= shape["seqs"]


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_full_pool_preempts_the_youngest_and_all_finish(overlaps):
    engine = make(7, overlaps, budget=32)
    old = add(engine, [1] * 4 * BLOCK, max_tokens=3 * BLOCK)
    young = add(engine, [2] * 3 * BLOCK, max_tokens=4 * BLOCK)
    while old.state is not State.FINISHED:
        assert engine.step()
        assert old.state is not State.WAITING
    run(engine)
    assert engine.scheduler.preemptions.total() > 0
    assert_complete(old)
    assert_complete(young)


def test_a_long_prompt_beside_a_stream_gets_only_its_small_budget():
    engine = make(64, budget=32, beside_decode=4)
    add(engine, [1] * 40, max_tokens=50)
    engine.step(), engine.step()
    add(engine, [2] * 10, max_tokens=1)
    engine.step(), engine.step(), engine.step(), engine.step()
    assert [len(batch.token_ids) for batch in engine.runner.batches] == [32, 8, 5, 5, 3, 1]


@pytest.mark.parametrize("cached", [0, 8 * BLOCK])
def test_a_short_prompt_overtakes_long_ones_and_the_oldest_still_advances(cached):
    engine = make(128, budget=32, beside_decode=8)
    add(engine, [4] * cached + [5], max_tokens=1)
    run(engine)
    add(engine, [1], max_tokens=50)
    engine.step()
    oldest, second = add(engine, [2] * 100, max_tokens=1), add(engine, [3] * 100, max_tokens=1)
    engine.step()
    short = add(engine, [4] * cached + [6] * 12, max_tokens=1)
    engine.step(), engine.step()
    assert (short.state, oldest.computed, second.computed) == (State.FINISHED, 8 + 2 + 2, 0)
    engine.step()
    assert oldest.computed == 20
    run(engine)
    for sequence in (oldest, second, short):
        assert_complete(sequence)


@given(st.lists(st.integers(2, 16), min_size=1, max_size=3), st.booleans(), st.booleans())
def test_no_short_prompt_waits_out_a_long_one(lengths, has_twin, long_comes_second):
    engine = make(256, budget=32, beside_decode=8)
    add(engine, [1], max_tokens=100)
    engine.step()
    shorts = [add(engine, [3] * 16, max_tokens=1)] if long_comes_second else []
    for tail in range(1 + has_twin):
        add(engine, [2] * 300 + [tail], max_tokens=1)
    shorts += [add(engine, [4 + i] * n, max_tokens=1) for i, n in enumerate(lengths)]
    for _ in range(14):
        engine.step()
    assert {short.state for short in shorts} == {State.FINISHED}


def test_a_short_prompt_that_finds_no_room_slows_only_one_step():
    engine = make(100 // BLOCK + 1, budget=16)
    long = add(engine, [2] * 100, max_tokens=1)
    engine.step()
    short = add(engine, [3] * 8, max_tokens=1)
    engine.step(), engine.step()
    assert (short.state, long.computed) == (State.WAITING, 16 + 4 + 16)


def test_a_handoff_does_not_wait_behind_prompts_that_are_short_of_budget():
    engine = make(64, budget=4)
    add(engine, [1] * 40, max_tokens=1)
    add(engine, [2] * 40, max_tokens=1)
    handed_off = add(engine, [3] * 10, {"wants_fill": True}, max_tokens=1)
    engine.step()
    assert handed_off.state is State.FILLING


@pytest.mark.parametrize(("length", "cached"), [(3, 0), (4, 0), (5, 4), (8, 4), (9, 8)])
def test_the_last_prompt_token_is_always_computed(length, cached):
    engine = make(16)
    add(engine, [1] * length, max_tokens=1)
    run(engine)
    again = add(engine, [1] * length, max_tokens=1)
    run(engine)
    assert again.cached_tokens == cached
    assert len(engine.runner.batches[-1].token_ids) == length - cached


def test_blocks_stay_in_use_until_the_step_that_writes_them_has_ended():
    engine = make(4, overlaps=True)
    sequence = add(engine, [1, 2], max_tokens=10)
    engine.step()
    engine.scheduler.finish(sequence)
    assert engine.scheduler.cache.pool.ledger().in_use == 1
    run(engine)
    assert engine.scheduler.cache.pool.ledger().in_use == 0


def test_stop_tokens_are_banned_until_min_tokens():
    engine = make(4)
    add(engine, [1], max_tokens=4, min_tokens=2, stop_token_ids=frozenset([99]))
    run(engine)
    assert [s.shifts.token_ids.tolist() for s in engine.runner.samplings] == [[99], [99], [], []]


def test_noise_depends_on_seed_choice_and_position_alone():
    def keys(crowded=False, **params):
        engine = make(16)
        add(engine, [1, 2], max_tokens=3, **params)
        if crowded:
            add(engine, [3], max_tokens=9)
        run(engine)
        return [int(sampling.noise_keys[0]) for sampling in engine.runner.samplings[:3]]

    assert keys(seed=1) == keys(crowded=True, seed=1)
    assert len({*keys(seed=1), *keys(seed=-1), *keys(seed=1, choice=1)}) == 9


@pytest.mark.parametrize("length", [3, 4, 5, 11])
def test_forks_share_whole_blocks_and_compute_one_token_each(length):
    engine = make(32)
    parent = add(engine, [1] * length, {"parks": True}, max_tokens=1)
    run(engine)
    forks = [add(engine, [1] * length, {"parent": parent}, max_tokens=2) for _ in range(3)]
    engine.step()
    assert len(engine.runner.batches[-1].token_ids) == 3
    assert engine.scheduler.cache.pool.ledger().in_use == -(-length // BLOCK) + len(forks)


@pytest.mark.parametrize("beside_decode", [4, 16])
def test_a_fork_waits_neither_for_a_younger_prompt_nor_behind_the_queue(beside_decode):
    engine = make(256, seqs=2, beside_decode=beside_decode)
    parent = add(engine, [1] * 5, {"parks": True}, max_tokens=1)
    run(engine)
    add(engine, [2] * 200, max_tokens=1)
    engine.step()
    add(engine, [3] * 200, max_tokens=1)
    fork = add(engine, parent.tokens, {"parent": parent}, max_tokens=1)
    engine.step()
    assert fork.state is State.FINISHED


@pytest.mark.parametrize(
    ("error", "cause", "is_server_fault"),
    [
        (ProcessorError("no way on"), "no way on", False),
        (KeyError("unforeseen"), "a logits processor met an internal KeyError", True),
    ],
)
def test_a_processor_that_fails_ends_only_its_own_sequence(error, cause, is_server_fault):
    class Broken:
        def edit(self, *_):
            raise error

    engine = make(8)
    healthy, broken = (add(engine, [1], max_tokens=3) for _ in range(2))
    broken.processors.append(Broken())
    run(engine)
    assert_complete(healthy)
    events = [event for event in engine.scheduler.take_events() if event.sequence is broken]
    assert events == [Failed(broken, cause, is_server_fault)]
    assert engine.scheduler.cache.pool.ledger().in_use == 0


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("budget", [3, 16, 64])
@pytest.mark.parametrize("admitted_early", [False, True])
def test_prompts_that_arrive_together_compute_their_prefix_once(overlaps, budget, admitted_early):
    engine = make(128, overlaps, budget=budget)
    sequences = [add(engine, [1] * 10 * BLOCK + [i, i], max_tokens=1) for i in (0, 2, 3, 4)]
    if admitted_early:  # a fill behind them lets them in before there is budget
        add(engine, [2] * 9, {"wants_fill": True}, max_tokens=1)
    run(engine)
    assert sum(len(batch.token_ids) for batch in engine.runner.batches) == 10 * BLOCK + 4 * 2
    assert [sequence.cached_tokens for sequence in sequences] == [0] + [10 * BLOCK] * 3
    for sequence in sequences:
        assert_complete(sequence)


def test_twins_that_were_filled_side_by_side_keep_one_copy():
    engine = make(16)
    twins = [add(engine, [1] * (3 * BLOCK + 1), {"wants_fill": True}, max_tokens=1) for _ in "ab"]
    engine.step()
    for reserved in engine.scheduler.take_events():
        slots = [BlockSlot(0, d, reserved.hashes[d], [reserved.targets[0][d]]) for d in range(3)]
        engine.scheduler.complete_fill(reserved.sequence, slots, 0)
        engine.scheduler.cache.release_fill(reserved)
    assert twins[0].blocks[:3] == twins[1].blocks[:3]
    assert engine.scheduler.cache.pool.ledger().in_use == 3 + 2
