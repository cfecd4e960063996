"""Refuses the keys of `config.json` that ask for arithmetic which the engine does not have.

transformers skips a key that a family does not define. A checkpoint that has one was made for
other code, such as vLLM's or its makers' own, and would load and then answer wrongly.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from splitserve.core.errors import unsupported

Neutral = dict[str, tuple[object, ...]]  # for each key, the values that change nothing

_MUST_BE_OFF = (
    # attention
    *("attention_chunk_size", "attention_sinks", "attn_temperature_tuning", "clip_qkv"),
    *("interleaved_sliding_window", "kv_lora_rank", "llama_4_scaling", "num_kv_shared_layers"),
    *("sliding_window_pattern", "use_bidirectional_attention", "use_dynamic_ntk", "use_logn_attn"),
    # soft caps
    *("attn_logit_softcapping", "final_logit_softcapping", "logits_soft_cap", "swiglu_limit"),
    # the layers
    *("apply_residual_connection_post_layernorm", "mlp_bias", "parallel_attn", "per_layer_config"),
    *("scale_embedding", "use_parallel_residual"),
    "quantization",  # MLX's
)
# Not MiniCPM's scale_emb and the like: converting it to Llama folds them into the weights.
_MUST_BE_ONE = (
    *("embedding_multiplier", "key_multiplier", "lm_head_multiplier", "logit_scale"),
    *("logits_scaling", "residual_multiplier"),
    *("rope_pct", "rope_ratio", "rope_scaling_factor", "rotary_pct", "rotary_percent"),
)
_POSITION_KEY = re.compile(r"(^|_)(m?rope|nope|rotary|yarn|alibi)(_|$)")
_POSITION_KEYS_READ = (
    *("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor"),
    "ignore_keys_at_rope_validation",  # some releases of transformers saved this attribute
)


def refuse_other_arithmetic(
    config: Mapping[str, Any], head_dim: int, has_qk_norm: bool, routing: Neutral
) -> None:
    """`config` is as transformers completed it. `routing` is empty for a model without experts."""
    theta = config["rope_parameters"]["rope_theta"]
    neutral: Neutral = {
        **switched_off(config),
        **dict.fromkeys(("hidden_act", "hidden_activation"), ("silu", "swish")),
        **dict.fromkeys(("qk_layernorm", "qk_norm", "use_qk_norm"), (has_qk_norm,)),
        **dict.fromkeys(("query_pre_attn_scalar", "rotary_dim"), (head_dim,)),
        **dict.fromkeys(("rope_local_base_freq", "rotary_base", "rotary_emb_base"), (theta,)),
        "attention_multiplier": (head_dim**-0.5,),
        "no_rope_layers": ([1] * config["num_hidden_layers"], []),
        "position_embedding_type": ("rope", "rotary"),
        **routing,
    }
    for key, value in config.items():
        if key in neutral:
            refuse_unless_neutral(key, value, neutral[key])


def switched_off(keys: Iterable[str]) -> Neutral:
    """The values that ask for nothing, of the keys whose meaning is the same in every family."""
    positional = (key for key in keys if _POSITION_KEY.search(key))
    return {
        **{key: (False,) for key in positional if key not in _POSITION_KEYS_READ},
        **dict.fromkeys(_MUST_BE_OFF, (False,)),
        **dict.fromkeys(_MUST_BE_ONE, (1,)),
        **dict.fromkeys(("is_causal", "rope_is_neox_style", "use_rope"), (True,)),
        "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
    }


def softmax_routing(is_normalised: bool) -> Neutral:
    """The best experts by a softmax over all of them, with none that every token passes."""
    shared = ("n_shared_experts", "num_shared_experts", "shared_expert_intermediate_size")
    return {
        **dict.fromkeys(shared, (0,)),
        **dict.fromkeys(("n_group", "routed_scaling_factor", "topk_group"), (1,)),
        **dict.fromkeys(("score_function", "scoring_func"), ("softmax",)),
        "norm_topk_prob": (is_normalised,),
        "router_logit_softcapping": (False,),
        "topk_method": ("greedy",),
    }


def refuse_unless_neutral(key: str, value: object, neutral: tuple[object, ...]) -> None:
    if value is None or value in neutral or (not value and neutral == (False,)):
        return
    names = (choice if isinstance(choice, str) else json.dumps(choice) for choice in neutral)
    raise unsupported(key, value, ", ".join(names))


def require_positive(key: str, value: object) -> None:
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0 < value < math.inf):
        raise unsupported(key, value, "a number above 0")
