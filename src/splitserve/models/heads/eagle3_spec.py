"""An EAGLE-3 head's configuration, as EAGLE, SpecForge, ModelOpt and speculators write it."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from splitserve.core.errors import StartupError, unsupported
from splitserve.core.model_files import read_json
from splitserve.models.description import Described
from splitserve.models.heads.tensors import HeadTensors, refuse_unknown_tokens
from splitserve.models.spec import ModelSpec, read_spec

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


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
    if not keys.get("use_aux_hidden_state", True):
        raise unsupported("use_aux_hidden_state", False, "true, as in EAGLE-3")
    layer = _section(stored, "transformer_layer_config") or stored
    spec = read_spec({**layer, "architectures": None}, folder)
    if spec.layers != 1:
        raise unsupported("num_hidden_layers", spec.layers, "1, in an EAGLE-3 head")
    if spec.mixture or spec.quantisation:
        raise StartupError("an EAGLE-3 head must have no experts, and must not be quantised")
    made_for = keys.get("target_hidden_size") or spec.hidden_size, spec.vocab_size
    if made_for != (target.hidden_size, target.vocab_size):
        raise StartupError(
            f"the head is for a model whose hidden_size and vocab_size are {made_for}, and this "
            f"model's are {target.hidden_size, target.vocab_size}"
        )
    draft_vocab_size = keys.get("draft_vocab_size") or spec.vocab_size
    if type(draft_vocab_size) is not int or not 0 < draft_vocab_size <= spec.vocab_size:
        raise unsupported("draft_vocab_size", draft_vocab_size, f"1 to {spec.vocab_size:,}")
    layers = _target_layers(stored, section, target.layers)
    return Eagle3Spec(
        **{field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)},
        target_layers=layers,
        target_width=len(layers) * target.hidden_size,
        token_ids=_token_ids(tensors, draft_vocab_size, spec.vocab_size),
        norm_before_residual=bool(keys.get("norm_before_residual")),
        norm_output=bool(keys.get("norm_output")),
    )


def _token_ids(tensors: HeadTensors, count: int, vocab_size: int) -> tuple[int, ...]:
    ids = torch.arange(count)
    if count < vocab_size or "model.d2t" in tensors:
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
