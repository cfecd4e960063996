"""The CPU runner generates what transformers does."""

import contextlib

import numpy as np
import pytest
import torch

from splitserve.engine.kernels.cpu.runner import CpuRunner
from support.checkpoints import VARIANTS, assert_greedy, write_checkpoint
from support.engines import generate, make_engine


def prompts(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(256, size=length).tolist() for length in lengths]


def assert_generates_greedily(folder, lengths=(1, 17, 70, 300), **options):
    engine = make_engine(CpuRunner, folder, **options)
    with contextlib.closing(engine.runner):
        outputs = generate(engine, prompts(*lengths), max_tokens=12)
    for prompt, output in zip(prompts(*lengths), outputs, strict=True):
        assert_greedy(folder, prompt, output)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_gives_the_greedy_tokens_of_transformers(tmp_path, variant):
    assert_generates_greedily(write_checkpoint(tmp_path, variant), threads=2)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_a_16_bit_checkpoint_is_exact_in_float32(tmp_path, stored):
    assert_generates_greedily(write_checkpoint(tmp_path, "qwen3", stored))
