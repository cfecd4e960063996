"""An EAGLE-3 head's configuration, as EAGLE, SpecForge, ModelOpt and speculators write it."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from splitserve.core.errors import StartupError, unsupported
from splitserve.core.model_files import read_json
from splitserve.models.description import Described
from splitserve.models.heads.tensors import HeadTensors, refuse_unknown_tokens
from splitserve.models.spec import ModelSpec, read_spec

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_PADDING = 0.01  # by which the sizes of one vocabulary may differ


@dataclass(frozen=True, kw_only=True)
class Eagle3Spec(ModelSpec):
    """One decoder layer, whose attention reads a token and a hidden state side by side."""

    target_layers: tuple[int, ...]  # the target's `kept_layers`
    target_width: int  # of those hidden states together
    token_ids: tuple[int, ...] = dataclasses.field(repr=False)  # those that it can guess
    norm_before_residual: bool = False
    norm_output: bool = False  # whether its next step reads its hidden state after the last norm


def read_eagle3_spec(folder: Path, target: Described, tensors: HeadTensors) -> Eagle3Spec:
    stored = read_json(folder / "config.json")
    section = _section(stored, "eagle_config")
    keys = stored | section
    for key in ("use_aux_hidden_state", "use_input_layernorm_in_first_layer"):
        if not keys.get(key, True):
            raise unsupported(key, False, "true, as in EAGLE-3")
    spec = _read_layer(_section(stored, "transformer_layer_config") or stored, folder)
    if spec.layers != 1:
        raise unsupported("num_hidden_layers", spec.layers, "1, in an EAGLE-3 head")
    if spec.mixture or spec.quantisation:
        raise StartupError("an EAGLE-3 head must have no experts, and must not be quantised")
    made_for = keys.get("target_hidden_size") or spec.hidden_size, spec.vocab_size
    is_padded_alike = abs(spec.vocab_size - target.vocab_size) <= _PADDING * target.vocab_size
    if made_for[0] != target.hidden_size or not is_padded_alike:
        raise StartupError(
            f"the head is for a model whose hidden_size and vocab_size are {made_for}, and this "
            f"model's are {target.hidden_size, target.vocab_size}"
        )
    draft_vocab_size = keys.get("draft_vocab_size") or spec.vocab_size
    if type(draft_vocab_size) is not int or not 0 < draft_vocab_size <= spec.vocab_size:
        raise unsupported("draft_vocab_size", draft_vocab_size, f"1 to {spec.vocab_size:,}")
    layers = _target_layers(stored, section, target.layers)
    if spec.vocab_size != target.vocab_size and "model.embed_tokens.weight" in tensors:
        table = tensors("model.embed_tokens.weight", spec.vocab_size, spec.hidden_size)
        missing = target.vocab_size - len(table)
        tensors.add("model.embed_tokens.weight", F.pad(table, (0, 0, 0, missing)))
    return Eagle3Spec(
        **vars(dataclasses.replace(spec, vocab_size=target.vocab_size)),
        target_layers=layers,
        target_width=len(layers) * target.hidden_size,
        token_ids=_token_ids(tensors, draft_vocab_size, target.vocab_size),
        norm_before_residual=bool(keys.get("norm_before_residual")),
        norm_output=bool(keys.get("norm_output") or keys.get("return_hidden_post_norm")),
    )


def _read_layer(stored: dict[str, Any], folder: Path) -> ModelSpec:
    """Heads call themselves Llama, but may have a window, and any number of attention heads."""
    layer = stored | {"architectures": None}
    kinds, uses_window = layer.pop("layer_types", None), layer.pop("use_sliding_window", False)
    slides = uses_window or kinds == ["sliding_attention"]
    heads, width = layer.get("num_attention_heads"), layer.get("hidden_size")
    if layer.get("head_dim") and type(heads) is int and type(width) is int and heads > 0:
        layer["hidden_size"] = width + -width % heads
    spec = read_spec(layer, folder)
    window = layer.get("sliding_window") if slides else spec.sliding_window
    if window is not None and not (type(window) is int and window > 0):
        raise unsupported("sliding_window", window, "1 or more")
    return dataclasses.replace(spec, hidden_size=width or spec.hidden_size, sliding_window=window)


def _token_ids(tensors: HeadTensors, count: int, vocab_size: int) -> tuple[int, ...]:
    ids = torch.arange(count)
    if count < (1 - _PADDING) * vocab_size or "model.d2t" in tensors:
        ids += tensors.token_ids("model.d2t", count)  # stored as each one's distance
    refuse_unknown_tokens("d2t", ids, vocab_size)
    return tuple(ids.tolist())


def _section(stored: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := stored.get(key) or {}, dict):
        raise unsupported(key, section, "a JSON object")
    return section


def _target_layers(stored: dict[str, Any], section: dict[str, Any], layers: int) -> tuple[int, ...]:
    """At the top level, an id names the layer that a state enters. In the section, it has left."""
    ids, shift = stored.get(_LAYER_IDS), 0
    if not ids and section.get(_LAYER_IDS):
        ids, shift = section[_LAYER_IDS], 1
    ids = ids or [2, layers // 2, layers - 3]
    known = range(layers + 1 - shift)
    if not isinstance(ids, list) or not all(type(i) is int and i in known for i in ids):
        raise unsupported(_LAYER_IDS, ids, f"a list of the model's layers, from 0 to {known[-1]}")
    return tuple(i + shift for i in ids)
