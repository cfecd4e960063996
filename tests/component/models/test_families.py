"""A checkpoint's configuration means what it means to transformers."""

import contextlib
import json
import math

import pytest
import torch

from splitserve.backends.cpu.runner import CpuRunner
from splitserve.core.errors import StartupError
from splitserve.models.spec import load_spec
from support.checkpoints import (
    LINEAR,
    LLAMA3,
    QWEN2_WINDOW,
    SHAPE,
    YARN,
    assert_greedy,
    reference_model,
    write_checkpoint,
)
from support.engines import generate, make_engine
from support.quantised_checkpoints import edit_config
from support.reference_logits import TOKENS, reference_logits

SECOND_FULL = ["sliding_attention", "full_attention"]


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("mixtral", {}),
        ("mixtral", {"sliding_window": 9, "num_experts_per_tok": 1}),
        ("qwen3-moe", {}),
        ("qwen3-moe", {"norm_topk_prob": True, "attention_bias": True, **QWEN2_WINDOW}),
        ("qwen3-moe", {"mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("mistral-window", {}),
        ("mistral-window", {"layer_types": SECOND_FULL}),
        ("qwen2-window", {}),
        ("qwen2-window", {"use_sliding_window": False}),
        ("qwen3", {"layer_types": SECOND_FULL, **QWEN2_WINDOW}),
        ("llama", {"sliding_window": 9}),
    ],
)
def test_experts_and_windows_give_the_logits_of_transformers(tmp_path, variant, changes):
    write_checkpoint(tmp_path, variant, **changes)
    with torch.inference_mode():
        expected = reference_model(tmp_path)(TOKENS[None], use_cache=False).logits[0]
    torch.testing.assert_close(reference_logits(tmp_path), expected, atol=2e-4, rtol=0)
    engine = make_engine(CpuRunner, tmp_path)
    with contextlib.closing(engine.runner):
        (output,) = generate(engine, [TOKENS.tolist()], max_tokens=6)
    assert_greedy(tmp_path, TOKENS.tolist(), output)


def test_experts_are_counted_under_the_name_that_the_hub_has(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "qwen3_moe", "num_experts": 24})
    )
    assert load_spec(tmp_path).mixture.experts == 24


def spec_of(folder, family="llama", **keys):
    (folder / "config.json").write_text(json.dumps({"model_type": family} | SHAPE | keys))
    return load_spec(folder)


