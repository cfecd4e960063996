"""Compares the general path's step on a GPU with its plain torch operations."""

import random
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from splitserve.backends.checks.comparisons import FP8, CheckError, expect_close
from splitserve.backends.checks.synthetic import server_options
from splitserve.backends.cuda.card import Card
from splitserve.backends.made_up import Chunk, blocks_needed, made_up_batch
from splitserve.backends.reference import round_kv
from splitserve.backends.torch.step import TorchStep
from splitserve.engine.runner import RunnerOptions
from splitserve.models.cache_plan import (
    AttentionCache,
    LatentCache,
    LayerCache,
    StateCache,
    plan_cache,
)
from splitserve.tools.doctor.published_layers import Layer

LAYER = "checked"
RECURRENCES = ("convolution", "delta rule", "delta rule by channel", "Mamba-2")
_CPU = torch.device("cpu")
_HEAD_DIM = 32  # of a latent layer's keys and values, once they are expanded


class MadeUpPool:
    """Sequences in shuffled blocks of a pool that is NaN until it is written.

    `LAYER` follows another of its kind, and a block of NaN lies where NO_BLOCK would point.
    """

    def __init__(
        self,
        cache: LayerCache,
        lengths: Sequence[int],
        options: RunnerOptions,
        device: torch.device,
    ) -> None:
        is_first = isinstance(cache, LatentCache) or (
            isinstance(cache, AttentionCache) and not cache.window
        )
        layers = {} if is_first else {"first": LatentCache(latent_dim=2048, rope_dim=0)}
        self._options = options
        self.plan = plan_cache(
            {**layers, "before": cache, LAYER: cache}, options.block_size, options.kv_value_bytes
        )
        counts = [blocks_needed(self.plan.layout, length) for length in lengths]
        free = random.Random(0).sample(range(sum(counts)), sum(counts))
        self._blocks = [[free.pop() for _ in range(count)] for count in counts]
        shape = sum(counts) + 2, self.plan.layout.block_bytes
        self.pool = torch.full(shape, 255, dtype=torch.uint8, device=device)[1:]

    def step(self, spans: Sequence[range], card: Card | None = None) -> TorchStep:
        """Each sequence brings the tokens at its span of positions, which may be empty."""
        pairs = zip(spans, self._blocks, strict=True)
        chunks = [Chunk([0] * len(span), span.start, blocks) for span, blocks in pairs if span]
        batch = made_up_batch(self.plan.layout, chunks)
        return TorchStep(batch, self.plan, self.pool, self._options, card)


def check_layer(
    card: Card,
    dtype: torch.dtype,
    layer: Layer,
    batches: Sequence[Sequence[tuple[int, int]]],
    block_size: int = 16,
    has_8_bit_kv: bool = False,
) -> None:
    """With the kernels and without, on batches of (new tokens, context length).

    The reference's pool is never in 8 bits. It is given vectors that are rounded already.
    """
    torch.manual_seed(0)
    for sequences in batches:
        lengths = [length for _, length in sequences]
        checked, plain = (
            MadeUpPool(
                layer.cache,
                lengths,
                server_options(dtype, block_size, has_8_bit_kv=fp8),
                card.device,
            )
            for fp8 in (has_8_bit_kv, False)
        )
        earlier = [range(length - count) for count, length in sequences]
        if any(earlier):  # only what they store matters, so they get few heads
            steps = checked.step(earlier, card if has_8_bit_kv else None), plain.step(earlier)
            _run(layer.with_fewest_heads(), *steps, dtype, has_8_bit_kv)
        new = [range(length - count, length) for count, length in sequences]
        got, wanted = _run(layer, checked.step(new, card), plain.step(new), dtype, has_8_bit_kv)
        expect_close(f"attention over {sequences[:8]}", got, wanted, dtype)


