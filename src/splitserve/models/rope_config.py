"""A checkpoint's RoPE settings, reduced to those that transformers builds a table from."""

import math
from collections.abc import Mapping
from typing import Any

from splitserve.core.errors import StartupError, unsupported
from splitserve.models.config_keys import refuse_unless_neutral, require_positive

_TRAINED = "original_max_position_embeddings"
_YARN_SCALES = ("attention_factor", "attn_factor", "mscale", "mscale_all_dim")
_NUMBERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", _TRAINED, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _TRAINED, "beta_fast", "beta_slow", *_YARN_SCALES),
}
# What YaRN works out, or has a default for. A 0 turns the last four off.
_YARN_OPTIONAL = ("factor", "attention_factor", "attn_factor")
_YARN_SWITCHES = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
# `finetuned` matters only to dynamic YaRN, and M-RoPE is plain RoPE where there is only text.
_HARMLESS = (_TRAINED, "max_position_embeddings", "finetuned", "mrope_section", "mrope_interleaved")
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "apply_yarn_scaling": (True,),
    "attention_factor": (1,),
    "attn_factor": (1,),
    "extrapolation_factor": (1,),
    "factor": (1,),
    "llama_4_scaling_beta": (0,),
    "partial_rotary_factor": (1,),
    "truncate": (True, False),
}


def read_rope(stored: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """From `config.json` as it is stored, and as transformers completed it.

    The result is part of the fingerprint, so a key that changes nothing stays as it was written.
    """
    rope = dict(config["rope_parameters"])
    kind = rope.get("rope_type")
    if not isinstance(kind, str) or kind not in _NUMBERS:
        raise unsupported("rope_type", kind, ", ".join(_NUMBERS))
    if rope.get("type") not in (None, kind, "mrope"):
        raise StartupError(f"rope_type is {kind!r} but type is {rope['type']!r}; remove one")
    if stored.get("rope_scaling"):
        _refuse_overridden(stored.get("rope_parameters") or {}, rope)
    if kind in ("llama3", "yarn") and _TRAINED in stored:
        rope[_TRAINED] = stored[_TRAINED]  # transformers does this only as it builds the model
    _refuse_other_keys(kind, rope)
    for key in ("rope_theta", *_NUMBERS[kind]):
        is_unset = rope.get(key) is None or (key in _YARN_SWITCHES and rope[key] == 0)
        if not (kind == "yarn" and is_unset and key in _YARN_OPTIONAL + _YARN_SWITCHES):
            require_positive(key, rope.get(key))
    if kind == "llama3" and rope["high_freq_factor"] < rope["low_freq_factor"]:
        raise unsupported("high_freq_factor", rope["high_freq_factor"], "low_freq_factor or more")
    return _with_yarn_scale(rope, config["max_position_embeddings"]) if kind == "yarn" else rope


def dual_chunk_limit(stored: Mapping[str, Any]) -> int | None:
    """The longest sequence in which Qwen's dual chunk attention is ordinary attention.

    Past it, distances are cut to `chunk_size` and the scores are scaled by the sequence's length.
    """
    name = "dual_chunk_attention_config"
    if not (settings := stored.get(name)):
        return None
    if not isinstance(settings, dict):
        raise unsupported(name, settings, "a JSON object")
    chunk, local = settings.get("chunk_size"), settings.get("local_size")
    trained = settings.get(_TRAINED) or chunk
    if not (type(chunk) is type(local) is type(trained) is int and 0 <= local < chunk):
        raise unsupported(name, settings, "a chunk_size, and a smaller local_size")
    require_positive(f"{name}.{_TRAINED}", trained)
    return min(chunk, 2 * (chunk - local), trained)


def _refuse_overridden(parameters: Mapping[str, Any], rope: Mapping[str, Any]) -> None:
    """transformers drops all of `rope_parameters`, even its theta, if there is a `rope_scaling`."""
    for key, value in parameters.items():
        if value not in (rope.get(key), "default", None):
            raise StartupError(
                f"rope_scaling replaces rope_parameters, whose {key} {value!r} would be lost; "
                "put all the RoPE keys in rope_parameters, and remove rope_scaling"
            )


def _refuse_other_keys(kind: str, rope: Mapping[str, Any]) -> None:
    known = ("rope_type", "type", "rope_theta", *_NUMBERS[kind])
    for key, value in rope.items():
        if value is None or key in known or key in _HARMLESS:
            continue
        if key not in _NEUTRAL:
            raise unsupported("the RoPE key", key, f"{', '.join(known[2:])} for rope_type {kind}")
        refuse_unless_neutral(f"with rope_type {kind}, {key}", value, _NEUTRAL[key])


def _with_yarn_scale(rope: dict[str, Any], max_positions: int) -> dict[str, Any]:
    """`attn_factor` multiplies YaRN's scale, as in its authors' code and in vLLM.

    transformers ignores it, and knows only `attention_factor`, which replaces that scale.
    """
    factor = rope.get("factor") or max_positions / rope[_TRAINED]
    growth = 0.1 * math.log(max(factor, 1))
    mscale, all_dim = rope.get("mscale"), rope.get("mscale_all_dim")
    given = rope.get("attention_factor")
    if mscale and all_dim:
        scale = (1 + mscale * growth) / (1 + all_dim * growth)
    elif given is None and (all_dim or mscale not in (None, 1)):
        key = "mscale_all_dim" if all_dim else "mscale"
        raise unsupported(key, rope[key], "mscale and mscale_all_dim together, both above 0")
    else:
        scale = 1 + growth
    if rope.get("attn_factor") in (None, 1):
        return rope
    scale *= rope["attn_factor"]
    if given is None:
        return {k: v for k, v in rope.items() if k != "attn_factor"} | {"attention_factor": scale}
    if not math.isclose(given, scale, rel_tol=1e-4):
        raise StartupError(
            f"attn_factor {rope['attn_factor']} makes YaRN's scale {scale:.4f}, "
            f"but attention_factor is {given}; remove one"
        )
    return rope
