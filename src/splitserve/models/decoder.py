"""The one model definition, for every family, on one rank or several."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Generic

import torch

from splitserve.engine.ranks import ALONE, Ranks
from splitserve.engine.runner import FINAL
from splitserve.models.kernels import Array, Expert, Experts, Kernels, Matrix, Step
from splitserve.models.quantised import Weight, join_rows
from splitserve.models.spec import ModelSpec, MoeConfig
from splitserve.models.weights import ALL, SafetensorsWeights, Weights, read_part


@dataclass(frozen=True)
class Dense(Generic[Matrix]):
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Layer(Generic[Array, Matrix, Experts]):
    attention_norm: Array
    qkv: Matrix
    q_norm: Array | None
    k_norm: Array | None
    out: Matrix
    mlp_norm: Array
    mlp: Dense[Matrix] | Experts


class Decoder(Generic[Array, Matrix, Experts, Step]):
    """`spec` is the whole model's. The kernels were made for `spec.per_rank`."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels[Array, Matrix, Experts, Step],
        ranks: Ranks = ALONE,
        kept_layers: tuple[int, ...] = (),
    ) -> None:
        table = (spec.vocab_size, spec.hidden_size)
        self.kernels = kernels
        self.kept_layers = kept_layers
        self.embedding = self.head = None
        if ranks.index == 0:
            self.embedding = kernels.matrix(weights("model.embed_tokens.weight", *table), None)
            self.head = self.embedding
            if not spec.tied_embeddings:
                self.head = kernels.matrix(weights("lm_head.weight", *table), None)
        self.layers = [
            LayerLoader(spec, weights, kernels, ranks, i).layer() for i in range(spec.layers)
        ]
        self.norm = kernels.vector(plain(weights("model.norm.weight", spec.hidden_size)))

    def forward(self, step: Step) -> Array | None:
        """Write the step's KV to the pool. The first rank returns logits [samples, vocab]."""
        k = self.kernels
        hidden = k.embed(self.embedding, step)
        for index, layer in enumerate(self.layers):
            self._keep(hidden, index, step)
            qkv = k.norm_linear(hidden, layer.attention_norm, layer.qkv)
            context = k.attend(qkv, layer.q_norm, layer.k_norm, index, step)
            hidden = k.add_linear(hidden, context, layer.out)
            if isinstance(layer.mlp, Dense):
                gated = k.norm_gated(hidden, layer.mlp_norm, layer.mlp.gate_up)
                hidden = k.add_linear(hidden, gated, layer.mlp.down)
            else:
                hidden = k.add_experts(hidden, layer.mlp_norm, layer.mlp)
        self._keep(hidden, len(self.layers), step)
        if FINAL in self.kept_layers:
            self._keep(k.norm(hidden, self.norm), FINAL, step)
        return None if self.head is None else k.logits(hidden, self.norm, self.head, step)

    def _keep(self, hidden: Array, depth: int, step: Step) -> None:
        for place, kept in enumerate(self.kept_layers):
            if kept == depth:
                self.kernels.keep(hidden, place, step)


@dataclass(frozen=True)
class LayerLoader(Generic[Array, Matrix, Experts, Step]):
    """A rank takes some heads, and some of the MLP's width or of its experts."""

    spec: ModelSpec
    weights: Weights
    kernels: Kernels[Array, Matrix, Experts, Step]
    ranks: Ranks
    index: int

    def layer(self, attention_inputs: int = 0) -> Layer[Array, Matrix, Experts]:
        spec = self.spec
        return Layer(
            attention_norm=self.norm("input_layernorm", spec.hidden_size),
            qkv=self._qkv(attention_inputs or spec.hidden_size),
            q_norm=self.norm("self_attn.q_norm", spec.head_dim) if spec.qk_norm else None,
            k_norm=self.norm("self_attn.k_norm", spec.head_dim) if spec.qk_norm else None,
            out=self._out(),
            mlp_norm=self.norm("post_attention_layernorm", spec.hidden_size),
            mlp=self._experts() if spec.has_experts(self.index) else self._dense(),
        )

    def _qkv(self, inputs: int) -> Matrix:
        spec = self.spec
        weights, biases = [], []
        for name, heads in (("q", spec.heads), ("k", spec.kv_heads), ("v", spec.kv_heads)):
            module = f"self_attn.{name}_proj"
            width = heads * spec.head_dim
            own = self.ranks.share(heads, spec.head_dim)
            weights.append(self._part(module, (width, inputs), own, ALL))
            if spec.qkv_bias:
                biases.append(plain(self._read(f"{module}.bias", width))[own])
        return self.kernels.matrix(join_rows(weights), torch.cat(biases) if biases else None)

    def _out(self) -> Matrix:
        spec = self.spec
        bias = None
        if spec.out_bias and self.ranks.index == 0:
            bias = plain(self._read("self_attn.o_proj.bias", spec.hidden_size))
        own = self.ranks.share(spec.heads, spec.head_dim)
        shape = spec.hidden_size, spec.heads * spec.head_dim
        return self.kernels.matrix(self._part("self_attn.o_proj", shape, ALL, own), bias)

    def _dense(self) -> Dense[Matrix]:
        width = self.spec.intermediate_size
        names = ("gate_proj", "up_proj", "down_proj")
        gate, up, down = self._swiglu("mlp", names, width, self.ranks.share(width))
        return Dense(self.kernels.gated_matrix(gate, up), self.kernels.matrix(down, None))

    def _experts(self) -> Experts:
        mixture = self.spec.mixture
        assert mixture
        if isinstance(self.weights, SafetensorsWeights) and (
            f"model.layers.{self.index}.mlp.gate.weight" in self.weights
        ):  # transformers' own name in every family, which it may save them under
            mixture = dataclasses.replace(mixture, module="mlp")
        router = self._read(f"{mixture.module}.gate.weight", mixture.experts, self.spec.hidden_size)
        own = range(mixture.experts)[self.ranks.share(mixture.experts)]
        experts = (self._expert(mixture, index) for index in own)
        return self.kernels.experts(plain(router), own, experts)

    def _expert(self, mixture: MoeConfig, index: int) -> Expert:
        module = f"{mixture.module}.experts"
        if not isinstance(self.weights, SafetensorsWeights):
            return self._swiglu(f"{module}.{index}", mixture.projections, mixture.width, ALL)
        read = functools.partial(self.weights.expert, f"model.layers.{self.index}.{module}", index)
        shape = mixture.width, self.spec.hidden_size
        return Expert(read("gate", shape), read("up", shape), read("down", shape[::-1]))

    def _swiglu(self, module: str, names: tuple[str, str, str], width: int, own: slice) -> Expert:
        gate, up, down = (f"{module}.{name}" for name in names)
        hidden = self.spec.hidden_size
        return Expert(
            self._part(gate, (width, hidden), own, ALL),
            self._part(up, (width, hidden), own, ALL),
            self._part(down, (hidden, width), ALL, own),
        )

    def norm(self, name: str, width: int) -> Array:
        return self.kernels.vector(plain(self._read(f"{name}.weight", width)))

    def _part(self, module: str, shape: tuple[int, int], rows: slice, columns: slice) -> Weight:
        name = f"model.layers.{self.index}.{module}.weight"
        return read_part(self.weights, name, shape, rows, columns)

    def _read(self, name: str, *shape: int) -> Weight:
        return self.weights(f"model.layers.{self.index}.{name}", *shape)


def plain(weight: Weight) -> torch.Tensor:
    return weight if isinstance(weight, torch.Tensor) else weight.widened()
