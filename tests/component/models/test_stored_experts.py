"""An expert's matrices are the same however a checkpoint stores them."""

import pytest
import torch
from safetensors.torch import load_file

from splitserve.core.errors import StartupError
from splitserve.models.quantised import Fp4
from splitserve.models.stored_experts import fused_layout
from support.quantised_checkpoints import (
    deepseek_fp8,
    modelopt_fp8,
    modelopt_nvfp4,
    open_weights,
    write_mxfp4_gpt_oss,
    write_tensors,
)

ALL, EXPERTS, HIDDEN = slice(None), 3, 64
MODULE = "mlp.experts"
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 16]}


def random_experts(width):
    """Gate, up and down, each [experts, outputs, inputs]."""
    shapes = (width, HIDDEN), (width, HIDDEN), (HIDDEN, width)
    return [torch.randn(EXPERTS, *shape) for shape in shapes]


def apart(names, *stacks):
    pairs = zip(names, stacks, strict=True)
    return {f"{MODULE}.{i}.{n}.weight": w.clone() for n, ws in pairs for i, w in enumerate(ws)}


def fused(gate, up, down, suffix=""):
    gate_up = torch.cat([gate, up], dim=1)
    return {f"{MODULE}.gate_up_proj{suffix}": gate_up, f"{MODULE}.down_proj{suffix}": down}


def transposed(tensors):
    return {name: tensor.mT if tensor.dim() == 3 else tensor for name, tensor in tensors.items()}


def granite(gate, up, down):
    return {"mlp.input_linear.weight": torch.cat([gate, up], 1), "mlp.output_linear.weight": down}


def step(gate, up, down):
    return {"mlp.gate_proj.weight": gate, "mlp.up_proj.weight": up, "mlp.down_proj.weight": down}


def gpt_oss(gate, up, down):
    gate_up = torch.stack([gate, up], dim=2).flatten(1, 2)
    return transposed({f"{MODULE}.gate_up_proj": gate_up, f"{MODULE}.down_proj": down})


def assert_experts_are(folder, model_type, stacks, module=MODULE):
    weights, layout = open_weights(folder), fused_layout(model_type)
    for projection, stack in zip(("gate", "up", "down"), stacks, strict=True):
        for index, expected in enumerate(stack):
            for part in ((ALL, ALL), (slice(16, 32), ALL), (ALL, slice(16, None))):
                read = weights.expert(module, index, projection, expected.shape, *part, layout)
                widened = read if isinstance(read, torch.Tensor) else read.widened()
                assert torch.equal(widened, expected[part])
    return weights


@pytest.mark.parametrize("width", [32, 48, 64])  # gate and up are square, neither is, down is
@pytest.mark.parametrize(
    ("model_type", "store"),
    [
        ("qwen3_moe", lambda *stacks: apart(("gate_proj", "up_proj", "down_proj"), *stacks)),
        ("minimax_m2", lambda *stacks: apart(("w1", "w3", "w2"), *stacks)),
        ("qwen3_5_moe_text", fused),
        ("llama4_text", lambda *stacks: transposed(fused(*stacks))),
        ("qwen3_vl_moe", lambda *stacks: transposed(fused(*stacks))),
        ("qwen3_vl_moe_text", fused),
        ("gpt_oss", gpt_oss),
        ("granitemoe", granite),
        ("step3p7", step),
    ],
)
def test_plain_experts(tmp_path, model_type, store, width):
    stacks = random_experts(width)
    assert_experts_are(write_tensors(tmp_path, store(*stacks)), model_type, stacks).refuse_unread()


def quantised_stacks(folder, form, stacks):
    """Each kind of tensor of `form` for these stacks, and the stacks that they stand for."""
    (folder / "config.json").write_text("{}")
    matrices = {f"m{s}e{i}": w for s, stack in enumerate(stacks) for i, w in enumerate(stack)}
    tensors, plain = form(matrices, folder)

    def stacked(found, suffix):
        return [
            torch.stack([found[f"m{s}e{i}{suffix}"] for i in range(EXPERTS)])
            for s in range(len(stacks))
        ]

    suffixes = {name.partition(".")[2] for name in tensors}
    return {suffix: stacked(tensors, f".{suffix}") for suffix in suffixes}, stacked(plain, "")


