"""An engine on a device whose KV for a token is a hash of every token up to it."""

import itertools

import pytest

from splitserve.core.costs import StepCost
from splitserve.engine.engine import Engine
from splitserve.engine.kv_cache import KVCache
from splitserve.engine.runner import RunnerOptions, StepResult
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import GenerationParams, Score, Sequence
from splitserve.engine.speculation.draft_model import ModelDrafter
from splitserve.engine.speculation.speculator import Speculator
from splitserve.engine.step import SchedulerLimits

BLOCK = 4
VOCAB = 5


def kv_of(tokens):
    return list(map(hash, itertools.accumulate(zip(tokens))))


def score_of(kv, target):
    return Score(hash((kv, target)), [], [])


def prompt_scores(tokens):
    return [score_of(kv, target) for kv, target in zip(kv_of(tokens), tokens[1:], strict=False)]


class HashingRunner:
    """Runs a step only when it is awaited, the latest that a real device could."""

    def __init__(self, overlaps=False, pick=lambda kv: kv % VOCAB):
        self.overlaps, self.pick = overlaps, pick
        self.slots = {}  # slot -> (token, KV)
        self.batches, self.samplings = [], []
        self.previous = []

    def launch(self, batch):
        self.batches.append(batch)

    def sample(self, sampling):
        self.samplings.append(sampling)
        batch = self.batches[-1]
        return lambda: self.run(batch, sampling)

    def run(self, batch, sampling):
        for source, target in batch.copies:
            for i in range(BLOCK):
                self.slots[target * BLOCK + i] = self.slots.get(source * BLOCK + i)
        ids = [t if t >= 0 else self.previous[-1 - t] for t in batch.token_ids.tolist()]
        starts, table_starts = batch.query_starts.tolist(), batch.table_starts.tolist()
        tables, positions = batch.block_tables.tolist(), batch.positions.tolist()
        targets, written = batch.slots.tolist(), []
        for s, length in enumerate(batch.context_lens.tolist()):
            rows = slice(starts[s], starts[s + 1])
            table = tables[table_starts[s] : table_starts[s + 1]]
            slots = [table[p // BLOCK] * BLOCK + p % BLOCK for p in range(length)]
            start = length - len(ids[rows])
            assert positions[rows] == list(range(start, length))
            tokens = [self.slots[slot][0] for slot in slots[:start]] + ids[rows]
            kv = kv_of(tokens)
            contents = list(zip(tokens, kv, strict=True))
            self.slots.update(zip(targets[rows], contents[start:], strict=True))
            assert [self.slots[slot] for slot in slots] == contents
            written += kv[start:]
        sampled = [written[row] for row in batch.sample_rows]
        self.previous = drawn = [*map(self.pick, sampled)]
        scores = {
            i: score_of(sampled[i], drawn[i] if target < 0 else target)
            for i, target, _ in sampling.scored.tolist()
        }
        return StepResult(drawn, 0, 0, scores)

    def block(self, block):
        return [self.slots[block * BLOCK + i][1] for i in range(BLOCK)]


class _FixedCost(StepCost):
    def observe(self, **_):
        """The time that a `HashingRunner` takes is not that of the model that it stands for."""


def make(blocks, overlaps=False, seqs=8, budget=16, beside_decode=16):
    limits = SchedulerLimits(
        max_num_seqs=seqs, max_num_batched_tokens=budget, max_prefill_beside_decode=beside_decode
    )
    return Engine(HashingRunner(overlaps), Scheduler(KVCache(blocks, BLOCK, b"root"), limits))


def speculate(engine, drafter, cost=None):
    """Unless `cost` says otherwise, checking a draft is free."""
    cost = cost or StepCost({1: 1, 256: 1}, 0)
    engine.speculator = Speculator(engine.scheduler, drafter, cost, max_drafts=5)
    return engine.speculator


def model_drafter(engine, wrong_in=4, step_ms=0.01, cost=None):
    """Its model is the target's, but wrong for one token in `wrong_in`."""
    limits = engine.scheduler.limits
    options = RunnerOptions(
        dtype=None,
        block_size=BLOCK,
        max_model_len=engine.scheduler.cache.pool.total * BLOCK,
        max_num_seqs=limits.max_num_seqs,
        max_num_batched_tokens=limits.max_num_batched_tokens,
    )
    runner = HashingRunner(pick=lambda kv: (kv + (kv // VOCAB % wrong_in == 0)) % VOCAB)
    cost = cost or _FixedCost({1: step_ms, 256: step_ms}, 0)
    return ModelDrafter(runner, options, cost, (VOCAB, VOCAB), catch_up_tokens=12)


def add(engine, prompt, fields=(), **params):
    params = GenerationParams(**params)
    processors = params.new_processors(len(prompt))
    sequence = Sequence(list(prompt), len(prompt), params, processors=processors, **dict(fields))
    engine.scheduler.add(sequence)
    return sequence


def run(engine):
    for _ in range(10_000):
        if not engine.step():
            return
    pytest.fail("the engine makes no progress")


def assert_complete(sequence):
    tokens, params = sequence.tokens[: sequence.prompt_tokens], sequence.params
    if sequence.scoring:
        assert sequence.scoring.scores == prompt_scores(tokens)
    for _ in range(params.max_tokens):
        tokens.append(hash(tuple(tokens)) % VOCAB)
        if tokens[-1] in params.stop_token_ids:
            break
    assert sequence.tokens == tokens
