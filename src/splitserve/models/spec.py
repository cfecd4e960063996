"""A checkpoint's architecture, reduced to what the engine runs exactly."""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from splitserve.core.cache_layout import CacheLayout
from splitserve.core.errors import StartupError, unsupported
from splitserve.core.model_files import read_json
from splitserve.models.cache_plan import KV_SCALE_BYTES, AttentionCache, plan_cache
from splitserve.models.config_keys import refuse_other_arithmetic, require_positive, softmax_routing
from splitserve.models.families import FAMILIES, ExpertLayout, find_family
from splitserve.models.quantisation import GROUP_STEP, Quantisation
from splitserve.models.quantisation_config import read_quantisation
from splitserve.models.rope_config import dual_chunk_limit, read_rope, scaled_limit

_POSITIVE = (
    *("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
)
_REORDERED = (
    "it was quantised in activation order (desc_act, actorder), which scatters each group's "
    "inputs; use one that was quantised without it"
)


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    experts: int
    per_token: int
    width: int  # an expert's intermediate size
    is_normalised: bool = True  # the picked experts' shares are scaled to sum to 1
    dense_layers: frozenset[int] = frozenset()  # which have a plain MLP
    module: str = "mlp"  # this and an expert's gate, up and down, as the checkpoint names them
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    rope: Mapping[str, Any]  # transformers' `rope_parameters`
    dual_chunk_limit: int | None = None  # longer sequences would need dual chunk attention
    tied_embeddings: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    sliding_window: int | None = None  # the tokens that a query sees, itself included
    full_layers: frozenset[int] = frozenset()  # which see every token all the same
    mixture: MoeConfig | None = None
    quantisation: Quantisation | None = None
    dtype: str = field(default="bfloat16", compare=False)  # of the stored weights

    @property
    def kv_values_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim

    def kv_token_bytes(self, value_bytes: int) -> int:
        row_bytes = self.head_dim * value_bytes + (KV_SCALE_BYTES if value_bytes == 1 else 0)
        return self.layers * 2 * self.kv_heads * row_bytes

    def cache_layout(self, block_size: int, value_bytes: int, ranks: int = 1) -> CacheLayout:
        """The tuned kernels take one table, so only a window that all layers have frees blocks."""
        window = 0 if self.full_layers else self.sliding_window or 0
        dim = self.head_dim
        cache = AttentionCache(heads=self.kv_heads, key_dim=dim, value_dim=dim, window=window)
        layers = {str(layer): cache for layer in range(self.layers)}
        return plan_cache(layers, block_size, value_bytes, ranks).layout

    @property
    def body_weights(self) -> int:
        """The weights of the linear layers that one token passes through, without the head."""
        return self._layer_weights(self.mixture.per_token if self.mixture else 0)

    @property
    def weights(self) -> int:
        """The number of weights, without the norms and biases."""
        tables = (1 if self.tied_embeddings else 2) * self.vocab_size * self.hidden_size
        return self._layer_weights(self.mixture.experts if self.mixture else 0) + tables

    def window(self, layer: int) -> int | None:
        return None if layer in self.full_layers else self.sliding_window

    def has_experts(self, layer: int) -> bool:
        return self.mixture is not None and layer not in self.mixture.dense_layers

    @property
    def rank_counts(self) -> list[int]:
        """The tensor-parallel sizes that divide the model."""
        return [ranks for ranks in range(1, self.heads + 1) if self._divides(ranks)]

    def check_ranks(self, ranks: int) -> None:
        if ranks not in self.rank_counts:
            sizes = ", ".join(map(str, self.rank_counts))
            if self.quantisation and self.quantisation.is_reordered:
                sizes += f" ({_REORDERED})"
            elif dataclasses.replace(self, quantisation=None)._divides(ranks):
                sizes += f" (a rank's share of quantised inputs is a multiple of {GROUP_STEP})"
            raise StartupError(
                f"a tensor-parallel size of {ranks} does not divide the model; these do: {sizes}"
            )

    def per_rank(self, ranks: int) -> "ModelSpec":
        """The heads and the MLP width of one of so many ranks. `mixture` stays the model's."""
        self.check_ranks(ranks)
        return dataclasses.replace(
            self,
            heads=self.heads // ranks,
            kv_heads=max(self.kv_heads // ranks, 1),
            intermediate_size=self.intermediate_size // ranks,
        )

    def context_tokens(self, max_model_len: int | None) -> int:
        """The longest sequence to serve, given what the operator asked for."""
        limit = scaled_limit(self.max_positions, self.rope)
        cause = ""
        if self.dual_chunk_limit and self.dual_chunk_limit < limit:
            limit = self.dual_chunk_limit
            cause = " (more would need its dual_chunk_attention_config, which is not supported)"
        tokens = max_model_len or limit
        if tokens > limit:
            raise StartupError(
                f"max_model_len is {tokens:,}; the model's limit is {limit:,}{cause}"
            )
        return tokens

    def _layer_weights(self, experts: int) -> int:
        """The layers' weights, counting so many experts in each layer that has them."""
        widths = self.layers * 2 * (self.heads + self.kv_heads) * self.head_dim
        for layer in range(self.layers):
            if self.mixture and self.has_experts(layer):
                widths += self.mixture.experts + 3 * experts * self.mixture.width
            else:
                widths += 3 * self.intermediate_size
        return self.hidden_size * widths

    def _divides(self, ranks: int) -> bool:
        if self.heads % ranks or (self.kv_heads % ranks and ranks % self.kv_heads):
            return False
        if self.mixture and self.mixture.experts % ranks:
            return False
        cut = [self.heads * self.head_dim]  # the widths of the inputs that ranks split
        if not all(map(self.has_experts, range(self.layers))):
            cut.append(self.intermediate_size)
        if ranks > 1 and self.quantisation and self.quantisation.is_reordered:
            return False
        is_grouped = ranks > 1 and self.quantisation and self.quantisation.group
        step = ranks * GROUP_STEP if is_grouped else ranks
        return all(width % step == 0 for width in cut)


def load_spec(folder: Path, quantization: str = "none") -> ModelSpec:
    """Read `config.json`, refusing by name whatever the engine would not run exactly."""
    return read_spec(read_json(folder / "config.json"), folder, quantization)


def read_spec(stored: dict[str, Any], folder: Path, quantization: str = "none") -> ModelSpec:
    model_type = find_family(stored)
    family = FAMILIES[model_type]
    quantisation = read_quantisation(stored, quantization, folder)
    if quantisation and not quantisation.has_tuned_kernels:
        raise StartupError("the tuned kernels do not run FP4 weights")
    config = _with_defaults(model_type, stored, folder)
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    _refuse_impossible_numbers(config, head_dim)
    rope = read_rope(stored, config)
    window, full_layers = _read_windows(model_type, config)
    mixture = _read_experts(family.experts, config) if family.experts else None
    routing = softmax_routing(mixture.is_normalised) if mixture else {}
    refuse_other_arithmetic(config, head_dim, family.qk_norm, routing)
    if mixture and quantisation and quantisation.is_reordered:
        raise StartupError(f"experts are not supported in this checkpoint: {_REORDERED}")
    attention_bias = family.reads_attention_bias and config["attention_bias"]
    return ModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config["num_key_value_heads"],
        head_dim=head_dim,
        norm_eps=config["rms_norm_eps"],
        max_positions=config["max_position_embeddings"],
        rope=rope,
        dual_chunk_limit=dual_chunk_limit(stored),
        tied_embeddings=config["tie_word_embeddings"],
        qkv_bias=attention_bias or family.qkv_bias,
        out_bias=attention_bias,
        qk_norm=family.qk_norm,
        sliding_window=window,
        full_layers=full_layers,
        mixture=mixture,
        quantisation=quantisation,
        dtype=config.get("dtype") or "float32",
    )


def _with_defaults(model_type: str, stored: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The configuration as transformers completes it."""
    from transformers import AutoConfig  # takes seconds to import

    for key in _POSITIVE:  # before transformers divides by them
        if isinstance(stored.get(key), int):
            require_positive(key, stored[key])
    given = {key: stored[key] for key in stored if key not in ("model_type", "quantization_config")}
    try:  # it writes to the RoPE sections that it is given
        return dict(AutoConfig.for_model(model_type, **copy.deepcopy(given)).to_dict())
    except Exception as error:
        cause = " ".join(str(error).split())
        raise StartupError(f"{folder / 'config.json'} is not valid: {cause}") from error


def _read_windows(model_type: str, config: Mapping[str, Any]) -> tuple[int | None, frozenset[int]]:
    """The sliding window, and the layers that it does not apply to."""
    sliding_layers = FAMILIES[model_type].sliding_layers
    window = None if sliding_layers == "none" else config["sliding_window"]
    kinds = ["sliding_attention" if window is not None else "full_attention"]
    listed = config.get("layer_types")
    if sliding_layers == "listed":
        kinds = config["layer_types"]
    elif listed and any(kind != kinds[0] for kind in listed):
        raise unsupported("layer_types", listed, f"{kinds[0]} in every layer of this {model_type}")
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise unsupported("layer_types", min(unknown), "full_attention, sliding_attention")
    if "sliding_attention" not in kinds:
        return None, frozenset()
    if window is None or window < 1:
        raise unsupported("sliding_window", window, "1 or more, where layers are sliding")
    return window, frozenset(i for i, kind in enumerate(kinds) if kind == "full_attention")


def _read_experts(layout: ExpertLayout, config: Mapping[str, Any]) -> MoeConfig | None:
    experts = config["num_local_experts"]
    per_token = config["num_experts_per_tok"]
    if experts and not 1 <= per_token <= experts:
        raise unsupported("num_experts_per_tok", per_token, f"1 to {experts}")
    dense = frozenset[int]()
    if layout.has_dense_layers:
        if (step := config["decoder_sparse_step"]) < 1:
            raise unsupported("decoder_sparse_step", step, "1 or more")
        layers = range(config["num_hidden_layers"])
        dense = frozenset(i for i in layers if i in config["mlp_only_layers"] or (i + 1) % step)
        if not experts or len(dense) == len(layers):
            return None
    return MoeConfig(
        experts=experts,
        per_token=per_token,
        width=config[layout.width_key],
        is_normalised=config["norm_topk_prob"] if layout.reads_norm_topk_prob else True,
        dense_layers=dense,
        module=layout.module,
        projections=layout.projections,
    )


def _refuse_impossible_numbers(config: Mapping[str, Any], head_dim: int) -> None:
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    if type(kv_heads) is not int or heads % kv_heads:
        raise unsupported("num_key_value_heads", kv_heads, f"a divisor of the {heads} heads")
    if type(head_dim) is not int or head_dim < 2 or head_dim % 2:
        raise unsupported("head_dim", head_dim, "an even number above 0")
    require_positive("rms_norm_eps", config["rms_norm_eps"])
