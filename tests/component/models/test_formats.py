"""Quantised checkpoints are read as their own libraries read them, or refused by name."""

import contextlib
import dataclasses
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from splitserve.backends.cpu.runner import CpuRunner
from splitserve.core.errors import StartupError
from splitserve.engine.ranks import Ranks
from splitserve.models.checkpoint import fetch_description
from splitserve.models.quantised import Quantised, to_int8
from splitserve.models.spec import load_spec
from splitserve.models.weights import SafetensorsWeights, read_part
from support.checkpoints import assert_greedy, reference_model, write_checkpoint
from support.engines import generate, make_engine
from support.quantised_checkpoints import (
    FORMATS,
    SHAPE,
    edit_config,
    edit_weights,
    gptq,
    pack,
    write_quantised,
)
from support.reference_logits import TOKENS, reference_logits

DOWN = "model.layers.1.mlp.down_proj"
AWQ, GPTQ = {"quant_method": "awq"}, {"quant_method": "gptq", "bits": 4}
MODELOPT = {"producer": {"name": "modelopt"}}


def weights_of(folder, quantization="none"):
    return SafetensorsWeights(folder, load_spec(folder, quantization).quantisation)


@torch.inference_mode()
def assert_logits_of(twin, folder):
    """From the CPU's engine, which cuts the prompt in two, and from the reference kernels."""
    engine, prompt = make_engine(CpuRunner, folder), TOKENS.tolist()
    with contextlib.closing(engine.runner):
        (output,) = generate(engine, [prompt], max_tokens=6)
        last = engine.runner.logits(1)[0]
    assert_greedy(twin, prompt, output)
    expected = reference_model(twin)(torch.tensor([prompt + output[:-1]])).logits[0]
    torch.testing.assert_close(last, expected[-1], atol=2e-4, rtol=0)
    torch.testing.assert_close(reference_logits(folder), expected[: len(prompt)], atol=2e-4, rtol=0)


