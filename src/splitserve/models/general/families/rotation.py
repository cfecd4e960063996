"""Rotary embedding of [tokens, heads, dim], from the tables that transformers' models pass down."""

from typing import NamedTuple

import torch
from torch import Tensor

# [1, tokens, ...]: complex with one angle a pair, or a cosine and a sine with each angle twice.
Embeddings = Tensor | tuple[Tensor, Tensor]


class Rotation(NamedTuple):
    cos: Tensor  # [tokens, 1, pairs]
    sin: Tensor

    @classmethod
    def of(cls, embeddings: Embeddings) -> "Rotation":
        if isinstance(embeddings, Tensor):
            return cls(embeddings.real[0, :, None], embeddings.imag[0, :, None])
        cos, sin = (table[0, :, None].chunk(2, -1)[0] for table in embeddings)
        return cls(cos, sin)

    def apply(self, values: Tensor, is_interleaved: bool) -> Tensor:
        """A pair is two neighbours, or else one value from each half. Others after them stay."""
        pairs = self.cos.shape[-1]
        rotated, rest = values[..., : 2 * pairs], values[..., 2 * pairs :]
        axis, shape = (-1, (pairs, 2)) if is_interleaved else (-2, (2, pairs))
        x, y = rotated.unflatten(-1, shape).unbind(axis)
        turned = torch.stack([x * self.cos - y * self.sin, y * self.cos + x * self.sin], axis)
        return torch.cat([turned.flatten(-2).to(values.dtype), rest], -1)
