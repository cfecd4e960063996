"""A checkpoint's RoPE settings, reduced to those that transformers builds a table from."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from splitserve.core.errors import StartupError, unsupported
from splitserve.models.config_keys import refuse_unless_neutral, require_positive

TRAINED = "original_max_position_embeddings"
_YARN_SCALES = ("attention_factor", "attn_factor", "mscale", "mscale_all_dim")
_NUMBERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", TRAINED, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", TRAINED, "beta_fast", "beta_slow", *_YARN_SCALES),
}
_GENERAL_NUMBERS = {"dynamic": ("factor",), "longrope": (TRAINED,), "proportional": ()}
_GENERAL_OPTIONS = {
    "longrope": ("short_factor", "long_factor", "factor", "attention_factor"),
    "proportional": ("factor", "partial_rotary_factor"),
}
GENERAL_TYPES = _NUMBERS | _GENERAL_NUMBERS  # those that the general path serves
_OLD_NAMES = {"longrope": "su"}  # as the first Phi-3 checkpoints have it
# What YaRN works out, or has a default for. A 0 turns the last four off.
_YARN_OPTIONAL = ("factor", "attention_factor", "attn_factor")
_YARN_SWITCHES = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
# `finetuned` matters only to dynamic YaRN, and M-RoPE is plain RoPE where there is only text.
_HARMLESS = (TRAINED, "max_position_embeddings", "finetuned", "mrope_section", "mrope_interleaved")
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
    if stored.get("rope_scaling"):
        refuse_overridden(stored.get("rope_parameters") or {}, rope)
    if kind in ("llama3", "yarn") and TRAINED in stored:
        rope[TRAINED] = stored[TRAINED]  # transformers does this only as it builds the model
    return checked_rope(rope, config["max_position_embeddings"])


def checked_rope(
    rope: dict[str, Any], max_positions: int, also_read: Collection[str] = ()
) -> dict[str, Any]:
    """`also_read` has the keys that the model's own code honours."""
    kind = rope["rope_type"]
    if rope.get("type") not in (None, kind, "mrope", _OLD_NAMES.get(kind)):
        raise StartupError(f"rope_type is {kind!r} but type is {rope['type']!r}; remove one")
    _refuse_other_keys(kind, {k: v for k, v in rope.items() if k not in also_read})
    for key in ("rope_theta", *GENERAL_TYPES[kind]):
        is_unset = rope.get(key) is None or (key in _YARN_SWITCHES and rope[key] == 0)
        if not (kind == "yarn" and is_unset and key in _YARN_OPTIONAL + _YARN_SWITCHES):
            require_positive(key, rope.get(key))
    if kind == "llama3" and rope["high_freq_factor"] < rope["low_freq_factor"]:
        raise unsupported("high_freq_factor", rope["high_freq_factor"], "low_freq_factor or more")
    return _with_yarn_scale(rope, max_positions) if kind == "yarn" else rope


def scaled_limit(max_positions: int, rope: Mapping[str, Any]) -> int:
    """The longest sequence that a model's RoPE is meant for."""
    if rope["rope_type"] == "linear":
        return int(max_positions * rope["factor"])
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        return max(max_positions, int(rope[TRAINED] * rope["factor"]))
    return max_positions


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
    trained = settings.get(TRAINED) or chunk
    if not (type(chunk) is type(local) is type(trained) is int and 0 <= local < chunk):
        raise unsupported(name, settings, "a chunk_size, and a smaller local_size")
    require_positive(f"{name}.{TRAINED}", trained)
    return min(chunk, 2 * (chunk - local), trained)


def refuse_overridden(parameters: Mapping[str, Any], rope: Mapping[str, Any]) -> None:
    """transformers drops all of `rope_parameters`, even its theta, if there is a `rope_scaling`."""
    for key, value in parameters.items():
        if value not in (rope.get(key), "default", None):
            raise StartupError(
                f"rope_scaling replaces rope_parameters, whose {key} {value!r} would be lost; "
                "put all the RoPE keys in rope_parameters, and remove rope_scaling"
            )


def _refuse_other_keys(kind: str, rope: Mapping[str, Any]) -> None:
    known: tuple[str, ...] = ("rope_type", "type", "rope_theta", *GENERAL_TYPES[kind])
    known += _GENERAL_OPTIONS.get(kind, ())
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
    factor = rope.get("factor") or max_positions / rope[TRAINED]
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