@torch.inference_mode()
def logits_of_transformers(folder):
    return reference_model(folder)(TOKENS[None], use_cache=False).logits[0]


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": YARN | {"attention_factor": 1.5, "truncate": False}},
        {"rope_parameters": YARN | {"beta_fast": 8, "beta_slow": 2, "finetuned": True}},
        {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_parameters": YARN | {"factor": None}},
        {"rope_parameters": YARN, "original_max_position_embeddings": 16},
        {"rope_parameters": LLAMA3, "original_max_position_embeddings": 16},
        {"rope_scaling": {"type": "linear", "factor": 2}, "rope_theta": 1e4},
    ],
)
def test_rope_keys_give_the_logits_of_transformers(tmp_path, changes):
    edit_config(write_checkpoint(tmp_path), **changes)
    expected = logits_of_transformers(tmp_path)
    torch.testing.assert_close(reference_logits(tmp_path), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("attn_factor", [1 / (1 + 0.1 * math.log(4)), 1.25])
def test_attn_factor_multiplies_the_scale_of_yarn(tmp_path, attn_factor):
    scale = attn_factor * (1 + 0.1 * math.log(YARN["factor"]))
    write_checkpoint(tmp_path, "qwen3", rope_parameters=YARN | {"attention_factor": scale})
    expected = logits_of_transformers(tmp_path)
    edit_config(tmp_path, rope_parameters=YARN | {"attn_factor": attn_factor})
    torch.testing.assert_close(reference_logits(tmp_path), expected, atol=2e-4, rtol=0)


def test_a_model_with_dual_chunk_attention_is_served_as_far_as_that_changes_nothing(tmp_path):
    chunks = {"chunk_size": 256, "local_size": 8, "original_max_position_embeddings": 256}
    spec = spec_of(tmp_path, "qwen2", dual_chunk_attention_config=chunks)
    assert spec.context_tokens(None) == spec.context_tokens(256) == 256
    with pytest.raises(StartupError, match=r"limit is 256.*dual_chunk_attention_config"):
        spec.context_tokens(257)
    chunks["original_max_position_embeddings"] = 200
    assert spec_of(tmp_path, dual_chunk_attention_config=chunks).context_tokens(None) == 200


@pytest.mark.parametrize(
    ("rope", "named"),
    [
        (YARN | {"warp": 2}, "RoPE key 'warp'"),
        (YARN | {"extrapolation_factor": 0.5}, "extrapolation_factor 0.5"),
        (YARN | {"apply_yarn_scaling": False}, "apply_yarn_scaling False"),
        (YARN | {"llama_4_scaling_beta": 0.1}, "llama_4_scaling_beta 0.1"),
        (YARN | {"mscale": 0.707}, "mscale 0.707"),
        (YARN | {"mscale_all_dim": 1.0}, "mscale_all_dim 1.0"),
        (YARN | {"attn_factor": 0.5, "attention_factor": 0.5}, "attn_factor.*attention_factor"),
        (YARN | {"attn_factor": "0.9"}, "attn_factor '0.9'"),
        (YARN | {"type": "linear"}, "rope_type is 'yarn' but type is 'linear'"),
        (LINEAR | {"factor": 0}, "factor 0"),
        (LINEAR | {"attention_factor": 1.2}, "attention_factor 1.2"),
        (LLAMA3 | {"beta_fast": 16}, "RoPE key 'beta_fast'"),
        (LLAMA3 | {"high_freq_factor": 0.5}, "high_freq_factor 0.5"),
        ({"factor": 4.0}, "rope_type default, factor 4.0"),
        ({"full_attention": YARN}, "full_attention"),
    ],
)
@pytest.mark.parametrize("section", ["rope_scaling", "rope_parameters"])
def test_other_rope_keys_are_refused_by_name(tmp_path, section, rope, named):
    with pytest.raises(StartupError, match=named):
        spec_of(tmp_path, **{section: rope})


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "attention_chunk_size", 16),
        ("llama", "attention_multiplier", 0.015625),
        ("llama", "attn_logit_softcapping", 50.0),
        ("llama", "clip_qkv", 8),
        ("llama", "is_causal", False),
        ("llama", "layer_types", SECOND_FULL),
        ("llama", "logit_scale", 0.5),
        ("llama", "no_rope_layers", [1, 0]),
        ("llama", "num_key_value_heads", 3),
        ("llama", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("llama", "quantization", {"bits": 4, "group_size": 64}),
        ("llama", "rms_norm_eps", -1e-5),
        ("llama", "rope_warp", 2),
        ("llama", "rotary_pct", 0.25),
        ("llama", "use_qk_norm", True),
        ("mistral", "interleaved_sliding_window", [None, 16]),
        ("mixtral", "norm_topk_prob", False),
        ("qwen2", "dual_chunk_attention_config", {"local_size": 8}),
        ("qwen2", "num_attention_heads", 0),
        ("qwen3", "final_logit_softcapping", 30.0),
        ("qwen3_moe", "routed_scaling_factor", 2.5),
        ("qwen3_moe", "scoring_func", "sigmoid"),
        ("qwen3_moe", "shared_expert_intermediate_size", 64),
    ],
)
def test_keys_that_ask_for_other_arithmetic_are_refused_by_name(tmp_path, family, key, value):
    with pytest.raises(StartupError, match=key):
        spec_of(tmp_path, family, **{key: value})


def test_a_rope_scaling_that_would_drop_the_theta_is_refused(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0}
    with pytest.raises(StartupError, match=r"rope_scaling.*rope_theta 1000000"):
        spec_of(tmp_path, rope_parameters={"rope_theta": 1e6}, rope_scaling=scaling)


def test_minicpms_scales_are_leftovers_once_it_is_converted_to_llama(tmp_path):
    scales = {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256}
    assert spec_of(tmp_path, "llama", **scales) == spec_of(tmp_path, "llama")
    with pytest.raises(StartupError, match="MiniCPMForCausalLM"):
        spec_of(tmp_path, "llama", architectures=["MiniCPMForCausalLM"], **scales)


def test_keys_that_change_nothing_are_accepted(tmp_path):
    harmless = {"use_mrope": False, "rope_interleaved": False, "rotary_pct": 1.0, "clip_qkv": None}
    harmless |= {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}
    harmless |= {"layer_types": ["full_attention"] * 2, "dual_chunk_attention_config": None}
    harmless |= {"pretraining_tp": 2, "attention_dropout": 0.1, "router_aux_loss_coef": 0.01}
    harmless |= {"unsloth_version": "2025.5", "properties": {"a": 1}, "partial_rotary_factor": None}
    assert spec_of(tmp_path, "qwen3_moe", **harmless) == spec_of(tmp_path, "qwen3_moe")
