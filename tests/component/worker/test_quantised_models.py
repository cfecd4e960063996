"""A worker serves each form as transformers serves its dequantised weights, and keeps it small."""

import contextlib
import functools
import shutil
import weakref

import pytest

from splitserve.backends.cpu import packing
from splitserve.config import Config
from splitserve.models.linear import StoredLinear
from splitserve.worker.loading import load_engine
from splitserve.worker.slot import WorkerSlot
from support.checkpoints import assert_greedy
from support.clusters import DEFAULTS, random_prompt
from support.engines import generate
from support.quantised_checkpoints import (
    compressed_tensors,
    deepseek_fp8,
    write_mxfp4_gpt_oss,
    write_quantised,
    write_quantised_family,
)
from support.real_clusters import fork_rank

EXPERT_SHAPE = (32, 64)  # of gate and up, in the tiny families
ATTENTION = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")


def family(name, form, *plain):
    return lambda folder: write_quantised_family(folder, form, name, ("lm_head", *plain))


# Each with the most bytes that a weight of an expert may take. Short rows make scales count.
GENERAL = {
    "gpt-oss-mxfp4": (functools.partial(write_mxfp4_gpt_oss, intermediate_size=32), 0.7),
    "deepseek-nvfp4": (family("deepseek_v3", "modelopt-nvfp4"), 0.7),
    "deepseek-fp8": (family("deepseek_v3", functools.partial(deepseek_fp8, block=(32, 32))), 1.1),
    "kimi-int4": (
        family(
            "kimi_k2", functools.partial(compressed_tensors, num_bits=4, group_size=32), *ATTENTION
        ),
        0.7,
    ),
    "qwen3-moe-mixed": (
        lambda folder: write_quantised(
            folder, "modelopt-mixed", "qwen3-moe", hidden_size=64, moe_intermediate_size=32
        ),
        0.7,
    ),
}


@contextlib.contextmanager
def serving_as(twin, folder, ranks):
    config = Config(model=str(folder), **DEFAULTS | {"max_model_len": 128})
    slot = WorkerSlot(id="w", role="colocated", ranks=ranks, neighbours=2)
    loaded = load_engine(config, slot, lambda _: None, functools.partial(fork_rank, config))
    with contextlib.closing(loaded.engine):
        prompt = random_prompt(70, 0)
        (tokens,) = generate(loaded.engine, [prompt], max_tokens=10, temperature=0)
        assert_greedy(twin, prompt, tokens)
        yield loaded


@pytest.mark.parametrize("name", GENERAL)
def test_on_the_general_path(tmp_path, monkeypatch, name):
    write, most_bytes = GENERAL[name]
    folder, twin = write(tmp_path)
    layers, create = weakref.WeakSet(), StoredLinear.__init__
    monkeypatch.setattr(StoredLinear, "__init__", lambda s, *a: layers.add(s) or create(s, *a))
    fingerprints = []
    for ranks in (1, 2):
        layers.clear()
        with serving_as(twin, folder, ranks) as loaded:
            fingerprints.append(loaded.fingerprint)
            shaped = [x for x in layers if (x.out_features, x.in_features) == EXPERT_SHAPE]
            small = [x for x in shaped if x.weight_bytes <= most_bytes * 32 * 64]
            assert len(small) >= 16 // ranks  # gate and up of at least 8 experts
    assert fingerprints[0] == fingerprints[1]


def test_modelopt_fp8_on_the_tuned_path(tmp_path, monkeypatch):
    folder, twin = write_quantised(tmp_path, "modelopt-fp8", "qwen3")
    packed, pack = [], packing._pack_quantised
    monkeypatch.setattr(packing, "_pack_quantised", lambda *a: packed.append(1) or pack(*a))
    for ranks in (1, 2):
        packed.clear()
        with serving_as(twin, folder, ranks):
            assert len(packed) == 2 * 4  # each layer's qkv, out, gate with up, and down


def test_modelopts_file_beside_plain_weights_changes_nothing(tmp_path):
    folder, twin = write_quantised(tmp_path, "modelopt-nvfp4")
    shutil.copy(folder / "hf_quant_config.json", twin)
    with serving_as(twin, twin, 1) as loaded:
        assert loaded.fingerprint["quantization"] == "none"


def test_the_fingerprint_of_a_quantised_model_is_the_one_that_stored_blocks_have(tmp_path):
    folder, twin = write_quantised(tmp_path, "fp8-block")
    with serving_as(twin, folder, 1) as loaded:
        assert loaded.fingerprint["quantization"] == (
            '{"method": "fp8", "bits": 8, "group": 128, "is_reordered": false, '
            '"covers_tables": false, "block_rows": 128, "has_zeros": false, "zero_offset": 0}'
        )
