"""A stored linear layer multiplies as its dequantised weight does, and stays as small as stored."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from splitserve.core.errors import StartupError
from splitserve.models.linear import StoredLinear
from splitserve.models.quantised import Fp4, Quantised, join_rows
from support.quantised_checkpoints import (
    FORMATS,
    FP4_FORMATS,
    edit_weights,
    open_weights,
    write_quantised,
)

ALL = slice(None)
MLP = "model.layers.0.mlp"


def linear_of(weight, bias=None, dtype=torch.float32):
    return StoredLinear(weight, bias, dtype, "cpu")


@pytest.mark.parametrize("form", FORMATS | FP4_FORMATS)
def test_every_share_is_exact_and_no_larger_than_the_checkpoint(tmp_path, form):
    folder, twin = write_quantised(tmp_path, form, num_hidden_layers=1)
    weights, stored = open_weights(folder), load_file(folder / "model.safetensors")
    for name, expected in load_file(twin / "model.safetensors").items():
        if not name.endswith("_proj.weight"):
            weights(name, *expected.shape)
            continue
        outputs, inputs = expected.shape
        parts = [(slice(outputs // 2, None), ALL), (ALL, ALL)]
        if form != "gptq-desc-act":  # the second cuts through a group
            parts[:0] = [(ALL, slice(inputs // 2, None)), (ALL, slice(8, 56))]
        for part in parts:
            bias, x = torch.randn(outputs)[part[0]], torch.randn(2, 3, inputs)[..., part[1]]
            linear = linear_of(weights.matrix(name, expected.shape, *part), bias)
            assert torch.equal(linear.widened(), expected[part])
            torch.testing.assert_close(linear(x), F.linear(x, expected[part], bias))
        module = name.removesuffix("weight")
        stored_bytes = sum(t.nbytes for key, t in stored.items() if key.startswith(module))
        assert linear.weight_bytes - bias.nbytes <= stored_bytes + 8 * outputs
    weights.refuse_unread()


def test_every_fp8_number_widens_exactly():
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    values = codes.view(torch.float8_e4m3fn)[None]
    assert torch.equal(linear_of(Quantised(values, torch.ones(1, 1), 254)).weight, values.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_widens_a_slice_at_a_time(dtype):
    values = torch.randint(256, (1100, 1024), dtype=torch.uint8)
    scales = torch.rand(1100, 128).to(torch.float8_e4m3fn)
    weight = Fp4(values, scales, 16, row_scales=torch.rand(1100, 1) / 64)
    linear, x = linear_of(weight, dtype=dtype), torch.randn(3, 2048).to(dtype)
    with torch.profiler.profile(profile_memory=True) as profile:
        product = linear(x)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 1100 * 2048
    torch.testing.assert_close(product, F.linear(x, weight.widened().to(dtype)))
    assert linear(x[:0]).shape == (0, 1100)


def test_a_plain_weight_is_copied():
    weight, x = torch.randn(6, 4), torch.randn(4)
    linear, expected = linear_of(weight), weight @ x
    weight.zero_()
    torch.testing.assert_close(linear(x), expected)


def test_joined_fp4_matrices_keep_their_own_scales(tmp_path):
    folder, twin = write_quantised(tmp_path, "modelopt-nvfp4", num_hidden_layers=1)
    edit_weights(folder, lambda t: t[f"{MLP}.up_proj.weight_scale_2"].mul_(4))
    names, plain = [f"{MLP}.gate_proj.weight", f"{MLP}.up_proj.weight"], open_weights(twin)
    joined = join_rows([open_weights(folder)(name, 384, 128) for name in names])
    expected = torch.cat([plain(names[0], 384, 128), 4 * plain(names[1], 384, 128)])
    assert torch.equal(linear_of(joined).widened(), expected)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: t.pop(f"{MLP}.up_proj.weight_scale_2"), "no tensor .*weight_scale_2"),
        (lambda t: t.pop(f"{MLP}.up_proj.weight_scale"), "no tensor .*weight_scale$"),
        (
            lambda t: t.update({f"{MLP}.up_proj.weight_scale": torch.ones(3072).byte()}),
            r"weight_scale is \(3072,\)",
        ),
    ],
)
def test_fp4_with_scales_missing_or_swizzled_is_refused(tmp_path, change, named):
    folder, _ = write_quantised(tmp_path, "modelopt-nvfp4", num_hidden_layers=1)
    edit_weights(folder, change)
    with pytest.raises(StartupError, match=named):
        open_weights(folder)(f"{MLP}.up_proj.weight", 384, 128)
