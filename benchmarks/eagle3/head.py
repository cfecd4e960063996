"""An EAGLE-3 head in a form that can be trained, and its checkpoint."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from splitserve.models.rope import rope_table
from splitserve.models.spec import ModelSpec

_MLP_FACTOR = 2


class Head(nn.Module):
    """Its token table and its output table are the target's, and are not trained."""

    def __init__(
        self, spec: ModelSpec, embedding: Tensor, table: Tensor, norm: Tensor, input_scales: Tensor
    ) -> None:
        super().__init__()
        width, self.spec = spec.hidden_size, spec
        self.embedding, self.table, self.input_scales = embedding, table, input_scales
        self.rope = rope_table(spec, spec.max_positions)
        queries = spec.heads * spec.head_dim  # the values too: a token gets in only through them
        self.fc = nn.Linear(len(input_scales), width, bias=False)
        self.q_proj = nn.Linear(2 * width, queries, bias=False)
        self.k_proj = nn.Linear(2 * width, queries, bias=False)
        self.v_proj = nn.Linear(2 * width, queries, bias=False)
        self.o_proj = nn.Linear(queries, width, bias=False)
        self.gate_proj = nn.Linear(width, _MLP_FACTOR * width, bias=False)
        self.up_proj = nn.Linear(width, _MLP_FACTOR * width, bias=False)
        self.down_proj = nn.Linear(_MLP_FACTOR * width, width, bias=False)
        self.input_layernorm = nn.RMSNorm(width, spec.norm_eps)
        self.hidden_norm = nn.RMSNorm(width, spec.norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(width, spec.norm_eps)
        self.norm = nn.RMSNorm(width, spec.norm_eps)
        self.norm.weight.data.copy_(norm)
        # For the same reason, most heads start out attending to their own token.
        own = slice(2 * spec.heads // 3 * spec.head_dim)
        self.k_proj.weight.data[own] = self.q_proj.weight.data[own].mul_(3**0.5)

    def forward(
        self, next_tokens: Tensor, hidden_states: Tensor, first: int, depths: int
    ) -> list[Tensor]:
        """The logits of the first draft from position `first` on, then those of the second.

        As in serving, a later draft reads the head's own state. It attends to the true context up
        to where drafting began, and to the drafts since.
        """
        length = len(next_tokens)
        tokens = self.input_layernorm(self.embedding[next_tokens])
        hidden = self.fc(hidden_states * self.input_scales)
        keys: list[Tensor] = []
        values: list[Tensor] = []
        logits = []
        for depth in range(depths):
            start, drafting = length - len(hidden), length - first - depth
            inputs = torch.cat([tokens[start:], self.hidden_norm(hidden)], 1)
            keys.append(self._rotated(self._heads(self.k_proj(inputs)), start))
            values.append(self._heads(self.v_proj(inputs)))
            queries = self._rotated(self._heads(self.q_proj(inputs[-drafting:])), first + depth)
            masks = [torch.ones(drafting, length, dtype=torch.bool).tril(first)]
            masks += [torch.eye(drafting, key.shape[1], dtype=torch.bool) for key in keys[1:]]
            context = F.scaled_dot_product_attention(
                queries[None],
                torch.cat(keys, 1)[None],
                torch.cat(values, 1)[None],
                torch.cat(masks, 1),
            )
            hidden = hidden[-drafting:] + self.o_proj(context[0].transpose(0, 1).flatten(1))
            x = self.post_attention_layernorm(hidden)
            hidden = hidden + self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
            logits.append(F.linear(self.norm(hidden), self.table))
            hidden = hidden[:-1]
        return logits

    def save(self, folder: Path, token_ids: Tensor, target_layers: tuple[int, ...]) -> None:
        spec = self.spec
        tensors = {_stored_name(name): weight.detach() for name, weight in self.named_parameters()}
        tensors["fc.weight"] = tensors["fc.weight"] * self.input_scales
        tensors["lm_head.weight"] = self.table
        tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
        tensors["d2t"] = token_ids - torch.arange(len(token_ids))
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": spec.hidden_size,
            "intermediate_size": self.up_proj.out_features,
            "num_attention_heads": spec.heads,
            "num_key_value_heads": spec.heads,
            "head_dim": spec.head_dim,
            "rms_norm_eps": spec.norm_eps,
            "rope_parameters": dict(spec.rope),
            "max_position_embeddings": spec.max_positions,
            "vocab_size": spec.vocab_size,
            "draft_vocab_size": len(token_ids),
            "eagle_aux_hidden_state_layer_ids": target_layers,
            "dtype": "bfloat16",
        }
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config, indent=2))

    def _heads(self, rows: Tensor) -> Tensor:
        return rows.view(len(rows), -1, self.spec.head_dim).transpose(0, 1)

    def _rotated(self, heads: Tensor, start: int) -> Tensor:
        cos, sin = self.rope[start : start + heads.shape[1]].chunk(2, -1)
        x, y = heads.chunk(2, -1)
        return torch.cat([x * cos - y * sin, y * cos + x * sin], -1)


def _stored_name(name: str) -> str:
    if name in ("fc.weight", "norm.weight"):
        return name
    if name.startswith(("gate", "up", "down")):
        return f"midlayer.mlp.{name}"
    return f"midlayer.self_attn.{name}" if "_proj" in name else f"midlayer.{name}"
