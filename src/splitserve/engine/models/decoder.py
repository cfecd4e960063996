"""The one model definition: Llama, SmolLM2, Mistral, Qwen2 and Qwen3."""

from dataclasses import dataclass
from typing import Generic

import torch

from splitserve.engine.kernels.interface import Array, Kernels, Matrix, Step
from splitserve.engine.models.weights import Weights
from splitserve.model_spec import ModelSpec


@dataclass(frozen=True)
class Layer(Generic[Array, Matrix]):
    attention_norm: Array
    qkv: Matrix
    q_norm: Array | None
    k_norm: Array | None
    out: Matrix
    mlp_norm: Array
    gate_up: Matrix
    down: Matrix


class Decoder(Generic[Array, Matrix, Step]):
    def __init__(
        self, spec: ModelSpec, weights: Weights, kernels: Kernels[Array, Matrix, Step]
    ) -> None:
        table = (spec.vocab_size, spec.hidden_size)
        self.kernels = kernels
        self.embedding = kernels.matrix(weights("model.embed_tokens.weight", *table), None)
        self.layers = [_load_layer(spec, weights, kernels, i) for i in range(spec.layers)]
        self.norm = kernels.vector(weights("model.norm.weight", spec.hidden_size))
        self.head = self.embedding
        if not spec.tied_embeddings:
            self.head = kernels.matrix(weights("lm_head.weight", *table), None)

    def forward(self, step: Step) -> Array:
        """Write the step's KV to the pool, and return logits [samples, vocab]."""
        k = self.kernels
        hidden = k.embed(self.embedding, step)
        for index, layer in enumerate(self.layers):
            qkv = k.norm_linear(hidden, layer.attention_norm, layer.qkv)
            context = k.attend(qkv, layer.q_norm, layer.k_norm, index, step)
            hidden = k.add_linear(hidden, context, layer.out)
            gated = k.norm_gated(hidden, layer.mlp_norm, layer.gate_up)
            hidden = k.add_linear(hidden, gated, layer.down)
        return k.logits(hidden, self.norm, self.head, step)


def _load_layer(
    spec: ModelSpec, weights: Weights, kernels: Kernels[Array, Matrix, Step], index: int
) -> Layer[Array, Matrix]:
    def read(name: str, *shape: int) -> torch.Tensor:
        return weights(f"model.layers.{index}.{name}", *shape)

    def head_norm(name: str) -> Array | None:
        return kernels.vector(read(name, spec.head_dim)) if spec.qk_norm else None

    hidden, inner = spec.hidden_size, spec.intermediate_size
    q_width, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    widths = {"self_attn.q_proj": q_width, "self_attn.k_proj": kv_width}
    widths["self_attn.v_proj"] = kv_width
    qkv = torch.cat([read(f"{name}.weight", rows, hidden) for name, rows in widths.items()])
    qkv_bias = None
    if spec.qkv_bias:
        qkv_bias = torch.cat([read(f"{name}.bias", rows) for name, rows in widths.items()])
    out_bias = read("self_attn.o_proj.bias", hidden) if spec.out_bias else None
    return Layer(
        attention_norm=kernels.vector(read("input_layernorm.weight", hidden)),
        qkv=kernels.matrix(qkv, qkv_bias),
        q_norm=head_norm("self_attn.q_norm.weight"),
        k_norm=head_norm("self_attn.k_norm.weight"),
        out=kernels.matrix(read("self_attn.o_proj.weight", hidden, q_width), out_bias),
        mlp_norm=kernels.vector(read("post_attention_layernorm.weight", hidden)),
        gate_up=kernels.gated_matrix(
            read("mlp.gate_proj.weight", inner, hidden), read("mlp.up_proj.weight", inner, hidden)
        ),
        down=kernels.matrix(read("mlp.down_proj.weight", hidden, inner), None),
    )
