"""What a quantiser's configuration tells before any tensor is read."""

import json

import pytest

from splitserve.models.quantisation import INT8_AT_LOAD
from splitserve.models.quantisation_config import read_quantisation

LAYER = "model.layers.1"
NVFP4_BYTES, MXFP4_BYTES, BLOCK_FP8_BYTES = 0.5 + 1 / 16, 0.5 + 1 / 32, 1 + 4 / 128
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {"num_bits": 4, "group_size": 32, "symmetric": False}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
COMPRESSED |= {"config_groups": {"group_0": {"weights": INT4}}}
STORED_FINGERPRINT = (
    '{{"method": "{}", "bits": {}, "group": {}, "is_reordered": {}, "covers_tables": {}, '
    '"block_rows": {}, "has_zeros": {}, "zero_offset": {}}}'
)


def read(folder, stored=None, modelopt=None, **config):
    if modelopt:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": modelopt}))
    return read_quantisation({"quantization_config": stored} | config, "none", folder)


@pytest.mark.parametrize(
    ("stored", "values"),
    [
        (None, "int8 8 128 false true 1 false 0"),
        ({"quant_method": "fp8"}, "fp8 8 null false false 1 false 0"),
        (BLOCK_FP8 | {"modules_to_not_convert": ["a"]}, "fp8 8 128 false false 128 false 0"),
        ({"quant_method": "awq"}, "awq 4 128 false false 1 false 0"),
        ({"quant_method": "gptq", "bits": 8, "desc_act": True}, "gptq 8 128 true false 1 false 1"),
        (COMPRESSED | {"ignore": ["lm_head"]}, "compressed-tensors 4 32 false false 1 true 0"),
    ],
)
def test_the_fingerprint_is_the_one_that_stored_blocks_have(tmp_path, stored, values):
    found = read(tmp_path, stored) if stored else INT8_AT_LOAD
    assert found.fingerprint == STORED_FINGERPRINT.format(*values.split())


def test_it_is_found_in_the_text_model_and_in_modelopts_file(tmp_path):
    assert read(tmp_path, text_config={"quantization_config": COMPRESSED}).bits == 4
    assert read(tmp_path, modelopt={"quant_algo": None, "kv_cache_quant_algo": "FP8"}) is None
    assert read(tmp_path, modelopt={"quant_algo": "FP8"}).has_tuned_kernels
    assert not read(tmp_path, modelopt={"quant_algo": "NVFP4"}).has_tuned_kernels
    assert read(tmp_path, BLOCK_FP8).method == "fp8"  # config.json comes first


@pytest.mark.parametrize(
    ("config", "attention", "shared", "experts"),
    [
        ({"stored": BLOCK_FP8 | {"modules_to_not_convert": ["gate"]}}, *[BLOCK_FP8_BYTES] * 3),
        ({"stored": COMPRESSED | {"ignore": ["re:.*self_attn.*", "re:("]}}, 2, 0.625, 0.625),
        ({"stored": {"quant_method": "mxfp4"}}, 2, 2, MXFP4_BYTES),
        ({"stored": BLOCK_FP8, "expert_dtype": "fp4"}, *[BLOCK_FP8_BYTES] * 2, MXFP4_BYTES),
        (
            {
                "modelopt": {
                    "quant_algo": "NVFP4",
                    "exclude_modules": ["language_model.model.layers.1.self_attn*", "layers.10*"],
                }
            },
            *(2, NVFP4_BYTES, NVFP4_BYTES),
        ),
        (
            {
                "modelopt": {
                    "quant_algo": "MIXED_PRECISION",
                    "quantized_layers": {
                        f"{LAYER}.self_attn.q_proj": {"quant_algo": "FP8"},
                        f"{LAYER}.mlp.experts.0.up_proj": {"quant_algo": "NVFP4"},
                    },
                }
            },
            *(1, 2, NVFP4_BYTES),
        ),
    ],
)
def test_a_modules_bytes_follow_the_lists(tmp_path, config, attention, shared, experts):
    found = read(tmp_path, **config)
    expected = {
        f"{LAYER}.self_attn.q_proj": attention,
        f"{LAYER}.mlp.shared_experts.gate_proj": shared,
        f"{LAYER}.mlp.experts": experts,
        **dict.fromkeys([f"{LAYER}.mlp.gate", "model.embed_tokens", "lm_head"], 2),
    }
    assert {module: found.module_weight_bytes(module, 2) for module in expected} == expected
