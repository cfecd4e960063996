"""The one kernel for quantised matrices and for experts. `products.py` launches it.

The weights are the product's left operand, which the matrix units take from registers, so they
are decoded there and never written back. Scales multiply the float32 sums, which are fewer than
the weights, in all but the largest tile.
"""

import triton
import triton.language as tl

from splitserve.backends.cuda.card import await_inputs, prefetch
from splitserve.backends.cuda.decoding import decode, read_scales


@triton.jit(do_not_specialize=["count", "splits"])
def product(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,  # this and `members` are those of `Routes`, or None for a single matrix
    members: tl.tensor,
    partials: tl.tensor,  # [tile of tokens, tile of rows, split, token, row]
    arrivals: tl.tensor,  # a tile's finished splits; zero between launches
    count: tl.tensor,  # of tokens
    splits: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    FORMAT: tl.constexpr,
    INPUTS: tl.constexpr,
    ALL_ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PARTS: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    COPIES: tl.constexpr,  # rows of `out` to a row of `x`
    ADD: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    PANELS: tl.constexpr = (INPUTS + PARTS * SPAN - 1) // (PARTS * SPAN)
    OUTPUTS: tl.constexpr = ALL_ROWS // 2 if GATED else ALL_ROWS
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    row_tile, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    first, end = PANELS * split // splits, PANELS * (split + 1) // splits
    rows = row_tile * ROWS + tl.arange(0, ROWS)
    # Gate and up rows alternate. Rows past the end wrap around, and are not stored.
    rows = rows // 2 % OUTPUTS + rows % 2 * OUTPUTS if GATED else rows % OUTPUTS
    if EARLY and counts is None:
        ahead = tl.minimum(first + tl.arange(0, 4), end - 1).to(tl.int64)
        prefetch(values + (ahead[:, None] * ALL_ROWS + rows) * SPAN)
    await_inputs(EARLY)

    if counts is None:
        expert, place, places = tl.zeros([], tl.int32), tile * TOKENS, count
    else:
        expert, place, places = _find_expert(counts, tile, EXPERTS, PADDED_EXPERTS, TOKENS)
    if place >= places:
        return
    tokens = place + tl.arange(0, TOKENS)
    is_token = tokens < places
    if counts is not None:
        tokens = tl.load(members + expert * count + tokens, is_token, 0)
    lanes = tl.arange(0, SPAN)[None, :]
    x_rows = x + (tokens // COPIES).to(tl.int64)[:, None] * INPUTS
    values += (expert.to(tl.int64) * PANELS + first) * (ALL_ROWS * SPAN)
    factors = tl.full([ROWS], 1, tl.float32)
    if scales is not None:
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP if GROUP else 1
        scales += expert.to(tl.int64) * (GROUPS * ALL_ROWS) + rows
        factors = tl.load(scales)

    DTYPE: tl.constexpr = x.dtype.element_ty
    sums = tl.zeros([ROWS, TOKENS], tl.float32)
    for panel in tl.range(first, end, num_stages=STAGES):
        stored = tl.load(values + rows[:, None] * SPAN + lanes)
        values += ALL_ROWS * SPAN
        for part in tl.static_range(PARTS):
            start = (panel * PARTS + part) * SPAN
            is_input = is_token[:, None] & (start + lanes < INPUTS)
            inputs = tl.load(x_rows + start + lanes, is_input, 0.0).T
            own = read_scales(scales, start, INPUTS, ALL_ROWS, GROUP) if GROUP else factors
            numbers, own = decode(stored, own, part, FORMAT, DTYPE, HAS_FP8)
            if not GROUP and FORMAT != "int4":
                sums = tl.dot(numbers, inputs, sums, input_precision="ieee")
            elif TOKENS <= 64:
                sums += tl.dot(numbers, inputs, input_precision="ieee") * own[:, None]
            else:  # the registers have no room for a second tile of sums
                sums = tl.dot((numbers * own[:, None]).to(DTYPE), inputs, sums)
    if not GROUP and FORMAT != "int4":
        sums *= factors[:, None]

    results, is_last = sums.T, splits == 1
    if splits > 1:
        # The last split to finish adds them all, in their own order, whichever it was.
        slot = tile * tl.cdiv(ALL_ROWS, ROWS) + row_tile
        cells = tl.arange(0, TOKENS)[:, None] * ROWS + tl.arange(0, ROWS)
        scratch = partials + slot * splits * (TOKENS * ROWS) + cells
        tl.store(scratch + split * (TOKENS * ROWS), results, is_token[:, None])
        tl.debug_barrier()
        is_last = tl.atomic_add(arrivals + slot, 1, sem="acq_rel") == splits - 1
        if is_last:
            tl.store(arrivals + slot, 0)
            results = tl.zeros([TOKENS, ROWS], tl.float32)
            for other in range(splits):
                source = scratch + other * (TOKENS * ROWS)
                results += tl.load(source, is_token[:, None], 0.0, cache_modifier=".cg")
    if not is_last:
        return

    if bias is not None:
        results += tl.load(bias + rows).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(results.reshape(TOKENS, ROWS // 2, 2))
        results = gate * tl.sigmoid(gate) * up
    outputs = row_tile * results.shape[1] + tl.arange(0, results.shape[1])
    target = out + tokens.to(tl.int64)[:, None] * OUTPUTS + outputs
    is_value = is_token[:, None] & (outputs < OUTPUTS)
    if ADD:
        results += tl.load(target, is_value, 0.0)
    tl.store(target, results, is_value)


@triton.jit
def _find_expert(
    counts: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's expert, its first place among that one's members, and how many those are."""
    experts = tl.arange(0, PADDED)
    members = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(members, TOKENS)
    is_before = tl.cumsum(tiles) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    place = (tile - tl.sum(tl.where(is_before, tiles, 0))) * TOKENS
    return expert, place, tl.sum(tl.where(experts == expert, members, 0))
