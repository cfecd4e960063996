"""The CPU sampler draws the tokens that the reference does."""

from array import array

import numpy as np
import pytest
import torch
import transformers

from splitserve.backends import reference
from splitserve.backends.checks.synthetic import edited_sampling, faulty_rows
from splitserve.backends.cpu.program import EMPTY_STEP, OP_RECORD, SAMPLE, Model, Op
from splitserve.backends.cpu.replay import new_counters, replay
from splitserve.backends.cpu.sampler import Drawn, scratch_bytes
from splitserve.engine.batch import SamplingBatch
from splitserve.engine.batch_builder import build_batch
from splitserve.engine.runner import faults_by_sample, scores_by_sample
from splitserve.engine.sampling_builder import build_sampling
from splitserve.engine.sequence import GenerationParams, SampleFault, Sequence
from splitserve.engine.step import SchedulerOutput

ROWS = 64


def make_sampling(temperature, top_k=0, top_p=1.0, min_p=0.0):
    return SamplingBatch(
        temperatures=np.full(ROWS, temperature, np.float32),
        top_ks=np.full(ROWS, top_k, np.int32),
        top_ps=np.full(ROWS, top_p, np.float32),
        min_ps=np.full(ROWS, min_p, np.float32),
        noise_keys=np.random.default_rng(1).integers(-(2**63), 2**63, ROWS),
    )


def random_logits(vocab_size=1003):
    return torch.randn(ROWS, vocab_size, generator=torch.Generator().manual_seed(0)) * 3


def draw(logits, sampling):
    return run(logits, sampling).samples.tolist()


def run(logits, sampling):
    rows = torch.nn.functional.pad(logits, (0, 64), value=1e9)
    scratch = torch.empty(scratch_bytes(logits.shape[1]), dtype=torch.uint8)
    ops = np.array([Op(SAMPLE, rows.data_ptr(), rows.stride(0) * 4, sampled=True)], OP_RECORD)
    model = Model(*[0] * len(Model._fields))._replace(vocab_size=logits.shape[1], norm_eps=0.0)
    step = EMPTY_STEP._replace(sample_rows=np.arange(len(logits), dtype=np.int32))
    drawn, times = Drawn.room_for(sampling), np.zeros(1, np.int64)
    work = ops, ops[:0], model, step, sampling, drawn, new_counters(1, 1), times
    replay(*work, 0, 1, 0, scratch.data_ptr())
    return drawn


@pytest.mark.parametrize("temperature", [0, 1e-44, 1e-6, 0.7, 1, 50])
@pytest.mark.parametrize(
    ("top_k", "top_p"), [(0, 1), (1, 1), (40, 1), (5000, 1), (0, 0), (0, 0.9), (20, 0.5)]
)
def test_draws_equal_the_reference(temperature, top_k, top_p):
    logits, sampling = random_logits(), make_sampling(temperature, top_k, top_p)
    assert draw(logits, sampling) == reference.sample(logits, sampling)


@pytest.mark.parametrize("vocab_size", [1, 3, 16, 50_000])
def test_any_vocabulary_size_works(vocab_size):
    logits, sampling = random_logits(vocab_size) - 40, make_sampling(1.5, top_p=0.95)
    assert draw(logits, sampling) == reference.sample(logits, sampling)


@pytest.mark.parametrize("options", [(0,), (1, 3), (1, 0, 0.3), (1, 0, 0)])
def test_ties_are_kept_together_and_greedy_takes_the_lowest(options):
    logits, sampling = random_logits().round().clamp(max=5), make_sampling(*options)
    assert draw(logits, sampling) == reference.sample(logits, sampling)


@pytest.mark.parametrize("options", [(0,), (1,), (1, 2), (1, 0, 0.5), (2, 0, 1, 0.2), (1, 0, 1, 1)])
def test_edits_and_masks_hold_for_their_own_rows_and_leave_scores_alone(options):
    logits = random_logits()
    sampling = edited_sampling(make_sampling(*options), logits)
    samples, logprobs, top_ids, _ = (part.tolist() for part in run(logits, sampling))
    assert samples == reference.sample(logits, sampling)
    scores = scores_by_sample(sampling, logprobs, top_ids)
    for sample, wanted in reference.score(logits, sampling, samples).items():
        assert scores[sample] == tuple(pytest.approx(part, abs=1e-4) for part in wanted)


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
@pytest.mark.parametrize("options", [(0,), (1, 5, 0.5)])
def test_broken_logits_are_a_fault_and_still_give_a_token_id(value, options):
    drawn = run(torch.full((ROWS, 100), float(value)), make_sampling(*options))
    assert all(0 <= token < 100 for token in drawn.samples)
    assert faults_by_sample(drawn.peaks) == dict.fromkeys(range(ROWS), SampleFault.BAD_LOGITS)


@pytest.mark.parametrize("vocab_size", [3, 64, 1003])
def test_it_and_the_reference_find_each_kind_of_fault_in_its_own_row(vocab_size):
    logits, sampling, faults = faulty_rows(vocab_size)
    drawn, wanted = run(logits, sampling), reference.sample(logits, sampling)
    assert faults_by_sample(drawn.peaks) == faults
    assert faults_by_sample(reference.peaks(logits, sampling)) == faults
    assert all(drawn.samples[row] == wanted[row] for row in range(len(logits)) if row not in faults)


@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
@pytest.mark.parametrize(
    "cuts",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 12},
        {"temperature": 1.7, "top_p": 0.8},
        {"temperature": 1.2, "top_k": 20, "top_p": 0.95, "min_p": 0.1},
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(cuts, varied):
    """Pearson's test, with the engine's own noise keys for counted seeds, choices or positions."""
    draws, blocks = 20_000, array("i", [0])
    logits = scores = random_logits(40)[:1] / 3
    for name, value in cuts.items():
        warper = getattr(transformers, f"{name.title().replace('_', '')}LogitsWarper")
        scores = warper(value)(None, scores)
    expected = scores.double().softmax(1)[0] * draws

    def sequence(length, **key):
        params = GenerationParams(max_tokens=1, **cuts, **key)
        return Sequence([0] * length, 1, params, blocks=blocks), 0, length, length

    by_position = varied == "position"
    plan = SchedulerOutput(
        [sequence(draws)] if by_position else [sequence(1, **{varied: i}) for i in range(draws)]
    )
    sampling = build_sampling(plan, build_batch(plan, draws), None)
    counts = torch.tensor(draw(logits.repeat(draws, 1), sampling)).bincount(minlength=40)
    possible = expected > 0
    assert not counts[~possible].any()
    statistic = ((counts - expected) ** 2 / expected)[possible].sum()
    assert 1e-4 < torch.special.gammaincc((possible.sum() - 1) / 2.0, statistic / 2) < 1 - 1e-4
