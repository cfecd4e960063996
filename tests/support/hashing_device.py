"""An engine on a device whose KV for a token is a hash of every token up to it."""

import itertools

import pytest

from splitserve.core.cache_layout import CacheGroup, CacheLayout
from splitserve.core.costs import StepCost
from splitserve.engine.engine import Engine
from splitserve.engine.eviction import EvictionPolicy
from splitserve.engine.kv_cache import KVCache
from splitserve.engine.runner import RunnerOptions, StepResult
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import GenerationParams, Score, Sequence
from splitserve.engine.speculation.draft_model import ModelDrafter
from splitserve.engine.speculation.speculator import Speculator
from splitserve.engine.step import SchedulerLimits

BLOCK = 4
VOCAB = 5
_STATE = CacheGroup("state", part_bytes=2)  # two blocks
KEEPING = EvictionPolicy(kept_share=0.75)
LAYOUTS = {
    name: CacheLayout(BLOCK, groups)
    for name, groups in {
        "full": (CacheGroup(),),
        "window": (CacheGroup("window", window=7),),
        "full+windows": (CacheGroup(), *(CacheGroup("window", window=n) for n in (2, 9))),
        "full+wide windows": (CacheGroup(), *[CacheGroup("window", window=14)] * 2),
        "latent+state": (CacheGroup("latent"), _STATE),
        "window+state": (CacheGroup("window", window=5), _STATE),
    }.items()
}
_PREFIXES = {}  # by their KV


def kv_of(tokens):
    prefixes = list(itertools.accumulate(zip(tokens)))
    _PREFIXES.update(zip(map(hash, prefixes), prefixes, strict=True))
    return list(map(hash, prefixes))


def contents(layout, group, tokens, depth):
    """What the slots of a group's block, or of its snapshot, hold at that depth."""
    kv = kv_of(tokens[: (depth + 1) * BLOCK])
    if layout.groups[group].kind == "state":
        return _state_contents(kv[-1], layout.state_blocks)
    return [(group, value) for value in kv[-BLOCK:]]


def slots_of(blocks):
    return [block * BLOCK + i for block in blocks for i in range(BLOCK)]


def _state_contents(kv, blocks):
    return [(f"state {i}", kv) for i in range(blocks * BLOCK)]


def score_of(kv, target):
    return Score(hash((kv, target)), [], [])


def prompt_scores(tokens):
    return [score_of(kv, target) for kv, target in zip(kv_of(tokens), tokens[1:], strict=False)]


class HashingRunner:
    """Runs a step only when it is awaited, the latest that a real device could."""

    def __init__(self, overlaps=False, pick=lambda kv: kv % VOCAB, layout=LAYOUTS["full"]):
        self.overlaps, self.pick, self.layout = overlaps, pick, layout
        self.slots = {}  # slot -> (group, KV)
        self.batches, self.samplings = [], []
        self.previous = []

    def token_in(self, slot):
        _, kv = self.slots[slot]
        return _PREFIXES[kv][-1]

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
        starts, written = batch.query_starts.tolist(), []
        for s, length in enumerate(batch.context_lens.tolist()):
            rows = slice(starts[s], starts[s + 1])
            start = length - len(ids[rows])
            assert batch.positions[rows].tolist() == list(range(start, length))
            before = self.slots[self.slot(batch, 0, s, start - 1)][1] if start else None
            kv = kv_of([*_PREFIXES.get(before, ()), *ids[rows]])
            assert len(kv) == length
            for index, group in enumerate(self.layout.groups):
                if group.kind == "state":
                    self.move_state(batch.states, s, rows, kv)
                    continue
                targets = batch.tables(index).slots[rows].tolist()
                self.slots.update((t, (index, v)) for t, v in zip(targets, kv[start:], strict=True))
                for p in range(max(start - group.window + 1, 0) if group.window else 0, length):
                    assert self.slots[self.slot(batch, index, s, p)] == (index, kv[p])
            written += kv[start:]
        sampled = [written[row] for row in batch.sample_rows]
        self.previous = drawn = [*map(self.pick, sampled)]
        scores = {
            i: score_of(sampled[i], drawn[i] if target < 0 else target)
            for i, target, _ in sampling.scored.tolist()
        }
        return StepResult(drawn, 0, 0, scores)

    def slot(self, batch, group, s, position):
        _, starts, tables = batch.tables(group)
        return int(tables[starts[s] : starts[s + 1]][position // BLOCK]) * BLOCK + position % BLOCK

    def move_state(self, moves, s, rows, kv):
        start, source = len(kv) - (rows.stop - rows.start), moves.sources[s].tolist()
        if start:
            assert self.read(source) == _state_contents(kv[start - 1], len(source))
        else:
            assert set(source) == {-1}
        assert rows.stop - 1 in moves.rows
        for row, blocks in zip(moves.rows.tolist(), moves.targets.tolist(), strict=True):
            if rows.start <= row < rows.stop:
                self.write(blocks, _state_contents(kv[start + row - rows.start], len(blocks)))

    def read(self, blocks):
        return [self.slots[slot] for slot in slots_of(blocks)]

    def write(self, blocks, values):
        self.slots.update(zip(slots_of(blocks), values, strict=True))


class _GuessingRunner(HashingRunner):
    """The draft model of a target that frees blocks. It may find anything in their place."""

    def run(self, batch, sampling):
        assert batch.block_tables.min() >= 0 and batch.slots.min() >= 0
        return StepResult([int(p) % VOCAB for p in batch.positions[batch.sample_rows]], 0, 0)


class _FixedCost(StepCost):
    def observe(self, **_):
        """The time that a `HashingRunner` takes is not that of the model that it stands for."""


def make(
    blocks, overlaps=False, seqs=8, budget=16, beside_decode=16, layout="full", policy=KEEPING
):
    limits = SchedulerLimits(
        max_num_seqs=seqs, max_num_batched_tokens=budget, max_prefill_beside_decode=beside_decode
    )
    cache = KVCache(blocks, LAYOUTS[layout], b"root", policy)
    return Engine(HashingRunner(overlaps, layout=cache.layout), Scheduler(cache, limits))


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
        max_model_len=64 * engine.scheduler.cache.pool.total * BLOCK,
        max_num_seqs=limits.max_num_seqs,
        max_num_batched_tokens=limits.max_num_batched_tokens,
    )
    runner = HashingRunner(pick=lambda kv: (kv + (kv // VOCAB % wrong_in == 0)) % VOCAB)
    if not engine.scheduler.cache.layout.groups[0].keeps_all:
        runner = _GuessingRunner()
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
