"""Times paged attention beside torch's flash attention, which reads contiguous keys."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.timing import Figure, replay_ms
from splitserve.backends.checks.comparisons import to_fp8_pool
from splitserve.backends.checks.synthetic import LLAMA_8B as SPEC
from splitserve.backends.checks.synthetic import scattered_batch
from splitserve.backends.cuda.attention import PagedAttention, Scoring
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.tiling import HeadShape, Tiling

BLOCK_SIZE, WINDOW = 16, 4096
SHAPES = [
    # sequences, new tokens, context length
    (1, 4096, 4096),
    (8, 512, 512),
    (1, 8192, 8192),
    (1, 1, 1024),
    (1, 1, 32_768),
    (8, 1, 8192),
    (64, 1, 1024),
    (256, 1, 256),
]


def attention_figures(card: Card) -> Iterator[Figure]:
    for shape in SHAPES:
        sequences, tokens, context = shape
        name = f"attention, {'prefill' if tokens > 1 else 'decode'} {sequences} x {context:,}"
        flash = flash_ms(*shape), "flash attention"
        yield Figure(name, paged_ms(card, *shape), *flash, 1 / 1.1)
        yield Figure(f"{name}, FP8 KV", paged_ms(card, *shape, has_8_bit_kv=True), *flash, None)
        if tokens == 1 and context > WINDOW:
            windowed_ms = paged_ms(card, *shape, window=WINDOW)
            flash = flash_ms(sequences, 1, WINDOW), "flash attention"
            yield Figure(f"{name}, window of {WINDOW:,}", windowed_ms, *flash, None)


def paged_ms(
    card: Card,
    sequences: int,
    tokens: int,
    context: int,
    has_8_bit_kv: bool = False,
    window: int | None = None,
) -> float:
    """For one layer. All layers run in turn, so that none finds its keys in the L2 cache."""
    tiling = Tiling.choose(HeadShape.of(SPEC), 2, card)
    batch = scattered_batch([(tokens, context)] * sequences, BLOCK_SIZE)
    narrow, wide = tiling.plan(batch)
    tile, planned = (tiling.wide, wide) if len(wide) else (tiling.narrow, narrow)
    items, tables = (torch.tensor(a, device=card.device) for a in (planned, batch.block_tables))
    pool = _random(len(tables), SPEC.kv_heads, SPEC.layers, 2, BLOCK_SIZE, SPEC.head_dim)
    if has_8_bit_kv:
        pool = torch.cat([to_fp8_pool(blocks) for blocks in pool.split(64)])
    qkv = _random(sequences * tokens, SPEC.heads + 2 * SPEC.kv_heads, SPEC.head_dim)
    out = _random(sequences * tokens, SPEC.heads, SPEC.head_dim)
    attention = PagedAttention(HeadShape.of(SPEC), BLOCK_SIZE, tile, card)
    scoring = Scoring(SPEC.head_dim**-0.5, window or 0)

    def every_layer() -> None:
        for layer in range(SPEC.layers):
            attention(out, qkv, pool[:, :, layer], items, tables, scoring)

    return replay_ms(every_layer) / SPEC.layers


def flash_ms(sequences: int, tokens: int, context: int) -> float:
    q = _random(sequences, SPEC.heads, tokens, SPEC.head_dim)
    layers = _random(SPEC.layers, 2, sequences, SPEC.kv_heads, context, SPEC.head_dim)

    def every_layer() -> None:
        for k, v in layers:
            F.scaled_dot_product_attention(q, k, v, is_causal=tokens > 1, enable_gqa=True)

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return replay_ms(every_layer) / SPEC.layers


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")
