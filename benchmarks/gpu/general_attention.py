"""Times the general path's attention kernels, beside what the card's ceilings allow."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from benchmarks.gpu.timing import CardLimits, Figure, replay_ms
from splitserve.backends.checks.synthetic import scattered_batch, server_options
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.step_attention import StepAttention
from splitserve.models.cache_plan import LatentCache, plan_cache
from splitserve.tools.doctor.published_layers import LAYERS, Layer

BLOCK_SIZE = 16
DEPTH = 16  # layers that run in turn, so that few find their keys in the L2 cache
TIMED = {
    name: layer
    for name, layer in LAYERS.items()
    if name.startswith(("DeepSeek", "gpt-oss", "Gemma 4"))
}
SHAPES = [
    # sequences, new tokens, context length
    (1, 4096, 4096),
    (1, 1, 32_768),
    (32, 1, 4096),
]


def general_attention_figures(
    card: Card,
    ceilings: CardLimits,
    layers: dict[str, Layer] = TIMED,
    shapes: Sequence[tuple[int, int, int]] = SHAPES,
    dtype: torch.dtype = torch.bfloat16,
) -> Iterator[Figure]:
    """The limit is the slower of reading each key once, and of the products."""
    for (name, layer), (sequences, tokens, context) in itertools.product(layers.items(), shapes):
        ms = replay_ms(_every_layer(card, dtype, layer, [(tokens, context)] * sequences)) / DEPTH
        values, flops = (sequences * count for count in _work(layer, tokens, context))
        limits = [
            (1e3 * values * dtype.itemsize / ceilings.bytes_per_s, "bandwidth"),
            (1e3 * flops / ceilings.flops_per_s, "matrix rate"),
        ]
        phase = "prefill" if tokens > 1 else "decode"
        target = 0.7 if name == "DeepSeek-V3 latent" and tokens == 1 else None
        yield Figure(f"{name}, {phase} {sequences} x {context:,}", ms, *max(limits), target)


def _every_layer(
    card: Card, dtype: torch.dtype, layer: Layer, sequences: list[tuple[int, int]]
) -> Callable[[], None]:
    cache, batch = layer.cache, scattered_batch(sequences, BLOCK_SIZE)
    plan = plan_cache({str(index): cache for index in range(DEPTH)}, BLOCK_SIZE, dtype.itemsize)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=card.device)

    pool = normal(len(batch.block_tables), plan.layout.block_bytes // dtype.itemsize)
    kernels = StepAttention(batch, plan, pool.view(torch.uint8), server_options(dtype), card)
    key_dim = cache.latent_dim + cache.rope_dim if isinstance(cache, LatentCache) else cache.key_dim
    query, scale = normal(len(batch.positions), layer.heads, key_dim), key_dim**-0.5
    sinks, selected = normal(layer.heads) if layer.has_sinks else None, None
    if layer.top_k:  # evenly spread, or every position if there are fewer
        seen, places = batch.positions[:, None] + 1, np.arange(layer.top_k)
        spread = np.where(places < seen, places * np.maximum(seen, layer.top_k) // layer.top_k, -1)
        selected = torch.tensor(spread, dtype=torch.int32, device=card.device)

    def every_layer() -> None:
        for name in plan.places:
            if isinstance(cache, LatentCache):
                kernels.attend_latent(name, query, scale, selected)
            else:
                kernels.attend(name, query, scale, sinks, layer.softcap)

    return every_layer


def _work(layer: Layer, tokens: int, context: int) -> tuple[int, int]:
    """For one sequence: the values that it must read from the pool, and its products' FLOPs."""
    cache = layer.cache
    if isinstance(cache, LatentCache):
        row_values, most_seen = cache.latent_dim + cache.rope_dim, layer.top_k or context
        pair_values = row_values + cache.latent_dim
    else:
        pair_values, most_seen = cache.key_dim + cache.value_dim, cache.window or context
        row_values = cache.heads * pair_values
    pairs = int(np.minimum(np.arange(context - tokens, context) + 1, most_seen).sum())
    return min(context, most_seen + tokens - 1) * row_values, 2 * pairs * layer.heads * pair_values
