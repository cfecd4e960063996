"""Refuses the keys of `config.json` that ask for arithmetic, and that the model's code never reads.

Sizes need no rule here: where one matters, the stored tensors have other shapes or names.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from splitserve.models.config_keys import Neutral, refuse_unless_neutral, switched_off
from splitserve.models.general.positions import rope_sections
from splitserve.models.general.skeleton import Skeleton

_MUST_BE_OFF = re.compile(
    r"soft_?cap|^(attn_res|activation_situ)_|_output_gate$|^(latent_moe_use_norm|use_gemma_norm)$"
    r"|^(routed_expert_hidden_size|sparse_attention_config|index_topk|use_sliding_window)$"
    r"|^use_cla$"
)
# What a family's code does without asking, or what its makers' own code ignores as well.
_FIXED: dict[str, Neutral] = {
    "cohere": {"position_embedding_type": ("rope_gptj",)},
    "cohere2": {"position_embedding_type": ("rope_gptj",)},
    "glm_moe_dsa": {"rope_interleave": (True,), "indexer_rope_interleave": (True,)},
    "deepseek_v32": {"rope_interleave": (True,), "indexer_rope_interleave": (False,)},
    "kimi_linear": {"mla_use_nope": (True,)},
    "mimo_v2_flash": {
        "add_full_attention_sink_bias": (False,),
        "add_swa_attention_sink_bias": (True,),
    },
    "qwen3_5": {"attn_output_gate": (True,)},
    "qwen3_5_moe": {"attn_output_gate": (True,)},
    "qwen3_next": {"attn_output_gate": (True,)},
}
_GEMMA_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
_HARMLESS = {"mimo_v2_flash": ("attention_chunk_size",)}  # it repeats the window


def refuse_ignored_keys(skeleton: Skeleton, stored: Mapping[str, Any]) -> None:
    text = skeleton.text_config
    family = text.model_type.removesuffix("_text")
    read = {*skeleton.words, *text.attribute_map, *_HARMLESS.get(family, ())}
    ignored = {key: value for key, value in stored.items() if key not in read}
    neutral: Neutral = {
        **switched_off(ignored),
        **{key: (False,) for key in ignored if _MUST_BE_OFF.search(key)},
        **_as_built(skeleton, {part for name in skeleton.tensors() for part in name.split(".")}),
        **_FIXED.get(family, {}),
    }
    # Gemma 3 declares both caps. It never applies the first, nor with a vision tower the second.
    if family == "gemma3":
        for key in _GEMMA_CAPS[: 2 if skeleton.is_multimodal else 1]:
            ignored[key], neutral[key] = stored.get(key), (False,)
    if isinstance(kinds := ignored.get("layer_types"), list):
        neutral["layer_types"] = (["full_attention"] * len(kinds),)
    for key, value in ignored.items():
        if key in neutral:
            refuse_unless_neutral(key, value, neutral[key])


def _as_built(skeleton: Skeleton, names: Collection[str]) -> Neutral:
    """The values that describe what the model does anyway. `names` are its modules and tensors."""
    text, words = skeleton.text_config, skeleton.words
    has_qk_norm = any(re.fullmatch(r"(q|qk|query)_(layer)?norm", name) for name in names)
    thetas = tuple(section.get("rope_theta") for section in rope_sections(text).values())
    frequencies = (t for name, t in skeleton.tensors().items() if name.endswith("inv_freq"))
    neutral: Neutral = {
        **dict.fromkeys(("qk_layernorm", "qk_norm", "use_qk_norm"), (has_qk_norm,)),
        **dict.fromkeys(("rope_local_base_freq", "rotary_base", "rotary_emb_base"), thetas),
        "swa_rope_theta": (rope_sections(text).get("sliding_attention", {}).get("rope_theta"),),
        "rotary_dim": tuple({2 * len(each) for each in frequencies}),
        "use_rotary_pos_emb": (bool(thetas),),
        "position_embedding_type": ("rope", "rotary") if thetas else ("absolute", "nope"),
    }
    if skeleton.experts:
        has_bias = "e_score_correction_bias" in words or any("expert_bias" in n for n in names)
        scores = tuple(name for name in ("sigmoid", "softmax") if name in words)
        neutral |= {
            **dict.fromkeys(("score_function", "scoring_func"), scores),
            **dict.fromkeys(("n_group", "routed_scaling_factor", "topk_group"), (1,)),
            "topk_method": ("noaux_tc",) if has_bias else ("greedy",),
            "norm_topk_prob": (True,),
        }
    return neutral
