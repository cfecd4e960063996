"""The CPU sampler draws the tokens that the reference does."""

import numpy as np
import pytest
import torch

from splitserve.engine.batch import Sampling
from splitserve.engine.kernels import reference
from splitserve.engine.kernels.cpu.program import EMPTY_STEP, OP_RECORD, SAMPLE, Model, Op
from splitserve.engine.kernels.cpu.replay import new_counters, replay

ROWS = 64


def make_sampling(temperature, top_k=0, top_p=1.0, banned=()):
    return Sampling(
        temperatures=np.full(ROWS, temperature, np.float32),
        top_ks=np.full(ROWS, top_k, np.int32),
        top_ps=np.full(ROWS, top_p, np.float32),
        noise_keys=np.random.default_rng(1).integers(-(2**63), 2**63, ROWS),
        banned=np.array(banned, np.int32).reshape(-1, 2),
    )


def random_logits(vocab_size=1003):
    return torch.randn(ROWS, vocab_size, generator=torch.Generator().manual_seed(0)) * 3


def draw(logits, sampling):
    rows = torch.nn.functional.pad(logits, (0, 64), value=1e9)
    scratch = torch.empty(rows.shape[1])
    ops = np.array([Op(SAMPLE, rows.data_ptr(), rows.stride(0) * 4, sampled=True)], OP_RECORD)
    model = Model(*[0] * len(Model._fields))._replace(vocab_size=logits.shape[1], norm_eps=0.0)
    step = EMPTY_STEP._replace(
        sample_rows=np.arange(ROWS, dtype=np.int32),
        samples=np.empty(ROWS, np.int32),
        **{name: getattr(sampling, name) for name in Sampling.__slots__},
    )
    replay(ops, model, step, new_counters(1, 1), np.zeros(1, np.int64), 0, scratch.data_ptr())
    return step.samples.tolist()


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


@pytest.mark.parametrize("options", [(0,), (1,), (1, 2), (1, 0, 0.5)])
def test_a_ban_holds_for_its_own_row_only(options):
    logits = random_logits()
    banned = [(row, int(logits[row].argmax())) for row in range(0, ROWS, 2)]
    sampling = make_sampling(*options, banned=banned)
    assert draw(logits, sampling) == reference.sample(logits, sampling)


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
@pytest.mark.parametrize("options", [(0,), (1, 5, 0.5)])
def test_broken_logits_still_give_a_token_id(value, options):
    tokens = draw(torch.full((ROWS, 100), float(value)), make_sampling(*options))
    assert all(0 <= token < 100 for token in tokens)
