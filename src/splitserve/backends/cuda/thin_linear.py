"""A linear layer for a few tokens, where the time goes into reading the weights.

It beats cuBLAS there by what it does around the product: it starts to fetch its weights while
the kernel before it runs, and it applies SwiGLU or adds the residual without another launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.card import Card, await_inputs, prefetch

MAX_TOKENS = 16
# Of the weight: the rows that a program takes, and the columns that it reads in a turn.
ROWS, SPAN, WARPS, STAGES, PREFETCHED_COLUMNS = 16, 512, 2, 4, 1024


def suits(x: Tensor, card: Card) -> bool:
    """Its gain rests on the early launch of sm_90, and on the matrix units."""
    stage_bytes = (ROWS + MAX_TOKENS) * SPAN * 2
    fits = card.capability >= 90 and STAGES * stage_bytes <= card.shared_bytes
    return fits and len(x) <= MAX_TOKENS and x.dtype != torch.float32


def thin_linear(
    x: Tensor, weight: Tensor, card: Card, *, add_to: Tensor | None = None, gated: bool = False
) -> Tensor:
    """x @ weight.T. If `gated`, silu(its first half) * its second half."""
    outputs, inputs = len(weight) // (2 if gated else 1), x.shape[1]
    out = x.new_empty(len(x), outputs) if add_to is None else add_to
    _thin_linear[(triton.cdiv(len(weight), ROWS),)](
        out,
        x,
        weight,
        len(x),
        OUTPUTS=outputs,
        INPUTS=inputs,
        GATED=gated,
        ADD=add_to is not None,
        TOKENS=MAX_TOKENS,
        ROWS=ROWS,
        SPAN=min(SPAN, max(16, triton.next_power_of_2(inputs) // 4)),
        PREFETCHED_LINES=PREFETCHED_COLUMNS // 64,
        num_warps=WARPS,
        num_stages=STAGES,
        **card.early_launch,
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _thin_linear(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PREFETCHED_LINES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    # Gate and up rows alternate. Rows past the end wrap around, and are not stored.
    rows = rows // 2 % OUTPUTS + rows % 2 * OUTPUTS if GATED else rows % OUTPUTS
    weight_rows = weight + rows.to(tl.int64)[:, None] * INPUTS
    if EARLY:
        prefetch(weight_rows + tl.minimum(tl.arange(0, PREFETCHED_LINES) * 64, INPUTS - 1))
    await_inputs(EARLY)

    tokens = tl.arange(0, TOKENS)[:, None]
    sums = tl.zeros([TOKENS, ROWS], tl.float32)
    for start in range(0, INPUTS, SPAN):
        columns = start + tl.arange(0, SPAN)[None, :]
        values = tl.load(x + tokens * INPUTS + columns, (tokens < count) & (columns < INPUTS), 0.0)
        sums = tl.dot(values, tl.load(weight_rows + columns, columns < INPUTS, 0.0).T, sums)
    if GATED:
        gate, up = tl.split(sums.reshape(TOKENS, ROWS // 2, 2))
        sums = gate * tl.sigmoid(gate) * up

    outputs = tl.program_id(0) * sums.shape[1] + tl.arange(0, sums.shape[1])
    target, is_value = out + tokens * OUTPUTS + outputs, (tokens < count) & (outputs < OUTPUTS)
    if ADD:
        sums += tl.load(target, is_value, 0.0)
    tl.store(target, sums, is_value)
