"""What `CudaRunner` asks of CUDA, which is mocked here along with every Triton launch."""

import dataclasses
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton

from splitserve.engine.batch import greedy_sampling
from splitserve.engine.kernels.cuda.card import Card
from splitserve.engine.kernels.cuda.model import DeviceModel
from splitserve.engine.kernels.cuda.runner import CONTEXT_BYTES, HEADROOM_BYTES, CudaRunner
from splitserve.errors import StartupError
from splitserve.loadtest.gpu.synthetic import (
    RandomWeights,
    scattered_batch,
    server_options,
    small_spec,
)

GIB = 2**30
CARD = Card(device=torch.device("cpu"), capability=90, processors=8, shared_bytes=232_448)


@pytest.fixture
def cuda(monkeypatch):
    cuda = mock.MagicMock()
    cuda.mem_get_info.return_value = (60 * GIB, 80 * GIB)
    cuda.memory_reserved.return_value = 16 * GIB
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(Card, "current", lambda: CARD)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **kwargs: None)
    monkeypatch.setattr("splitserve.engine.kernels.cuda.padding.GRAPH_TOKENS", 32)
    return cuda


@pytest.fixture
def runner(cuda):
    spec = small_spec(heads=4, kv_heads=1, head_dim=16, intermediate_size=16)
    options = dataclasses.replace(
        server_options(torch.float32),
        max_model_len=4096,
        max_num_seqs=8,
        max_num_batched_tokens=64,
        memory_fraction=0.5,
    )
    return CudaRunner(spec, RandomWeights(CARD.device, torch.float32), options)


@pytest.mark.parametrize(
    ("sequences", "replays"),
    [([(1, 9)], 1), ([(1, 9)] * 7 + [(16, 2048)], 1), ([(32, 32)], 1), ([(33, 33)], 0)],
)
def test_small_steps_replay_a_graph_and_large_ones_do_not(cuda, runner, sequences, replays):
    runner.allocate_pool(4)
    cuda.reset_mock()
    runner.launch(scattered_batch(sequences, 16))
    assert cuda.CUDAGraph.return_value.replay.call_count == replays


def test_launching_waits_for_nothing_and_the_result_for_its_own_step_alone(cuda, runner):
    def waits():
        return [name for name, _, _ in cuda.mock_calls if name.endswith("synchronize")]

    runner.allocate_pool(4)
    cuda.reset_mock()
    runner.launch(scattered_batch([(1, 9)] * 3, 16))
    first = runner.sample(greedy_sampling(3))
    runner.launch(scattered_batch([(1, 10)], 16))
    assert waits() == []
    assert len(first().samples) == 3
    assert waits() == ["Event().synchronize"]


def test_another_process_shrinks_the_pool_only_by_leaving_too_little_free(cuda, runner):
    share = (40 - 16) * GIB - CONTEXT_BYTES - HEADROOM_BYTES
    for free_gib, spare in [(60, share), (30, share), (5, 5 * GIB - HEADROOM_BYTES), (0, 0)]:
        cuda.mem_get_info.return_value = (free_gib * GIB, 80 * GIB)
        assert runner.spare_bytes() == spare


def test_a_pool_that_does_not_fit_is_refused_with_advice(runner, monkeypatch):
    monkeypatch.setattr(DeviceModel, "new_pool", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(StartupError, match=r"9,000 blocks in the 60\.0 GiB free.*--kv-blocks"):
        runner.allocate_pool(9000)
