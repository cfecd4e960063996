"""Reading a share of a checkpoint brings only that share into memory, and not for long."""

import re
import sys
from pathlib import Path

import pytest
import torch

from splitserve.models import tensor_files
from splitserve.models.linear import StoredLinear
from splitserve.models.stored_experts import fused_layout
from support.quantised_checkpoints import open_weights, write_tensors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MB = 1 << 20
EXPERTS, SHAPE = 32, (1024, 2048)  # an expert's gate and up are 2 MB in FP4, of 64 MB in all
MODULE, LAYOUT = "mlp.experts", fused_layout("gpt_oss")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    scales = torch.full((EXPERTS, 2 * SHAPE[0], SHAPE[1] // 32), 127, dtype=torch.uint8)
    blocks = torch.ones(*scales.shape, 16, dtype=torch.uint8)
    tensors = {f"{MODULE}.gate_up_proj_blocks": blocks, f"{MODULE}.gate_up_proj_scales": scales}
    config = {"quant_method": "mxfp4"}
    return write_tensors(tmp_path_factory.mktemp("fused"), tensors, quantization_config=config)


def mapped_bytes(folder):
    """Of the checkpoint, in this process's resident size."""
    pattern = rf"{re.escape(str(folder))}/model\.safetensors\n(?:.*\n)*?Rss: +(\d+) kB"
    return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))


def load(weights, index):
    weight = weights.expert(MODULE, index, "up", SHAPE, layout=LAYOUT)
    return StoredLinear(weight, None, torch.bfloat16, "cpu")


def test_one_expert_touches_only_its_own_pages(folder):
    weights = open_weights(folder)
    load(weights, 7)
    assert MB < mapped_bytes(folder) < 12 * MB  # the kernel may map 2 MB at a time


def test_pages_are_let_go_as_the_load_goes_on(folder, monkeypatch):
    monkeypatch.setattr(tensor_files, "_BYTES_BEFORE_REOPENING", 8 * MB)
    weights, layers = open_weights(folder), []
    for index in range(EXPERTS):
        layers.append(load(weights, index))
        assert mapped_bytes(folder) < 20 * MB
    del weights
    assert mapped_bytes(folder) == 0
    assert sum(layer.weight_bytes for layer in layers) < 35 * MB


def test_the_digest_maps_nothing(folder, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(folder))
    weights = open_weights(folder)
    assert weights.digest()
    assert mapped_bytes(folder) == 0
