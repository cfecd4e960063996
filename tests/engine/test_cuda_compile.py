"""Compiles a step's kernels for real cards, with the arguments that the launches give."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget

from splitserve.engine.batch import greedy_sampling
from splitserve.engine.kernels.cuda.card import Card
from splitserve.engine.kernels.cuda.model import DeviceModel
from splitserve.loadtest.gpu.synthetic import (
    RandomWeights,
    scattered_batch,
    server_options,
    small_spec,
)

SHARED_BYTES = {80: 166_912, 86: 101_376, 90: 232_448}


@pytest.fixture
def compile_step(monkeypatch):
    """Gives a function that compiles what a batch launches, and returns those kernels."""

    def build(capability, dtype, **shape):
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{capability}",  # Triton caches kernels by device
            get_current_stream=lambda device: None,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        kernels = set()

        def compile_only(function, grid):
            return lambda *args, **kw: kernels.add(function.warmup(*args, grid=grid, **kw))

        monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
        card = Card(
            device=torch.device("cpu"),
            capability=capability,
            processors=100,
            shared_bytes=SHARED_BYTES[capability],
        )
        weights = RandomWeights(card.device, dtype)
        model = DeviceModel(small_spec(**shape), weights, server_options(dtype), card)

        def step(sequences):
            kernels.clear()
            batch = scattered_batch(sequences, 16)
            _, inputs = model.padding.pad(batch)
            model.stage(inputs)
            model.forward(inputs, model.new_pool(len(batch.block_tables)))
            model.sample(greedy_sampling(len(sequences)))
            return set(kernels)

        return step

    return build


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim"),
    [
        (90, torch.bfloat16, 128),
        (80, torch.bfloat16, 128),
        (86, torch.bfloat16, 256),
        (86, torch.float32, 256),
    ],
)
def test_every_kernel_compiles_and_fits_the_card(compile_step, capability, dtype, head_dim):
    step = compile_step(capability, dtype, head_dim=head_dim, qk_norm=True)
    for kernel in step([(1, 40), (9, 9)]):
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES[capability], kernel.name
        assert ".tf32" not in kernel.asm["ptx"], kernel.name


def test_no_batch_needs_a_kernel_that_a_large_and_a_small_one_did_not(compile_step):
    step = compile_step(90, torch.bfloat16, head_dim=128, qk_norm=True)
    warm = step([(1, 40), (30, 30)]) | step([(1, 9), (1, 9)])
    for sequences in [[(1, 1)], [(16, 16)], [(1, 9)] * 17, [(1, 5), (601, 777), (2, 2)]]:
        assert step(sequences) <= warm
