"""The scheduler on a device whose KV for a token is a hash of every token up to it."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.engine.block_pool import BlockPool
from splitserve.engine.engine import Engine
from splitserve.engine.runner import StepResult
from splitserve.engine.scheduler import Profile, Scheduler
from splitserve.engine.sequence import Computed, GenerationParams, Reserved, Sequence, State

BLOCK = 4
VOCAB = 5


def kv_of(tokens):
    return [hash(tuple(tokens[: i + 1])) for i in range(len(tokens))]


def expected_output(prompt, params):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + params.max_tokens:
        tokens.append(hash(tuple(tokens)) % VOCAB)
        if tokens[-1] in params.stop_token_ids:
            break
    return tokens[len(prompt) :]


class HashingRunner:
    """Runs a step only when it is awaited, the latest that a real device could."""

    def __init__(self, overlaps):
        self.overlaps = overlaps
        self.slots = {}  # slot -> (token, KV)
        self.batches = []
        self.previous = []

    def launch(self, batch):
        self.batches.append(batch)
        return lambda: self.run(batch)

    def run(self, batch):
        ids = [t if t >= 0 else self.previous[-1 - t] for t in batch.token_ids.tolist()]
        written = []
        for s in range(len(batch.context_lens)):
            table = batch.block_tables[batch.table_starts[s] : batch.table_starts[s + 1]].tolist()
            for row in range(batch.query_starts[s], batch.query_starts[s + 1]):
                slots = [table[p // BLOCK] * BLOCK + p % BLOCK for p in range(batch.positions[row])]
                tokens = [self.slots[slot][0] for slot in slots]
                assert [self.slots[slot][1] for slot in slots] == kv_of(tokens)
                written.append(hash((*tokens, ids[row])))
                self.slots[int(batch.slots[row])] = (ids[row], written[-1])
            assert batch.positions[row] == batch.context_lens[s] - 1
        self.previous = [written[row] % VOCAB for row in batch.sample_rows]
        return StepResult(self.previous, 0, 0)

    def block(self, block):
        return [self.slots[block * BLOCK + i][1] for i in range(BLOCK)]


def make(blocks, overlaps=False, seqs=8, budget=16, beside_decode=16):
    profile = Profile(
        max_num_seqs=seqs, max_num_batched_tokens=budget, max_prefill_beside_decode=beside_decode
    )
    return Engine(HashingRunner(overlaps), Scheduler(BlockPool(blocks), profile, BLOCK, b"root"))


def add(engine, prompt, wants_fill=False, **params):
    sequence = Sequence(list(prompt), len(prompt), GenerationParams(**params), wants_fill)
    engine.scheduler.add(sequence)
    return sequence


def run(engine):
    for _ in range(10_000):
        if not engine.step():
            return
    pytest.fail("the engine makes no progress")


def assert_complete(sequence):
    prompt, output = (
        sequence.tokens[: sequence.prompt_tokens],
        sequence.tokens[sequence.prompt_tokens :],
    )
    assert output == expected_output(prompt, sequence.params)


class Traffic:
    """Requests, leases, cancellations, and fills that succeed, fail or land late."""

    def __init__(self, engine, rng):
        self.engine, self.scheduler, self.rng = engine, engine.scheduler, rng
        self.capacity = engine.scheduler.pool.total * BLOCK
        self.stems = [rng.choices(range(VOCAB), k=self.capacity) for _ in range(2)]
        self.requests, self.leases, self.fills, self.late_reads = [], {}, [], []

    def request(self):
        length = self.rng.randint(1, self.capacity - 1)
        shared = self.rng.randint(0, length)
        prompt = self.rng.choice(self.stems)[:shared]
        prompt += self.rng.choices(range(VOCAB), k=length - shared)
        max_tokens = self.rng.randint(1, self.capacity - length)
        stops = frozenset(self.rng.choice([(), (), (0,)]))
        fill = self.rng.random() < 0.4
        self.requests.append(
            add(self.engine, prompt, fill, max_tokens=max_tokens, stop_token_ids=stops)
        )

    def lease(self):
        tokens = self.rng.choice(self.stems)[: self.rng.randint(1, self.capacity // BLOCK) * BLOCK]
        sequence = Sequence(tokens, len(tokens), None)
        self.leases[sequence] = []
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

    def end_fill(self):
        if not self.fills:
            return
        reserved = self.fills.pop(self.rng.randrange(len(self.fills)))
        if self.rng.random() < 0.4:
            self.scheduler.abandon_fill(reserved.sequence)
            self.late_reads.append(reserved)
            return
        tokens = reserved.sequence.tokens
        values = list(zip(tokens, kv_of(tokens), strict=True))[reserved.first_block * BLOCK :]
        self.write(reserved, values)
        self.scheduler.complete_fill(reserved.sequence, 0)

    def land_late(self):
        if self.late_reads:
            self.write(self.late_reads.pop(), [(0, "garbage")] * self.capacity)

    def write(self, reserved, values):
        slots = [block * BLOCK + i for block in reserved.blocks for i in range(BLOCK)]
        self.engine.runner.slots.update(zip(slots, values, strict=False))
        self.scheduler.release_fill(reserved)

    def step(self):
        stepped = self.engine.step()
        for event in self.scheduler.take_events():
            if isinstance(event, Reserved):
                self.fills.append(event)
            elif isinstance(event, Computed) and event.sequence in self.leases:
                self.leases[event.sequence] = event.blocks
        for sequence, blocks in self.leases.items():
            held = [value for block in blocks for value in self.engine.runner.block(block)]
            assert held == kv_of(sequence.tokens)[: len(held)]
        ledger = self.scheduler.pool.ledger()
        assert ledger.free + ledger.cached + ledger.in_use == ledger.total
        return stepped


@settings(max_examples=300)
@given(
    seed=st.integers(),
    blocks=st.integers(2, 10),
    overlaps=st.booleans(),
    seqs=st.integers(1, 6),
    budget=st.integers(1, 20),
    beside_decode=st.integers(1, 20),
)
def test_any_traffic_gives_the_right_tokens_and_leaves_no_block(seed, **shape):
    engine, rng = make(**shape), random.Random(seed)
    t = Traffic(engine, rng)
    outside = [t.end_fill, t.land_late, t.end_lease]
    for action in rng.choices(
        [t.step, t.request, t.lease, t.cancel, *outside], [12, 3, 1, 1, 2, 1, 1], k=120
    ):
        action()
    for _ in range(10_000):
        if not (t.step() or t.fills or t.late_reads or t.leases):
            break
        rng.choice(outside)()

    for sequence in t.requests:
        assert_complete(sequence)
    scheduler = engine.scheduler
    assert (scheduler.pool.ledger().in_use, scheduler.running, scheduler.waiting) == (0, [], 0)
    for batch in engine.runner.batches:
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
    assert engine.scheduler.preemptions > 0
    assert_complete(old)
    assert_complete(young)


def test_a_long_prompt_beside_a_stream_gets_only_its_small_budget():
    engine = make(64, budget=32, beside_decode=4)
    add(engine, [1] * 40, max_tokens=50)
    engine.step(), engine.step()
    add(engine, [2] * 10, max_tokens=1)
    engine.step(), engine.step(), engine.step(), engine.step()
    assert [len(batch.token_ids) for batch in engine.runner.batches] == [32, 8, 5, 5, 3, 1]


def test_a_handoff_does_not_wait_behind_prompts_that_are_short_of_budget():
    engine = make(64, budget=4)
    add(engine, [1] * 40, max_tokens=1)
    add(engine, [2] * 40, max_tokens=1)
    handed_off = add(engine, [3] * 10, wants_fill=True, max_tokens=1)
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
    assert engine.scheduler.pool.ledger().in_use == 1
    run(engine)
    assert engine.scheduler.pool.ledger().in_use == 0


def test_stop_tokens_are_banned_until_min_tokens():
    engine = make(4)
    add(engine, [1], max_tokens=4, min_tokens=2, stop_token_ids=frozenset([99]))
    run(engine)
    assert [b.sampling.banned.tolist() for b in engine.runner.batches] == [[[0, 99]]] * 2 + [[]] * 2


def test_noise_depends_on_seed_choice_and_position_alone():
    def keys(crowded=False, **params):
        engine = make(16)
        add(engine, [1, 2], max_tokens=3, **params)
        if crowded:
            add(engine, [3], max_tokens=9)
        run(engine)
        return [int(batch.sampling.noise_keys[0]) for batch in engine.runner.batches[:3]]

    assert keys(seed=1) == keys(crowded=True, seed=1)
    assert len({*keys(seed=1), *keys(seed=-1), *keys(seed=1, choice=1)}) == 9
