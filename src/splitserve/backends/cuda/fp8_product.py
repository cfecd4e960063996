"""Multiplies FP8 weights on the FP8 matrix units, for which the inputs are rounded to FP8 too."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.choices import check_rows, library_wins
from splitserve.backends.cuda.decoding import widen
from splitserve.backends.cuda.fp8 import LIMIT, to_fp8
from splitserve.backends.cuda.panels import Panels

FP8 = torch.float8_e4m3fn
_GROUP = 128  # the only one that torch takes, but for whole rows
_ALIGNMENT = 16  # of every side of the product
_TOLERANCE = 2e-2  # of a row's error relative to its norm, given the same rounded inputs
_CHECKED_TOKENS = 50


class Fp8Products:
    """Knows for each shape of matrix whether `fp8_product` beats widening it."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._wins: dict[str, bool] = {}

    def suit(self, x: Tensor, weight: Panels) -> bool:
        """The first question about a shape times it, and so must come in the warm-up."""
        fits = weight.format == "fp8" and weight.group in (0, _GROUP) and self._card.has_fp8
        if not fits or weight.rows % _ALIGNMENT or weight.inputs % _GROUP:
            return False
        groups = f"groups of {weight.group}" if weight.group else "whole rows"
        task = f"an FP8 matrix of {weight.rows} x {weight.inputs} in {groups}, for {x.dtype}"
        if task not in self._wins:
            x = torch.randn_like(x)  # the warm-up's own are padding
            self._wins[task] = library_wins(
                task,
                self._card,
                ours=lambda: x @ widen(weight, x.dtype, self._card).T,
                library=lambda: fp8_product(x, weight),
                check=lambda: check_fp8_product(x[:_CHECKED_TOKENS], weight, self._card),
            )
        return self._wins[task]


def fp8_product(x: Tensor, weight: Panels) -> Tensor:
    """x @ weight.T, where `x` is in the matrix's order."""
    assert weight.scales is not None
    values, scales = _rounded(x, weight.group or weight.inputs)
    # Out of panels and into rows, eight weights at a time.
    rows = weight.values[0].view(torch.int64).transpose(0, 1).reshape(weight.rows, -1).view(FP8)
    x_scales = scales.T if weight.group else scales.view(-1, 1)
    return torch._scaled_mm(values, rows.T, x_scales, weight.scales[0], out_dtype=x.dtype)[: len(x)]


def check_fp8_product(x: Tensor, weight: Panels, card: Card) -> None:
    group = weight.group or weight.inputs
    values, scales = _rounded(x, group)
    rounded = (values.float() * scales.T.repeat_interleave(group, 1))[: len(x)]
    wanted = rounded.to(x.dtype) @ widen(weight, x.dtype, card).T
    # FP8 has three bits of mantissa, so rounding moves a value by at most a sixteenth.
    check_rows("the rounded inputs", rounded, x, 1 / 16)
    check_rows("torch._scaled_mm", fp8_product(x, weight), wanted, _TOLERANCE)


def _rounded(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """The values with rows of zeros after them, and their scales: [groups, rows]."""
    (tokens, inputs), span = x.shape, triton.next_power_of_2(group)
    padded = tokens + -tokens % _ALIGNMENT
    values = x.new_empty(padded, inputs, dtype=torch.uint8)
    scales = x.new_empty(inputs // group, padded, dtype=torch.float32)
    rows, warps = (_ALIGNMENT, 4) if group == _GROUP else (1, min(16, max(1, span // 512)))
    _round[(padded // rows, len(scales))](
        values, scales, x, tokens, padded, inputs, group, span, rows, num_warps=warps
    )
    return values.view(FP8), scales


@triton.jit(do_not_specialize=["tokens", "padded"])
def _round(
    values: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    tokens: tl.tensor,
    padded: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, group = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    lanes = tl.arange(0, SPAN)[None, :]
    places = rows.to(tl.int64)[:, None] * INPUTS + group * GROUP + lanes
    numbers = tl.load(x + places, (rows < tokens)[:, None] & (lanes < GROUP), 0.0).to(tl.float32)
    # The maximum and the rounding drop a NaN, so the scale passes it on.
    scale = tl.maximum(tl.max(tl.abs(numbers), 1), 1e-30) / LIMIT + tl.sum(0 * numbers, 1)
    tl.store(scales + group * padded + rows, scale)
    tl.store(values + places, to_fp8(numbers * (1 / scale)[:, None]), lanes < GROUP)
