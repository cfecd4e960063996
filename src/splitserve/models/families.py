"""The registry of the model families that take the tuned path.

Every family runs on the decoder in `decoder.py`, and an entry says how it differs from the plainest
one. To add a family with Llama's layers, add an entry under its `model_type`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from splitserve.core.errors import StartupError, unsupported


@dataclass(frozen=True, kw_only=True)
class ExpertLayout:
    """How a family's checkpoints describe and name their experts."""

    width_key: str = "moe_intermediate_size"
    module: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    reads_norm_topk_prob: bool = True  # otherwise the picked experts' shares always sum to 1
    has_dense_layers: bool = True  # by `mlp_only_layers` and `decoder_sparse_step`


@dataclass(frozen=True)
class Family:
    architecture: str  # as in the `architectures` of config.json
    qkv_bias: bool = False
    reads_attention_bias: bool = False  # that key then gives a bias to q, k, v and the output
    qk_norm: bool = False
    # The layers that `sliding_window` applies to. "listed" are those that `layer_types` names.
    sliding_layers: Literal["none", "all", "listed"] = "none"
    experts: ExpertLayout | None = None


FAMILIES = {
    "llama": Family("LlamaForCausalLM", reads_attention_bias=True),
    "mistral": Family("MistralForCausalLM", sliding_layers="all"),
    "ministral": Family("MinistralForCausalLM", sliding_layers="listed"),
    "mixtral": Family(
        "MixtralForCausalLM",
        sliding_layers="all",
        experts=ExpertLayout(
            width_key="intermediate_size",
            module="block_sparse_moe",
            projections=("w1", "w3", "w2"),
            reads_norm_topk_prob=False,
            has_dense_layers=False,
        ),
    ),
    "qwen2": Family("Qwen2ForCausalLM", qkv_bias=True, sliding_layers="listed"),
    "qwen3": Family(
        "Qwen3ForCausalLM", reads_attention_bias=True, qk_norm=True, sliding_layers="listed"
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        reads_attention_bias=True,
        qk_norm=True,
        sliding_layers="all",
        experts=ExpertLayout(),
    ),
}


def find_family(stored: Mapping[str, Any]) -> str:
    """The key in `FAMILIES` for this `config.json`. Raises StartupError if there is none."""
    name = stored.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise StartupError(f"model_type {name!r} is not on the tuned path: {', '.join(FAMILIES)}")
    architecture = FAMILIES[name].architecture
    if stored.get("architectures") and architecture not in stored["architectures"]:
        raise unsupported("architectures", stored["architectures"], architecture)
    if name == "mistral" and "layer_types" in stored:
        return "ministral"  # as transformers reads it
    return name
