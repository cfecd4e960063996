"""The torch back end's runner: its draws, its pool and its made-up steps."""

import dataclasses
import math
import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from splitserve.backends import reference
from splitserve.backends.made_up import Chunk, blocks_needed, made_up_batch
from splitserve.backends.torch import sampler
from splitserve.backends.torch.runner import TorchRunner
from splitserve.engine.batch import Edits, SamplingBatch, greedy_sampling
from splitserve.engine.ranks import Ranks
from splitserve.engine.runner import RunnerOptions, faults_by_sample
from splitserve.engine.sequence import SampleFault
from splitserve.models.cache_plan import AttentionCache, StateCache, plan_cache
from splitserve.worker.step_timing import measure_step_cost

VOCAB = 300
OPTIONS = RunnerOptions(
    dtype=torch.float32, block_size=4, max_model_len=64, max_num_seqs=8, max_num_batched_tokens=200
)
FULL = AttentionCache(heads=1, key_dim=8, value_dim=8)
PLAN = plan_cache(
    {
        "full": FULL,
        "window": dataclasses.replace(FULL, window=6),
        "state": StateCache(parts=1, conv_values=24, state_values=64),
    },
    OPTIONS.block_size,
    4,
)


class Hybrid:
    """A layer of each kind. Its weight wants gradients, as a loaded model's may."""

    def __init__(self):
        self.table = torch.randn(VOCAB, 8, generator=torch.manual_seed(0), requires_grad=True)

    def __call__(self, step):
        x = self.table[step.token_ids, None]
        x = x + step.attend("full", x, x, x, 0.3)
        x = x + step.attend("window", x, x, x, 0.3)
        x = x + step.convolve("state", x, torch.full((1, 8, 4), 0.2), None)
        x = x + step.delta_rule("state", x, x, x, -x[..., 0].sigmoid(), x[..., 1].sigmoid())
        return x[step.sample_rows, 0] @ self.table.T


def started(model, options=OPTIONS, blocks=64):
    runner = TorchRunner(model, PLAN, VOCAB, options, torch.device("cpu"))
    return runner, runner.allocate_pool(blocks)


def batch_of(token_ids, start=0, samples=1):
    blocks = range(blocks_needed(PLAN.layout, 64))
    return made_up_batch(PLAN.layout, [Chunk(token_ids, start, blocks, samples)])


def draw(logits, sampling):
    runner, _ = started(lambda step: logits[: len(step.sample_rows)])
    runner.launch(batch_of([0] * len(logits), samples=len(logits)))
    return runner.sample(sampling)()


