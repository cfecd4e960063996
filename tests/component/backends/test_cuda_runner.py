"""What `CudaRunner` asks of CUDA, which is mocked here along with every Triton launch."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton
from torch.utils._python_dispatch import TorchDispatchMode

from splitserve.backends.checks.synthetic import (
    Form,
    RandomWeights,
    scattered_batch,
    server_options,
    small_spec,
)
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.model import DeviceModel
from splitserve.backends.cuda.runner import (
    CONTEXT_BYTES,
    HEADROOM_BYTES,
    NCCL_BYTES,
    CudaRunner,
)
from splitserve.core.errors import StartupError
from splitserve.engine.batch import greedy_sampling
from splitserve.engine.ranks import Ranks
from splitserve.models.spec import MoeConfig

GIB = 2**30
CARD = Card(device=torch.device("cpu"), capability=90, processors=8, shared_bytes=232_448)
MIXTURE = MoeConfig(experts=4, per_token=2, width=32, dense_layers=frozenset({0}))


@pytest.fixture
def cuda(monkeypatch):
    cuda = mock.MagicMock()
    cuda.mem_get_info.return_value = (60 * GIB, 80 * GIB)
    cuda.memory_reserved.return_value = 16 * GIB
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(Card, "current", lambda: CARD)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **kwargs: None)
    monkeypatch.setattr("splitserve.backends.cuda.padding.GRAPH_TOKENS", 32)
    return cuda


def build(form=None, mixture=None, **changes):
    spec = small_spec(heads=4, kv_heads=1, head_dim=16, intermediate_size=32, mixture=mixture)
    options = server_options(
        torch.float32,
        max_model_len=4096,
        max_num_seqs=8,
        max_num_batched_tokens=64,
        memory_fraction=0.5,
        **changes,
    )
    return CudaRunner(spec, RandomWeights(CARD.device, torch.float32, form), options)


@pytest.fixture
def runner(cuda):
    return build()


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


def test_ranks_issue_the_same_collectives_and_leave_room_for_nccl(cuda, runner):
    def collectives(index):
        shapes = []
        ranks = Ranks(index, 2, lambda part: shapes.append((part.shape, part.is_contiguous())))
        rank = build(Form("int8", 16), MIXTURE, ranks=ranks)
        assert rank.spare_bytes() == runner.spare_bytes() - NCCL_BYTES
        rank.allocate_pool(4)
        rank.launch(scattered_batch([(1, 9), (40, 40)], 16))
        samples = 2 if index == 0 else 0
        assert len(rank.sample(greedy_sampling(samples))().samples) == samples
        return shapes

    first = collectives(0)
    assert first == collectives(1)
    assert first[-5:] == [((41, 72), True)] * 5  # the embedding, and two in each layer


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tags = set()

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # it cannot be imported while CUDA is mocked

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.tags.update(operation.tags)
        return operation(*args, **(kwargs or {}))


def test_no_operation_of_a_step_needs_the_host_to_read_a_value(cuda):
    runner = build(Form("int4", 16, is_reordered=True), MIXTURE, has_8_bit_kv=True)
    with Operations() as operations:
        runner.allocate_pool(4)
    assert operations.tags
    assert not operations.tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def test_the_gpu_check_needs_no_library_but_torch_triton_and_numpy():
    script = """
import importlib.metadata, sys, numpy, torch, triton
others = importlib.metadata.packages_distributions().keys() - sys.modules.keys() - {"splitserve"}
sys.modules.update(dict.fromkeys(others))
from splitserve.models.rope import rope_table
from benchmarks.gpu import __main__
from splitserve.backends.checks import synthetic
from splitserve.tools.doctor import device, gpu_checks
rope_table(synthetic.small_spec(), 1)
print(*gpu_checks.list_checks(None), sep="\\n")
"""
    names = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "runner, int4 experts" in names and "DeepSeek-V3 latent" in names
    assert "transformers" not in names
