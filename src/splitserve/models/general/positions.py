"""A general model's RoPE, and how long its sequences may be.

transformers picks the frequencies of `dynamic` and `longrope` by the largest position in the batch.
A token's KV must not depend on its batch, so a worker keeps to one choice.
"""

from collections.abc import Collection, Mapping
from typing import Any

from splitserve.core.errors import StartupError, unsupported
from splitserve.models.general.configuration import configuration_words
from splitserve.models.general.spec import ContextLimits
from splitserve.models.rope_config import (
    GENERAL_TYPES,
    TRAINED,
    checked_rope,
    dual_chunk_limit,
    refuse_overridden,
    scaled_limit,
)

_LONG_FOR_SHORT = {"short_factor": "long_factor", "short_mscale": "long_mscale"}
# Hunyuan's `alpha` fixes the frequencies, and its makers' code then ignores these as well.
_UNUSED_WITH_ALPHA = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")


def rope_sections(text: Any) -> dict[str, dict[str, Any]]:
    """The configuration's own, by layer type, or under "" where all layers have the same."""
    rope = getattr(text, "rope_parameters", None) or {}
    nested = {name: section for name, section in rope.items() if isinstance(section, dict)}
    return nested or ({"": rope} if rope else {})


def settle_rope(text: Any, stored: Mapping[str, Any], words: Collection[str]) -> None:
    """Refuses what the model's code would ignore, but applies YaRN's `attn_factor` for it."""
    if not (sections := rope_sections(text)) or "inv_freq" not in words:
        return
    for section in sections.values():
        kind = section.get("rope_type")
        if not isinstance(kind, str) or not (kind in GENERAL_TYPES or kind in words):
            raise unsupported("rope_type", kind, ", ".join(GENERAL_TYPES))
        if kind in ("llama3", "yarn", "longrope") and TRAINED in stored and "" in sections:
            section[TRAINED] = stored[TRAINED]  # transformers does this only as it builds the model
        if kind == "dynamic" and section.get("alpha") and "ntk_alpha" in words:
            words = {*words, *_UNUSED_WITH_ALPHA}
        if kind != "default" and "partial_rotary_factor" in configuration_words(text):
            words = {*words, "partial_rotary_factor"}  # transformers' shared RoPE code reads it
        if kind in GENERAL_TYPES:
            section.update(checked_rope(section, _max_positions(text), words))
    if stored.get("rope_scaling") and "" in sections:
        refuse_overridden(stored.get("rope_parameters") or {}, sections[""])
    for key in ("rope_theta", "partial_rotary_factor"):
        used = [section.get(key, 1) for section in sections.values()]
        if (
            isinstance(stored.get(key), int | float)
            and stored[key] not in used
            and "" not in sections
        ):
            raise StartupError(f"{key} is {stored[key]}, but transformers would use {used}")


def take_long_factors(text: Any) -> None:
    """For every position, as vLLM does when `max_model_len` is past the trained length."""
    for section in rope_sections(text).values():
        section.update({k: section[long] for k, long in _LONG_FOR_SHORT.items() if long in section})


def context_limits(text: Any, stored: Mapping[str, Any]) -> ContextLimits:
    limit, sections, cause = _max_positions(text), rope_sections(text), ""
    if "" in sections:  # those with a section for each layer type state the scaled length
        limit = scaled_limit(limit, sections[""])
    if any(section.get("rope_type") == "dynamic" for section in sections.values()):
        cause = " (past it, dynamic RoPE would change the KV of earlier tokens)"
    if (chunked := dual_chunk_limit(stored)) and chunked < limit:
        limit = chunked
        cause = " (more would need its dual_chunk_attention_config, which is not supported)"
    short = [s[TRAINED] for s in sections.values() if s.get("rope_type") == "longrope"]
    return ContextLimits(min([limit, *short]), limit, cause)


def _max_positions(text: Any) -> int:
    limit = getattr(text, "max_position_embeddings", None)
    if type(limit) is not int or limit < 1:
        raise unsupported("max_position_embeddings", limit, "a number above 0")
    return limit
