"""An EAGLE-3 head, in the operations of the tuned kernels."""

import re
from pathlib import Path
from typing import Generic

import torch
import torch.nn.functional as F
from torch import Tensor

from splitserve.engine.ranks import ALONE
from splitserve.models.decoder import Dense, LayerLoader, plain
from splitserve.models.description import Described
from splitserve.models.heads.eagle3_spec import Eagle3Spec, read_eagle3_spec
from splitserve.models.heads.tensors import HeadTensors, embedding_name
from splitserve.models.kernels import Array, Experts, Kernels, Matrix, Step
from splitserve.models.tensor_files import TensorFiles
from splitserve.models.weights import Weights

_EMBEDDING, _TABLE = "model.embed_tokens.weight", "model.lm_head.weight"


class Eagle3(Generic[Array, Matrix, Experts, Step]):
    """At position i it reads the hidden state of token i, and token i + 1. It guesses the next."""

    def __init__(
        self, spec: Eagle3Spec, weights: Weights, kernels: Kernels[Array, Matrix, Experts, Step]
    ) -> None:
        width = spec.hidden_size
        loader = LayerLoader(spec, weights, kernels, ALONE, 0)
        self.spec, self.kernels = spec, kernels
        self.embedding = kernels.matrix(weights(_EMBEDDING, spec.vocab_size, width), None)
        self.fc = kernels.matrix(weights("model.fc.weight", width, spec.target_width), None)
        self.layer = loader.layer(attention_inputs=2 * width)
        self.hidden_norm = loader.norm("hidden_norm", width)
        self.norm = kernels.vector(plain(weights("model.norm.weight", width)))
        table = weights(_TABLE, len(spec.token_ids), width)
        self.head = kernels.matrix(table, None)
        self.token_ids = kernels.token_ids(torch.tensor(spec.token_ids))

    def forward(self, step: Step) -> Array:
        k, layer = self.kernels, self.layer
        assert isinstance(layer.mlp, Dense)
        own, targets = k.head_inputs(self.spec.target_width, step)
        hidden = k.add_linear(own, targets, self.fc)
        pair = k.embed(self.embedding, step), hidden
        qkv = k.norm_pair_linear(pair, (layer.attention_norm, self.hidden_norm), layer.qkv)
        if self.spec.norm_before_residual:
            hidden = k.norm(hidden, self.hidden_norm)
        context = k.attend(qkv, layer.q_norm, layer.k_norm, 0, step)
        hidden = k.add_linear(hidden, context, layer.out)
        gated = k.norm_gated(hidden, layer.mlp_norm, layer.mlp.gate_up)
        hidden = k.add_linear(hidden, gated, layer.mlp.down)
        k.keep(k.norm(hidden, self.norm) if self.spec.norm_output else hidden, 0, step)
        return k.some_logits(hidden, self.norm, self.head, self.token_ids, step)


class InputNorms:
    """Some heads norm the target's hidden states first: all together, or each layer's apart."""

    def __init__(self, spec: Eagle3Spec, tensors: HeadTensors, device: torch.device) -> None:
        parts = len(spec.target_layers)
        self._eps = spec.norm_eps
        self._gains: list[Tensor] = []  # each [parts that are normed apart, their width]
        for names in (["input_norm"], [f"fc_norm.{part}" for part in range(parts)]):
            if f"model.{names[0]}.weight" in tensors:
                width = spec.target_width // len(names)
                gains = torch.stack([tensors(f"model.{name}.weight", width) for name in names])
                self._gains.append(gains.to(device, torch.float32))

    def __call__(self, hidden_states: Tensor) -> Tensor:
        for gains in self._gains:
            parts = hidden_states.float().unflatten(1, gains.shape)
            hidden_states = (F.rms_norm(parts, gains.shape[1:], eps=self._eps) * gains).flatten(1)
        return hidden_states


def read_eagle3(
    folder: Path, target_folder: Path, target: Described
) -> tuple[Eagle3Spec, HeadTensors]:
    """A head that lacks one of the two tables of tokens uses the target's."""
    tensors, files = HeadTensors(folder, _name), TensorFiles(target_folder)
    spec = read_eagle3_spec(folder, target, tensors)
    if _EMBEDDING not in tensors:
        tensors.add(_EMBEDDING, files.mapped(embedding_name(files.names)))
    if _TABLE not in tensors and len(spec.token_ids) == spec.vocab_size:
        names = (name for name in files.names if name.endswith("lm_head.weight"))
        tensors.add(_TABLE, files.mapped(next(names, None) or embedding_name(files.names)))
    return spec, tensors


def _name(stored: str) -> str:
    return "model." + re.sub(r"^midlayer\.", "layers.0.", stored.removeprefix("model."))