def assert_every_share_is_of(weights, name, expected, rank_counts):
    for ranks in (Ranks(index, count) for count in rank_counts for index in range(count)):
        rows, columns = (ranks.share(size) for size in expected.shape)
        for part in ((rows, slice(None)), (slice(None), columns)):
            share = read_part(weights, name, expected.shape, *part)
            assert isinstance(share, Quantised)
            assert share.group % 16 == 0 or share.group == share.shape[1]
            assert share.scales.shape == (share.shape[0], -(-share.shape[1] // share.group))
            assert torch.equal(share.widened(), expected[part])


@pytest.mark.parametrize("form", FORMATS)
def test_every_rank_reads_its_share_of_the_dequantised_weights(tmp_path, form):
    folder, twin = write_quantised(tmp_path, form, "qwen2", num_key_value_heads=2)
    spec, weights = load_spec(folder), weights_of(folder)
    assert spec.rank_counts == ([1] if form == "gptq-desc-act" else [1, 2, 4])
    for name, expected in load_file(twin / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            assert_every_share_is_of(weights, name, expected, spec.rank_counts)
    assert weights("lm_head.weight", spec.vocab_size, spec.hidden_size).dtype == torch.float32
    assert_logits_of(twin, folder)


@pytest.mark.parametrize(
    ("form", "variant", "plain"),
    [
        ("awq", "mixtral", ["lm_head"]),
        ("gptq", "qwen3-moe", ["lm_head"]),
        ("auto-fp8", "mixtral", ["lm_head"]),
        ("modelopt-fp8", "qwen3-moe", ["lm_head"]),
        ("fp8-block", "qwen3-moe", ["lm_head", "o_proj"]),
        ("ct-int4-zeros", "qwen3-moe", ["layers.0.self_attn.o_proj"]),
    ],
)
def test_experts_and_layers_left_plain(tmp_path, form, variant, plain):
    folder, twin = write_quantised(tmp_path, form, variant, plain, moe_intermediate_size=128)
    assert_logits_of(twin, folder)


@pytest.mark.parametrize("form", ["gptq", "gptq-desc-act"])
def test_a_last_group_may_be_short(tmp_path, form):
    folder, twin = write_quantised(tmp_path, form, intermediate_size=200)
    assert_logits_of(twin, folder)


@pytest.mark.parametrize("form", ["awq", "gptq-desc-act", "gptq-int8", "ct-int4-zeros"])
def test_packed_weights_can_be_unpacked_on_another_device(tmp_path, form):
    folder, _ = write_quantised(tmp_path, form)
    weights = SafetensorsWeights(folder, load_spec(folder).quantisation, unpack_on="meta")
    weight = weights("model.layers.0.mlp.down_proj.weight", 128, 384)
    assert all(part.is_meta for part in (weight.values, weight.scales, weight.widened()))
    assert weight.zeros is None or weight.zeros.is_meta


def test_a_zero_point_of_0_survives_the_first_gptq_format(tmp_path):
    def with_positive_rows(matrices, folder):
        for weight in matrices.values():
            weight[::3].abs_()
        return gptq(matrices, folder, sym=False)

    folder, twin = write_quantised(tmp_path, with_positive_rows)
    down = weights_of(folder)(f"{DOWN}.weight", 128, 384)
    assert not down.zeros[::3].any()
    assert torch.equal(down.widened(), load_file(twin / "model.safetensors")[f"{DOWN}.weight"])


def test_earlier_releases_of_compressed_tensors_reordered_inputs_and_packed_no_zeros(tmp_path):
    def earlier(matrices, folder):
        stored, dequantised = FORMATS["gptq-desc-act"](matrices, folder)
        scheme = {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}
        edit_config(folder, quantization_config=None, compression_config=compressed(**scheme))
        tensors = {}
        for module in matrices:
            words = stored[f"{module}.qzeros"] + pack(torch.ones(1, 8), 4)
            zeros = (words[:, :, None] >> torch.arange(0, 32, 4) & 15).flatten(1).T - 8
            tensors[f"{module}.weight_zero_point"] = zeros.to(torch.int8)
            tensors[f"{module}.weight_packed"] = stored[f"{module}.qweight"].T
            tensors[f"{module}.weight_scale"] = stored[f"{module}.scales"].T
            tensors[f"{module}.weight_g_idx"] = stored[f"{module}.g_idx"]
        return tensors, dequantised

    folder, twin = write_quantised(tmp_path, earlier)
    assert_logits_of(twin, folder)
    with pytest.raises(StartupError, match=r"these do: 1 \(.*activation order"):
        load_spec(folder).per_rank(2)


def test_int8_at_load_is_the_same_on_any_ranks_and_leaves_routers_alone(tmp_path):
    write_checkpoint(tmp_path, "qwen3-moe", **(SHAPE | {"intermediate_size": 320}))
    weights = weights_of(tmp_path, "int8")
    whole = weights(f"{DOWN}.weight", 128, 320).widened()
    assert_every_share_is_of(weights, f"{DOWN}.weight", whole, [2, 4])
    assert weights(f"{DOWN}.weight", 128, 320).group == 128
    assert isinstance(weights("model.embed_tokens.weight", 259, 128), Quantised)
    assert isinstance(weights("model.layers.0.mlp.gate.weight", 8, 128), torch.Tensor)


def test_int8_is_within_half_a_step_across_chunks():
    weight = torch.randn(6000, 200, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[5] = 0
    rounded = to_int8(weight, 64)
    steps = rounded.scales.repeat_interleave(64, dim=1)[:, :200]
    assert ((rounded.widened() - weight).abs() <= steps * 0.5001).all()
    assert (rounded.values[6:, 192:].abs().amax(dim=1) == 127).all()


def test_a_cut_that_the_groups_forbid_says_so(tiny):
    spec = load_spec(Path(tiny), "int8")
    assert dataclasses.replace(spec, quantisation=None).rank_counts == [1, 2, 4]
    with pytest.raises(StartupError, match=r"these do: 1 \(.*multiple of 16"):
        spec.per_rank(2)


def test_the_digest_covers_every_tensor_that_counts_whatever_was_read(tmp_path):
    folder, _ = write_quantised(tmp_path, partial(gptq, sym=False), "mixtral")
    expert, digests = "model.layers.1.block_sparse_moe.experts.3.w2", [weights_of(folder).digest()]
    for suffix in ("qweight", "qzeros", "scales", "g_idx"):
        edit_weights(folder, lambda t, name=f"{expert}.{suffix}": t[name][0].add_(1))
        digests.append(weights_of(folder).digest())
    assert len(set(digests)) == len(digests)
    edit_weights(folder, lambda t: t.update({f"{expert}.input_scale": torch.tensor(2.0)}))
    assert weights_of(folder).digest() == digests[-1]


def compressed(layout="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights or {"num_bits": 4}}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'.*awq, compressed-tensors, fp8, gptq"),
        ("awq", "quantization_config 'awq'.*object"),
        (AWQ | {"version": "GEMV"}, "version 'GEMV'.*gemm"),
        (AWQ | {"backend": "llm-awq"}, "backend 'llm-awq'"),
        (AWQ | {"group_size": 24}, "group_size 24.*multiples of 16"),
        (GPTQ | {"bits": 3}, "bits 3.*4, 8"),
        (GPTQ | {"bits": 8, "sym": False}, "sym False"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'.*gptq, gptq_v2"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'.*fp8.*nvfp4"),
        (MODELOPT | {"quant_algo": "NVFP4", "group_size": 32}, "group_size 32.*16"),
        (
            MODELOPT
            | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W8A16"}}},
            "quant_algo 'W8A16'",
        ),
        ({"quant_method": "fp8", "expert_dtype": "int2"}, "expert_dtype 'int2'.*fp8, fp4"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 32}}, "adapter.*lora"),
        (GPTQ | {"rotation": "hadamard"}, "rotation 'hadamard'"),
        (GPTQ | {"dynamic": {"-:.*gate": {}, "+:.*down": {"bits": 8}}}, "dynamic.*down.*one bits"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (compressed("marlin-24"), "format 'marlin-24'.*pack-quantized"),
        (compressed("nvfp4-pack-quantized", num_bits=4, type="int"), "type 'int'.*float"),
        (compressed(num_bits=2), "num_bits 2"),
        (compressed("int-quantized", symmetric=False), "symmetric False"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (compressed() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (
            compressed()
            | {"config_groups": {str(n): {"weights": {"num_bits": n}} for n in (4, 8)}},
            "config_groups.*one width",
        ),
    ],
)
def test_other_kinds_are_refused_by_name(tmp_path, config, named):
    content = {"model_type": "llama", "quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(content))
    with pytest.raises(StartupError, match=named):
        load_spec(tmp_path)


@pytest.mark.parametrize(
    ("config", "quantization", "named"),
    [
        ({"quantization_config": AWQ}, "int8", r"already quantised \(awq\); leave out"),
        ({"quantization_config": GPTQ | {"desc_act": True}}, "none", "experts.*activation order"),
        ({"num_experts_per_tok": 9}, "none", "num_experts_per_tok 9.*1 to 8"),
        ({"num_key_value_heads": 0}, "none", "num_key_value_heads 0.*above 0"),
        ({"rope_theta": float("nan")}, "none", "rope_theta nan.*above 0"),
        ({"rope_theta": "1e6"}, "none", "rope_theta '1e6'.*a number"),
        ({"model_type": "deepseek_v3", "kv_lora_rank": 512}, "none", "not on the tuned path"),
        ({"model_type": "qwen3_vl", "vision_config": {"depth": 2}}, "none", "qwen3_vl.*tuned path"),
    ],
)
def test_other_models_are_refused_by_name(tmp_path, config, quantization, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral"} | config))
    with pytest.raises(StartupError, match=named):
        load_spec(tmp_path, quantization)


@pytest.mark.parametrize(("file", "named"), [("adapter_config.json", "LoRA"), ("a.gguf", "GGUF")])
def test_other_folders_are_refused_by_name(tmp_path_factory, file, named):
    folder = tmp_path_factory.mktemp("model")
    (folder / file).write_text("{}")
    with pytest.raises(StartupError, match=named):
        fetch_description(str(folder), None)


@pytest.mark.parametrize(
    ("variant", "plain", "named"),
    [
        ("llama", "v_proj", "q_proj and .*v_proj are not quantised alike"),
        ("llama", "gate_proj", "gate_proj and .*up_proj are not quantised alike"),
        ("mixtral", "w3", r"0\.w1 and .*0\.w3 are not quantised alike"),
        ("mixtral", "2.w2", r"0\.w2 and .*2\.w2 are not quantised alike"),
    ],
)
def test_matrices_that_are_joined_must_agree(tmp_path, variant, plain, named):
    folder, _ = write_quantised(tmp_path, "awq", variant, ["lm_head", plain])
    with pytest.raises(StartupError, match=named):
        reference_logits(folder)


K_ORDER = "model.layers.0.self_attn.k_proj.g_idx"


@pytest.mark.parametrize(
    ("config", "change", "named"),
    [
        ({}, lambda t: t.update({K_ORDER: t[K_ORDER].flip(0)}), "k_proj order their inputs"),
        ({}, lambda t: t[K_ORDER].zero_(), "g_idx does not put 32 inputs in each group"),
        ({}, lambda t: t.pop(f"{DOWN}.qzeros"), f"no tensor {DOWN}.qzeros"),
        ({}, lambda t: t[f"{DOWN}.bias"].add_(1), f"tensor {DOWN}.bias is not supported"),
        ({"desc_act": False}, len, "g_idx reorders inputs; config.json sets no desc_act"),
        ({"group_size": 64}, len, r"qzeros is \(4, 32\); config.json implies \(2, 32\)"),
        (None, len, "qweight is of quantised weights, but config.json has no quantization_config"),
    ],
)
def test_tensors_at_odds_with_the_configuration_are_named(tmp_path, config, change, named):
    folder, _ = write_quantised(tmp_path, "gptq-desc-act")
    true_config = GPTQ | {"group_size": 32, "desc_act": True}
    edit_config(folder, quantization_config=None if config is None else true_config | config)
    edit_weights(folder, change)
    with pytest.raises(StartupError, match=named):
        reference_logits(folder)


@pytest.mark.parametrize("variant", ["mixtral", "qwen3-moe"])
def test_experts_saved_as_one_tensor_give_the_same_logits(tmp_path, variant):
    apart = write_checkpoint(tmp_path / "apart", variant)
    reference_model(apart).save_pretrained(tmp_path / "fused", save_original_format=False)
    assert any(name.endswith(".gate_up_proj") for name in weights_of(tmp_path / "fused").names)
    assert_logits_of(apart, tmp_path / "fused")
