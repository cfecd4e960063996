"""A checkpoint's own multi-token prediction (MTP) head, run as a one-layer model of its family."""

import copy
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splitserve.core.errors import StartupError
from splitserve.models.description import Described
from splitserve.models.general.configuration import text_keys
from splitserve.models.general.model import GeneralModel
from splitserve.models.general.spec import GeneralSpec
from splitserve.models.general.survey import survey
from splitserve.models.heads.tensors import embedding_name
from splitserve.models.linear import StoredLinear
from splitserve.models.weights import SafetensorsWeights

# Where the model's layers differ, the head's is like this.
_LAYER_KINDS = {"layer_types": "full_attention", "indexer_types": "full"}


class _Layout(NamedTuple):
    """Names in the checkpoint."""

    layers: tuple[str, ...]
    token_norm: str
    hidden_norm: str
    projection: str
    last_norm: str
    models_last_norm: str = "norm"


class MtpHead:
    """Of several heads, only the first is used, for every draft."""

    def __init__(self, folder: Path, target: Described) -> None:
        self._stored = SafetensorsWeights(folder, target.quantisation)
        self._embedding = embedding_name(self._stored.names)
        self._prefix = re.sub(r"\w+\.weight$", "", self._embedding)
        self._layout = layout = _find_layout(self._stored.names, self._prefix, target.layers)
        repeated = (f"{layout.layers[0]}.{table}" for table in ("shared_head", "embed_tokens"))
        inputs = layout.token_norm, layout.hidden_norm, layout.projection
        self._not_in_layer = tuple(f"{module}." for module in (*inputs, *repeated))
        if not isinstance(target, GeneralSpec):
            raise StartupError("spec_method mtp needs --model-impl transformers for this model")
        self.spec = survey(_head_config(target), target.quantisation)
        self.weights = self._stored.renamed(self._as_a_model)

    def attach(self, model: GeneralModel, dtype: torch.dtype, device: torch.device) -> None:
        """From now on the layer's input is made from a token and the hidden state before it."""
        layout, stored, width = self._layout, self._stored, self.spec.hidden_size
        token_norm, hidden_norm = (copy.deepcopy(model.last_norm) for _ in range(2))
        for norm, name in ((token_norm, layout.token_norm), (hidden_norm, layout.hidden_norm)):
            norm.get_parameter("weight").copy_(stored.tensor(f"{name}.weight", width))
        weight = stored.matrix(f"{layout.projection}.weight", (width, 2 * width))
        projection = StoredLinear(weight, None, dtype, device)

        def join(embedded: Tensor, hidden_states: Tensor) -> Tensor:
            joined: Tensor = projection(
                torch.cat([token_norm(embedded), hidden_norm(hidden_states)], -1)
            )
            return joined

        model.join_head_inputs(join)

    def _as_a_model(self, name: str) -> str | None:
        """A tensor's name in a checkpoint of the head's layer alone, with the model's tables."""
        layout, prefix = self._layout, self._prefix
        if name == f"{layout.last_norm}.weight":
            return f"{prefix}{layout.models_last_norm}.weight"
        if name.startswith(self._not_in_layer):
            return None
        for index, layer in enumerate(layout.layers):
            if name.startswith(f"{layer}."):
                return f"{prefix}layers.{index}{name.removeprefix(layer)}"
        is_table = re.search(r"(^|\.)lm_head\.", name) or name == self._embedding
        return name if is_table else None


def _find_layout(names: Collection[str], prefix: str, layers: int) -> _Layout:
    after, first, second = f"{prefix}layers.{layers}", "mtp.layers.0", "mtp.layers.1"
    layouts = (
        # DeepSeek and GLM
        _Layout((after,), *_inputs(after), f"{after}.shared_head.norm"),
        # Qwen3-Next and Qwen3.5
        _Layout(
            (first,), "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
        ),
        # Nemotron-H, where attention and experts count as two layers
        _Layout((first, second), *_inputs(first), f"{second}.final_layernorm", "norm_f"),
    )
    for layout in layouts:
        if all(f"{name}.weight" in names for name in (layout.token_norm, layout.last_norm)):
            return layout
    raise StartupError(
        "spec_method is mtp, but the checkpoint has no MTP head in the layout of DeepSeek-V3, GLM, "
        "Qwen3-Next, Qwen3.5 or Nemotron-H; some quantised copies leave it out"
    )


def _inputs(layer: str) -> tuple[str, str, str]:
    return f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.eh_proj"


def _head_config(target: GeneralSpec) -> Mapping[str, Any]:
    """The model's configuration, with the head's layers in the place of its own."""
    text = dict(text_keys(target.stored))
    for key, value in text.items():
        if isinstance(value, list) and len(value) == target.layers and key.endswith("_types"):
            text[key] = [_LAYER_KINDS.get(key, value[-1])]
    text["num_hidden_layers"] = 1
    if target.model_type == "nemotron_h":
        text.pop("hybrid_override_pattern", None)
        text |= {"layers_block_type": ["attention", "moe"], "num_hidden_layers": 2}
    if "first_k_dense_replace" in text:
        text["first_k_dense_replace"] = 0
    if "full_attention_interval" in text:
        text["full_attention_interval"] = 1
    is_nested = text_keys(target.stored) is not target.stored
    return {**target.stored, "text_config": text} if is_nested else text
