"""Attention for long chunks through torch's flash kernel, which reads a gathered copy of the KV."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splitserve.backends.cuda.attention import PagedAttention, Scoring
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.choices import check_rows, library_wins
from splitserve.backends.cuda.padding import (
    FLASH_CONTEXT_TOKENS,
    LONG_CHUNK_TOKENS,
    graph_tokens,
    long_chunks,
)
from splitserve.backends.cuda.tiling import HeadShape, Tiling
from splitserve.backends.cuda.upload import stage
from splitserve.backends.made_up import Chunk, made_up_batch
from splitserve.core.cache_layout import CacheLayout
from splitserve.engine.runner import RunnerOptions
from splitserve.models.spec import ModelSpec

_TRIAL_TOKENS, _TRIAL_CONTEXT = 1024, 4096
_TOLERANCE = 2e-2  # of a row's error relative to its norm


class FlashPrefill:
    """It keeps room for one layer's KV of its longest context, so that no step can lack it."""

    def __init__(self, shape: HeadShape, options: RunnerOptions, card: Card) -> None:
        self._shape, self._block_size = shape, options.block_size
        slots = min(options.max_model_len, FLASH_CONTEXT_TOKENS) + options.block_size
        values = 2 * slots * shape.kv_heads * shape.key_dim
        self._gathered = torch.empty(values, dtype=options.dtype, device=card.device)

    def __call__(
        self,
        out: Tensor,  # [tokens, heads * dim]
        query: Tensor,  # [tokens, ...]: each token's row starts with its heads
        cache: Tensor,  # [blocks, kv_heads, 2, block size, dim]
        chunks: Sequence[Sequence[int]],  # see `long_chunks`
        tables: Tensor,
    ) -> None:
        heads, kv_heads, dim = self._shape[:3]
        words = cache.view(torch.int64).permute(2, 0, 3, 1, 4)  # torch copies an element at a time
        for start, end, context, table_start in chunks:
            blocks = tables[table_start : table_start - (-context // self._block_size)]
            size = torch.Size((2, len(blocks), self._block_size, kv_heads, dim))
            gathered = self._gathered[: size.numel()].view(size)
            torch.index_select(words, 1, blocks, out=gathered.view(torch.int64))
            keys, values = gathered.flatten(1, 2)[:, :context]
            queries = query[start:end, : heads * dim].unflatten(1, (heads, dim))
            by_head = (x.transpose(0, 1)[None] for x in (queries, keys, values))
            # Unlike the public function's, this operator's causal mask ends at the last key.
            mixed = torch.ops.aten._scaled_dot_product_flash_attention(*by_head, is_causal=True)[0]
            out[start:end].view(-1, heads, dim).copy_(mixed[0].transpose(0, 1))


def flash_prefill_if_faster(
    spec: ModelSpec, options: RunnerOptions, tiling: Tiling, card: Card
) -> FlashPrefill | None:
    """`spec` is this rank's. Our kernel has been checked by now, so it is the reference."""
    tokens = min(_TRIAL_TOKENS, options.max_num_batched_tokens, options.max_model_len * 3 // 4)
    has_windows = any(map(spec.window, range(spec.layers)))
    only_graphs = options.max_num_batched_tokens <= graph_tokens(options)
    if options.kv_value_bytes != 2 or has_windows or only_graphs or tokens <= LONG_CHUNK_TOKENS:
        return None
    shape, layout = HeadShape.of(spec), CacheLayout(options.block_size)
    context = min(_TRIAL_CONTEXT, options.max_model_len) - 1  # so that it ends inside a block
    blocks = range(layout.blocks_for(context))[::-1]
    batch = made_up_batch(layout, [Chunk([0] * tokens, context - tokens, blocks)])
    staged = stage({"items": tiling.plan(batch)[1], "tables": batch.block_tables}, card.device)
    like = torch.empty(0, dtype=options.dtype, device=card.device)
    cache = like.new_empty(len(blocks), spec.kv_heads, 2, options.block_size, spec.head_dim)
    query, wanted, got = like.new_empty(3, tokens, spec.heads * spec.head_dim).normal_()
    cache.normal_()
    paged = PagedAttention(shape, options.block_size, tiling.wide, card)
    flash, scoring = FlashPrefill(shape, options, card), Scoring(spec.head_dim**-0.5)

    def ours() -> None:
        paged(wanted, query, cache, staged["items"], staged["tables"], scoring)

    def library() -> None:
        flash(got, query, cache, long_chunks(batch).tolist(), staged["tables"])

    def check() -> None:
        ours()
        library()
        check_rows("torch's flash attention", got, wanted, _TOLERANCE)
        # With few queries, torch has another kernel, which splits the keys.
        last = tokens - LONG_CHUNK_TOKENS
        flash(got.zero_(), query, cache, [(last, tokens, context, 0)], staged["tables"])
        check_rows("torch's flash attention", got[last:], wanted[last:], _TOLERANCE)

    heads = f"{spec.heads}/{spec.kv_heads} heads of {spec.head_dim}"
    task = f"attention for {tokens} tokens with {heads} in blocks of {options.block_size}"
    return flash if library_wins(f"{task}, for {like.dtype}", card, ours, library, check) else None
