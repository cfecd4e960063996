"""What is known of a model on the general path before its weights are read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from splitserve.core.cache_layout import CacheLayout
from splitserve.core.errors import StartupError
from splitserve.models.cache_plan import AttentionCache, CachePlan, LayerCache, plan_cache
from splitserve.models.quantisation import Quantisation


class AttentionLayer(NamedTuple):
    """A module of transformers' that calls the attention function."""

    heads: int
    cache: AttentionCache
    owner: str  # the layer whose K and V it reads: itself, or an earlier one as in Gemma 4


class WeightCount(NamedTuple):
    module: str
    weights: int
    is_linear: bool  # and so may be quantised
    is_split: bool  # between ranks


class ContextLimits(NamedTuple):
    default: int
    most: int  # more than the default only with LongRoPE, which then takes its long factors
    cause: str = ""


@dataclass(frozen=True, kw_only=True)
class GeneralSpec:
    model_type: str
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    dtype: str  # of the stored weights
    quantisation: Quantisation | None
    tied_embeddings: bool
    body_weights: int  # of the linear layers that one token passes through, without the head
    expert_counts: tuple[int, int, int] | None  # experts, those a token picks, all their weights
    rank_counts: list[int]
    limits: ContextLimits
    stored: Mapping[str, Any] = field(repr=False)  # config.json
    caches: Mapping[str, LayerCache] = field(repr=False)  # by module, as are the next two
    attention: Mapping[str, AttentionLayer] = field(repr=False)
    mlps: frozenset[str] = field(repr=False)  # those that can be split by width
    counts: tuple[WeightCount, ...] = field(repr=False)
    arithmetic: Mapping[str, str] = field(repr=False)  # what changes KV, beside the weights

    @property
    def weights(self) -> int:
        """The number of weights, without the norms and biases."""
        return sum(count.weights for count in self.counts)

    def weight_bytes(self, value_bytes: int, ranks: int = 1) -> int:
        """An estimate for the first rank, which holds the most."""
        total = 0.0
        for module, weights, is_linear, is_split in self.counts:
            each: float = value_bytes
            if is_linear and self.quantisation:
                each = self.quantisation.module_weight_bytes(module, value_bytes)
            total += weights * each / (ranks if is_split else 1)
        return round(total)

    def cache_plan(self, block_size: int, value_bytes: int, ranks: int = 1) -> CachePlan:
        return plan_cache(self.caches, block_size, value_bytes, ranks)

    def cache_layout(self, block_size: int, value_bytes: int, ranks: int = 1) -> CacheLayout:
        return self.cache_plan(block_size, value_bytes, ranks).layout

    def check_ranks(self, ranks: int) -> None:
        if ranks not in self.rank_counts:
            sizes = ", ".join(map(str, self.rank_counts))
            raise StartupError(
                f"a tensor-parallel size of {ranks} does not divide the model; these do: {sizes}"
            )

    def context_tokens(self, max_model_len: int | None) -> int:
        """The longest sequence to serve, given what the operator asked for."""
        default, most, cause = self.limits
        if (tokens := max_model_len or default) > most:
            raise StartupError(f"max_model_len is {tokens:,}; the model's limit is {most:,}{cause}")
        return tokens

    def has_long_rope(self, context_tokens: int) -> bool:
        return context_tokens > self.limits.default

    def fingerprint(self, context_tokens: int) -> dict[str, str]:
        long = " with its long factors" if self.has_long_rope(context_tokens) else ""
        return {
            **self.arithmetic,
            "rope": self.arithmetic["rope"] + long,
            "quantization": self.quantisation.fingerprint if self.quantisation else "none",
        }