@pytest.mark.parametrize(
    ("model_type", "turn", "width", "block"),
    [
        ("qwen3_5_moe", dict, 32, (16, 16)),
        ("qwen3_5_moe", dict, 48, (32, 32)),  # each half has a short block of its own
        ("qwen3_vl_moe", transposed, 32, (16, 16)),
    ],
)
def test_fused_experts_with_block_scales(tmp_path, model_type, turn, width, block):
    def form(matrices, folder):
        return deepseek_fp8(matrices, folder, block)

    stored, plain = quantised_stacks(tmp_path, form, random_experts(width))
    tensors = fused(*stored["weight"]) | fused(*stored["weight_scale_inv"], "_scale_inv")
    write_tensors(
        tmp_path, turn(tensors), quantization_config=FP8_BLOCKS | {"weight_block_size": block}
    )
    assert_experts_are(tmp_path, model_type, plain).refuse_unread()


@pytest.mark.parametrize("form", [modelopt_fp8, modelopt_nvfp4])
def test_modelopt_transposes_llama4s_values_and_scales_alike(tmp_path, form):
    gate, up, down = random_experts(32)
    stored, (gate_up, down) = quantised_stacks(tmp_path, form, [torch.cat([gate, up], 1), down])
    tensors = {
        f"{MODULE}.{name}_{suffix}".removesuffix("_weight"): stack
        for suffix, stacks in stored.items()
        for name, stack in zip(("gate_up_proj", "down_proj"), stacks, strict=True)
    }
    write_tensors(tmp_path, transposed(tensors))
    assert_experts_are(tmp_path, "llama4", [*gate_up.chunk(2, dim=1), down]).refuse_unread()


def test_gpt_oss_in_mxfp4_with_its_biases(tmp_path):
    folder, twin = write_mxfp4_gpt_oss(tmp_path)
    module, layout = "model.layers.1.mlp.experts", fused_layout("gpt_oss")
    plain = load_file(twin / "model.safetensors")
    gate_up, down = (plain[f"{module}.{name}"].mT for name in ("gate_up_proj", "down_proj"))
    stacks = gate_up[:, 0::2], gate_up[:, 1::2], down
    weights, shape = assert_experts_are(folder, "gpt_oss", stacks, module), stacks[0].shape[1:]
    assert isinstance(weights.expert(module, 2, "up", shape, layout=layout), Fp4)
    up_bias = weights.expert_bias(module, 2, "up", shape, layout)
    assert torch.equal(up_bias, plain[f"{module}.gate_up_proj_bias"][2, 1::2])
    down_bias = weights.expert_bias(module, 2, "down", shape[::-1], layout)
    assert torch.equal(down_bias, plain[f"{module}.down_proj_bias"][2])


def test_what_does_not_fit_the_family_is_refused(tmp_path):
    weights = open_weights(write_tensors(tmp_path, fused(*random_experts(48))))
    with pytest.raises(StartupError, match=r"gate_up_proj is \(64, 96\)"):
        weights.expert(MODULE, 0, "gate", (48, HIDDEN), layout=fused_layout("llama4"))
    with pytest.raises(StartupError, match="gate_up_proj has no expert 3"):
        weights.expert(MODULE, 3, "gate", (48, HIDDEN))
    with pytest.raises(StartupError, match=r"no up weights for expert 0 of other\.experts"):
        weights.expert("other.experts", 0, "up", (48, HIDDEN))


def test_scales_that_fit_two_layouts_are_refused(tmp_path):
    values = torch.ones(EXPERTS, 24, HIDDEN).to(torch.float8_e4m3fn)
    scales = torch.ones(EXPERTS, 2, 4)  # for 16 and 8 outputs, or for 12 and 12
    tensors = {f"{MODULE}.gate_up_proj": values, f"{MODULE}.gate_up_proj_scale_inv": scales}
    write_tensors(tmp_path, tensors, quantization_config=FP8_BLOCKS)
    with pytest.raises(StartupError, match="spans gate and up"):
        open_weights(tmp_path).expert(MODULE, 0, "up", (12, HIDDEN))
