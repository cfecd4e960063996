"""The attention functions that transformers' modules call: ours, and theirs for the check."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from splitserve.core.errors import StartupError
from splitserve.engine.ranks import ALONE, Ranks
from splitserve.models.general.spec import AttentionLayer
from splitserve.models.general.step import CacheStep

PAGED = "splitserve"  # it has no mask function, so transformers makes no masks
REFERENCE = "splitserve_reference"
_HONOURED = ("scaling", "softcap", "s_aux")
# Eager attention reads none of these. A window is taken from the mask, as it does.
_UNREAD = (
    *("cache", "cache_position", "dropout", "logits_to_keep", "past_key_values", "position_ids"),
    *("position_embeddings", "return_dict", "sliding_window", "use_cache"),
)


@dataclass(frozen=True)
class PagedAttention:
    """One module's attention. It is given this rank's heads, or with `gather` those of all ranks.

    In that case the rank attends with its own, and gets the others' results from a sum.
    """

    name: str
    layer: AttentionLayer
    gather: Ranks = ALONE

    def __call__(
        self, step: CacheStep, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]
    ) -> Tensor:
        """From [1, heads, tokens, dim] to [1, tokens, heads, dim]."""
        heads, kv_heads = self.gather.share(query.shape[1]), self.gather.share(key.shape[1])
        scale, sinks = options.get("scaling"), options.get("s_aux")
        is_owner = self.layer.owner == self.name
        own = step.attend(
            self.layer.owner,
            query[0, heads].transpose(0, 1).to(value.dtype),
            key[0, kv_heads].transpose(0, 1).to(value.dtype) if is_owner else None,
            value[0, kv_heads].transpose(0, 1) if is_owner else None,
            query.shape[3] ** -0.5 if scale is None else float(scale),
            None if sinks is None else sinks[heads],
            options.get("softcap"),
        )
        if self.gather.count == 1:
            return own.contiguous()[None]
        every = own.new_zeros(len(own), query.shape[1], own.shape[2], dtype=torch.float32)
        every[:, heads] = own
        self.gather.all_reduce(every)
        return every.to(own.dtype)[None]


def check_options(module: object, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        is_default = value is (name == "is_causal") or value is None
        if not (is_default or name in _HONOURED or name in _UNREAD):
            raise StartupError(
                f"its {type(module).__name__} gives attention `{name}`, which is not supported"
            )


def _eager_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, None]:
    """The model's own, in float32: some models' scores are too large to round to 16 bits."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    outputs, _ = eager(module, query.float(), key.float(), value.float(), *args, **options)
    return outputs.to(value.dtype), None


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    return module.paged_attention(query, key, value, options), None


AttentionInterface.register(PAGED, _paged_attention)
AttentionInterface.register(REFERENCE, _eager_attention)
AttentionMaskInterface.register(REFERENCE, eager_mask)