def _run(
    layer: Layer, checked: TorchStep, plain: TorchStep, dtype: torch.dtype, is_rounded: bool
) -> tuple[Tensor, Tensor]:
    """Both steps' outputs for the same random inputs."""
    tokens, cache = len(plain.positions), layer.cache

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=plain.positions.device)

    def rounded(vectors: Tensor) -> Tensor:
        return round_kv(vectors.float(), FP8).to(dtype) if is_rounded else vectors

    if not isinstance(cache, LatentCache):
        query, key = (normal(tokens, heads, cache.key_dim) for heads in (layer.heads, cache.heads))
        value = normal(tokens, cache.heads, cache.value_dim)
        sinks = 3 + normal(layer.heads) if layer.has_sinks else None
        scoring = 1.3 * cache.key_dim**-0.5, sinks, layer.softcap
        wanted = plain.attend(LAYER, query, rounded(key), rounded(value), *scoring)
        return checked.attend(LAYER, query, key, value, *scoring), wanted

    selected = None
    if layer.top_k:  # whole numbers make the scores exact, and some of them tie
        query = normal(tokens, layer.index_heads, cache.index_dim).mul(3).round()
        key = normal(tokens, cache.index_dim).mul(3).round()
        weights = normal(tokens, layer.index_heads).mul(3).round().float()
        selected = plain.select(LAYER, query, rounded(key), weights, layer.top_k)
        got = checked.select(LAYER, query, key, weights, layer.top_k)
        _expect_same_positions(got, selected, 0.01 if is_rounded else 0)
    query = normal(tokens, layer.heads, _HEAD_DIM + cache.rope_dim)
    latent = normal(tokens, cache.latent_dim + cache.rope_dim)
    ups = normal(2, layer.heads, _HEAD_DIM, cache.latent_dim) * cache.latent_dim**-0.5
    rest = ups[0], ups[1], query.shape[2] ** -0.5, selected
    wanted = plain.attend_latent(LAYER, query, rounded(latent), *rest)
    return checked.attend_latent(LAYER, query, latent, *rest), wanted


def _expect_same_positions(got: Tensor, wanted: Tensor, other_share: float) -> None:
    """In any order. Where scores are rounded, a few near the last place may change sides."""
    if not torch.equal(got < 0, wanted < 0):
        raise CheckError("the indexer: a token has more or fewer positions than in the reference")
    ordered = wanted.sort().values
    places = torch.searchsorted(ordered, got.contiguous()).clamp_max(got.shape[1] - 1)
    others, count = int((ordered.gather(1, places) != got).sum()), int((wanted >= 0).sum())
    if others > other_share * count:
        raise CheckError(f"the indexer: {others:,} of {count:,} positions are not the reference's")


def check_recurrence(card: Card, dtype: torch.dtype, name: str, heads: int, dim: int) -> None:
    """Prompts, chunks and single tokens on the card, against whole sequences on the CPU."""
    steps = [(150, 1, 9, 0), (1, 1, 70, 3), (1, 4, 1, 1)]  # the tokens that each sequence brings
    lengths = [sum(counts) for counts in zip(*steps, strict=True)]
    torch.manual_seed(0)
    operation, inputs = _recurrence(name, sum(lengths), heads, dim, dtype)
    cache = StateCache(parts=2, conv_values=3 * heads * dim, state_values=heads * dim * dim // 2)
    options, device = server_options(dtype), card.device
    whole = MadeUpPool(cache, lengths, options, _CPU).step([range(n) for n in lengths])
    wanted = operation(whole, *inputs)
    pool, spans = MadeUpPool(cache, lengths, options, device), [range(0)] * len(lengths)
    for counts in steps:
        spans = [range(span.stop, span.stop + n) for span, n in zip(spans, counts, strict=True)]
        rows = [sum(lengths[:s]) + position for s, span in enumerate(spans) for position in span]
        got = operation(pool.step(spans, card), *(tensor[rows].to(device) for tensor in inputs))
        expect_close(f"{name} of {counts}", got.cpu().flatten(1), wanted[rows].flatten(1), dtype)


def _recurrence(
    name: str, tokens: int, heads: int, dim: int, dtype: torch.dtype
) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """A function of a step and of some tokens' inputs, and those inputs for all tokens."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape).to(dtype)

    if name == "convolution":
        weight, bias = normal(2, heads * dim, 4), normal(2, heads * dim)
        return (
            lambda step, x: step.convolve(LAYER, x, weight.to(x.device), bias.to(x.device)),
            [normal(tokens, 2, heads * dim)],
        )
    values, (query, key) = normal(tokens, heads, dim), normal(2, tokens, 2, dim)
    if name == "Mamba-2":
        rate, time_steps = -torch.rand(heads), F.softplus(torch.randn(tokens, heads) - 2)
        return (
            lambda step, x, dt, b, c: step.scan(LAYER, x, dt, rate.to(x.device), b, c),
            [values, time_steps, key, query],
        )
    decays = {"delta rule": (tokens, heads), "delta rule by channel": (tokens, heads, dim)}[name]
    return (
        lambda step, *inputs: step.delta_rule(LAYER, *inputs),
        [query, key, values, -0.1 * torch.rand(decays), normal(tokens, heads).sigmoid()],
    )
