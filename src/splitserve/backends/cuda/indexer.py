"""The scores by which sparse attention selects the positions that a token sees."""

import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.planes import load_rows, load_scales, widened
from splitserve.backends.cuda.tiling import padded_dim

SPAN = 1024  # keys to a program


def write_index_scores(
    scores: Tensor,  # float32 [tokens, keys]
    query: Tensor,  # [tokens, heads, dim]
    head_weights: Tensor,  # float32 [tokens, heads]
    cache: Tensor,  # [blocks, ...]: the plane of the layer's index keys
    positions: Tensor,  # [tokens]
    table_starts: Tensor,  # [tokens]
    tables: Tensor,
    block_size: int,
    card: Card,
) -> None:
    """The sum over heads of weight * relu(query . key), and -inf past each token's position."""
    (tokens, keys), (_, heads, dim) = scores.shape, query.shape
    _index_scores[(tokens, triton.cdiv(keys, SPAN))](
        scores,
        query,
        head_weights,
        cache,
        positions,
        table_starts,
        tables,
        keys,
        HEADS=heads,
        PADDED_HEADS=padded_dim(heads),
        DIM=dim,
        PADDED_DIM=padded_dim(dim),
        BLOCK_SIZE=block_size,
        BLOCK_STRIDE=cache.stride(0),
        HAS_FP8=card.has_fp8,
        SPAN=SPAN,
        KEYS=16 if query.itemsize == 4 else 64,
    )


@triton.jit(
    do_not_specialize=["width"],
    do_not_specialize_on_alignment=["head_weights", "positions", "table_starts"],
)
def _index_scores(
    scores: tl.tensor,
    query: tl.tensor,
    head_weights: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HAS_FP8: tl.constexpr,
    SPAN: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    token, first_key = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN
    position, table = tl.load(positions + token), tables + tl.load(table_starts + token)
    heads = token * HEADS + tl.arange(0, PADDED_HEADS)
    is_head = tl.arange(0, PADDED_HEADS) < HEADS
    q = load_rows(query + heads * DIM, is_head, DIM, PADDED_DIM)
    weights = tl.load(head_weights + heads, is_head, 0.0)
    for start in tl.range(first_key, tl.minimum(first_key + SPAN, width), KEYS):
        keys = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        is_key, slots = keys <= position, keys % BLOCK_SIZE
        planes = cache + tl.load(table + keys // BLOCK_SIZE, is_key, 0).to(tl.int64) * BLOCK_STRIDE
        k = widened(load_rows(planes + slots * DIM, is_key, DIM, PADDED_DIM), q.dtype, HAS_FP8)
        products = tl.dot(k, q.T, input_precision="ieee")
        sums = tl.sum(tl.maximum(products, 0) * weights[None, :], 1)
        if cache.dtype.element_ty == tl.uint8:  # a scale is positive, so it passes through relu
            sums *= load_scales(planes, slots, is_key, DIM, BLOCK_SIZE)
        tl.store(scores + token * width + keys, tl.where(is_key, sums, -float("inf")), keys < width)