def random_edits(rng, samples, values):
    ids = np.concatenate([rng.choice(VOCAB, 20, replace=False) for _ in range(samples)])
    starts = np.arange(samples + 1, dtype=np.int32) * 20
    return Edits(starts, ids.astype(np.int32), rng.choice(values, len(ids)).astype(np.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(4))
def test_draws_and_scores_equal_the_reference(seed, dtype, monkeypatch):
    monkeypatch.setattr(sampler, "_SLAB_LOGITS", 7 * VOCAB)
    rng, samples = np.random.default_rng(seed), 64
    logits = torch.from_numpy(rng.normal(0, 2, (samples, VOCAB))).to(dtype)
    logits[::2] = logits[::2].round()  # with ties at every cut
    sampling = SamplingBatch(
        temperatures=rng.choice([0, 1e-20, 0.7, 1, 5], samples).astype(np.float32),
        top_ks=rng.choice([0, 0, 1, 7, VOCAB, 10 * VOCAB], samples).astype(np.int32),
        top_ps=rng.choice([1, 1, 0, 0.3, 0.95], samples).astype(np.float32),
        min_ps=rng.choice([0, 0, 0.05, 1], samples).astype(np.float32),
        noise_keys=rng.integers(-(2**63), 2**63, samples),
        penalties=random_edits(rng, samples, [0.5, 1.3]),
        shifts=random_edits(rng, samples, [-math.inf, -1, 2]),
        masked=np.array([3, 8, 9], np.int32),
        masks=rng.integers(-(2**31), 2**31, (3, -(-VOCAB // 32))).astype(np.int32),
        scored=np.array([[0, -1, 5], [3, 17, 0], [8, -1, 20]], np.int32),
    )
    result = draw(logits, sampling)
    assert result.samples == reference.sample(logits, sampling)
    assert not result.faults
    expected = reference.score(logits, sampling, result.samples)
    assert result.scores.keys() == expected.keys()
    for sample, (logprob, ids, logprobs) in expected.items():
        assert tuple(result.scores[sample]) == (
            pytest.approx(logprob, abs=1e-5),
            ids,
            pytest.approx(logprobs, abs=1e-5),
        )


def test_a_row_that_cannot_be_drawn_from_is_a_fault_of_its_own():
    logits = torch.randn(4, VOCAB)
    logits[0, 5], logits[1, 6] = math.nan, math.inf
    sampling = greedy_sampling(4)._replace(
        temperatures=np.ones(4, np.float32),
        masked=np.array([2], np.int32),
        masks=np.zeros((1, -(-VOCAB // 32)), np.int32),
    )
    result = draw(logits, sampling)
    assert result.faults == faults_by_sample(reference.peaks(logits, sampling))
    assert result.faults[2] == SampleFault.ALL_BANNED and 3 not in result.faults
    assert result.samples[3] == reference.sample(logits, sampling)[3]
    assert all(0 <= token < VOCAB for token in result.samples)


def test_steps_on_another_thread_give_the_logits_of_the_whole_prompt():
    runner, pool = started(Hybrid())
    assert pool.shape == (64, PLAN.layout.block_bytes) and pool.dtype == torch.uint8
    assert pool.data_ptr() % mmap.PAGESIZE == 0
    tokens = list(range(30))

    def logits(start, end, samples):
        runner.launch(batch_of(tokens[start:end], start, samples))
        result = runner.sample(greedy_sampling(samples))()
        assert result.samples == runner.logits(samples).argmax(1).tolist()
        return runner.logits(samples)

    whole = logits(0, 30, 30)
    pool.fill_(255)
    with ThreadPoolExecutor(1) as thread:
        steps = thread.map(logits, [0, 17, 28, 29], [17, 28, 29, 30], [0, 2, 1, 1])
        torch.testing.assert_close(torch.cat(list(steps)), whole[26:], atol=1e-4, rtol=1e-4)


def test_a_rank_after_the_first_fills_its_pool_and_samples_nothing():
    def headless(step):
        Hybrid()(step)

    runner, pool = started(headless, dataclasses.replace(OPTIONS, ranks=Ranks(1, 2)))
    pool.zero_()
    runner.launch(batch_of([1, 2, 3]))
    assert runner.sample(greedy_sampling(0))().samples == []
    assert pool.any()


def test_the_rehearsal_reaches_the_limits_of_a_step():
    sizes = []

    def watched(step):
        sizes.append((len(step.token_ids), int(step.positions.max()) + 1, len(step.sample_rows)))
        return Hybrid()(step)

    TorchRunner(watched, PLAN, VOCAB, OPTIONS, torch.device("cpu"))._run_largest_step()
    assert np.max(sizes, axis=0).tolist() == [200, 64, OPTIONS.max_samples]


def test_steps_are_timed_in_the_smallest_pool():
    runner, _ = started(Hybrid(), blocks=blocks_needed(PLAN.layout, 1))
    spec = SimpleNamespace(body_weights=1000, vocab_size=VOCAB, hidden_size=8)
    measure_step_cost(runner, OPTIONS, spec, PLAN.layout)
    assert runner.logits(1).isfinite().all()
    assert runner.spare_bytes() > 0


def test_it_needs_neither_numba_nor_triton():
    code = (
        "import sys, splitserve.backends.torch.runner; print({'numba', 'triton'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
