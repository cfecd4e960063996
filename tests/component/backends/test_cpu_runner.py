"""The CPU runner generates what transformers does."""

import contextlib
import threading

import numpy as np
import pytest
import torch

from splitserve.backends.cpu.runner import CpuRunner
from splitserve.models.checkpoint import fetch_checkpoint
from support.checkpoints import REAL_MODEL, VARIANTS, assert_greedy, write_checkpoint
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


def test_the_real_model_gives_the_greedy_tokens_of_transformers():
    folder = fetch_checkpoint(REAL_MODEL, None)
    assert_generates_greedily(folder, lengths=(5, 130), budget=100, threads=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_seeded_draws_do_not_depend_on_the_company(tmp_path, dtype):
    folder, batch = write_checkpoint(tmp_path), prompts(3, 150, 40, 77)
    params = {"max_tokens": 20, "temperature": 0.9, "top_p": 0.9, "seed": 5}
    alone = [generate(make_engine(CpuRunner, folder, dtype=dtype), [p], **params)[0] for p in batch]
    engine = make_engine(CpuRunner, folder, dtype=dtype, budget=23, threads=4)
    with contextlib.closing(engine.runner):
        assert generate(engine, batch, **params) == alone


def test_close_ends_the_compute_threads(tmp_path):
    folder = write_checkpoint(tmp_path)
    before = set(threading.enumerate())
    runner = make_engine(CpuRunner, folder, threads=3).runner
    started = {t for t in set(threading.enumerate()) - before if t.name.startswith("compute")}
    assert len(started) == 2
    runner.close()
    runner.close()
    assert not any(thread.is_alive() for thread in started)
