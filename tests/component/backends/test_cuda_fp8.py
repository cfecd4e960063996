"""FP8 products in Triton's interpreter, and the choice between a library's kernel and ours."""

import dataclasses
import math
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from splitserve.backends.checks.synthetic import Form, RandomWeights, server_options, small_spec
from splitserve.backends.cuda import choices, fp8_product
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.kernels import CudaKernels
from splitserve.backends.cuda.panels import to_panels
from splitserve.backends.cuda.tiling import HeadShape, Tiling
from splitserve.backends.reference import ReferenceKernels

CARD = Card(device=torch.device("cpu"), capability=89, processors=8, shared_bytes=101_376)
ROWS, INPUTS = 48, 384


def scaled_mm(a, b, scale_a, scale_b, out_dtype):
    """The CPU's lacks these kinds of scale. It asserts the layouts that CUDA's asks for."""
    assert a.is_contiguous() and b.T.is_contiguous()
    assert not any(side % 16 for side in (*a.shape, *b.shape))
    if len(scale_b) == 1:
        assert scale_a.is_contiguous() and scale_b.is_contiguous()
        assert (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1]))
        return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)
    assert (scale_a.stride(), scale_b.T.stride()) == ((1, len(a)), (1, b.shape[1]))
    a, b = a.float() * scale_a.repeat_interleave(128, 1), b.float()
    return (a @ (b * scale_b.repeat_interleave(128, 0))).to(out_dtype)


def layer_errors(form, tokens, library=scaled_mm, capability=89):
    """Of each use of a matrix, relative to the reference. And how often the library was called."""
    spec, card = small_spec(hidden_size=INPUTS), dataclasses.replace(CARD, capability=capability)
    options = server_options(torch.float32, may_round_inputs=True, max_model_len=16, max_num_seqs=1)
    with mock.patch("splitserve.backends.cuda.padding.GRAPH_TOKENS", 17):
        ours = CudaKernels(spec, options, Tiling.choose(HeadShape.of(spec), 4, card), card)
    weights = RandomWeights(card.device, torch.float32, form)
    gate, up = (weights(f"mlp.{name}.weight", ROWS, INPUTS) for name in ("gate_proj", "up_proj"))
    norm, bias = weights.plain("norm", INPUTS), weights.plain("bias", ROWS) / 4
    torch.manual_seed(0)
    x, hidden = torch.randn(tokens, INPUTS), torch.randn(tokens, ROWS) / 4

    def uses(kernels):
        matrix = kernels.matrix(up, bias)
        yield kernels.norm_linear(x, norm, matrix)
        yield kernels.add_linear(hidden.clone(), x, matrix)
        yield kernels.norm_gated(x, norm, kernels.gated_matrix(gate, up))

    times = mock.patch.object(choices, "do_bench", side_effect=[2, 1] * 2)
    cache = mock.patch.object(choices, "get_cache_manager")
    with times, cache as manager, mock.patch("torch._scaled_mm", side_effect=library) as called:
        manager.return_value.get_file.return_value = None
        pairs = zip(uses(ours), uses(ReferenceKernels(spec)), strict=True)
        errors = [float((got - wanted).norm() / wanted.norm()) for got, wanted in pairs]
    return errors, called.call_count


@pytest.mark.parametrize("form", [Form("fp8", None), Form("fp8"), Form("fp8", is_reordered=True)])
def test_a_large_step_rounds_its_inputs_and_nothing_else(interpreted, form):
    errors, calls = interpreted(layer_errors, form, 21)
    assert calls == 3 + 2  # each use, and a check of each shape
    assert all(0.01 < error < 0.05 for error in errors), errors


@pytest.mark.parametrize(
    ("form", "tokens", "capability"),
    [
        (Form("fp8"), 17, 89),
        (Form("fp8"), 21, 80),
        (Form("fp8", 64), 21, 89),
        (Form("int8"), 21, 89),
    ],
)
def test_small_steps_old_cards_and_other_formats_do_not(interpreted, form, tokens, capability):
    errors, calls = interpreted(layer_errors, form, tokens, capability=capability)
    assert not calls and max(errors) < 1e-5


def missing(*arguments, **options):
    raise NotImplementedError("not on this card")


def wrong(*arguments, **options):
    return 1.1 * scaled_mm(*arguments, **options)


@pytest.mark.parametrize("library", [missing, wrong])
def test_a_library_that_fails_its_check_is_not_used(interpreted, library):
    errors, calls = interpreted(layer_errors, Form("fp8"), 21, library)
    assert calls == 2 and max(errors) < 1e-5


def product_beside_a_nan(form):
    weight = RandomWeights(CARD.device, torch.float32, form)("mlp.up_proj.weight", ROWS, INPUTS)
    x = torch.ones(3, INPUTS)
    x[1, 200], x[2] = math.nan, 0
    with mock.patch("torch._scaled_mm", scaled_mm):
        return fp8_product.fp8_product(x, to_panels(weight, x.dtype, CARD.device))


@pytest.mark.parametrize("form", [Form("fp8", None), Form("fp8")])
def test_a_nan_stays_in_its_own_row(interpreted, form):
    ones, nan, zeros = interpreted(product_beside_a_nan, form)
    assert ones.isfinite().all() and nan.isnan().all() and not zeros.any()


def test_a_choice_is_timed_once_for_each_task_and_card(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(choices, "do_bench", lambda work, **_: work())

    def wins(task, library_ms, card=CARD):
        return choices.library_wins(task, card, lambda: 1, lambda: library_ms, lambda: None)

    assert wins("a", 0.5) and wins("a", 2)
    assert not wins("b", 0.99) and not wins("b", 0.5)
    assert not wins("a", 2, dataclasses.replace(CARD, processors=9))
