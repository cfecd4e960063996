"""Matrices as `products.py` reads them.

A panel is a few adjacent columns of every row, so a tile of it is one run of memory. It has one
part, or two in int4: the low halves of its bytes, and then the high ones. A part never
straddles two groups, so each of its rows has one scale.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from splitserve.backends.cuda.card import Card
from splitserve.models.quantised import Weight

FORMATS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.uint8: "int4"}


@dataclass(frozen=True)
class Panels:
    """One matrix, or one for each expert."""

    format: str  # "plain", or one of FORMATS
    inputs: int
    values: Tensor  # [matrix, panel, row, span]
    group: int = 0  # 0 where a row has one scale or none
    # float32 [matrix, group, row]. In int4 the lowest four bits are the zero point: they are
    # free in a scale that was stored in 16 bits, and a byte alone cannot be fetched ahead.
    scales: Tensor | None = None
    order: Tensor | None = None  # [inputs]; see `decoding.reorder`. Experts have none.

    @property
    def rows(self) -> int:
        return self.values.shape[2]

    @property
    def parts(self) -> int:
        return 2 if self.format == "int4" else 1

    def arguments(self, card: Card) -> dict[str, object]:
        return {
            "values": self.values,
            "scales": self.scales,
            "FORMAT": self.format,
            "INPUTS": self.inputs,
            "ALL_ROWS": self.rows,
            "SPAN": self.values.shape[3],
            "PARTS": self.parts,
            "GROUP": self.group,
            "HAS_FP8": card.has_fp8,
        }


def to_panels(weight: Weight, dtype: torch.dtype, device: torch.device) -> Panels:
    """For activations of `dtype`."""
    inputs, widest = weight.shape[1], 32 if dtype == torch.float32 else 128
    if isinstance(weight, Tensor):
        return Panels("plain", inputs, _cut(weight.to(device, dtype), min(widest, 64)))
    name, groups = FORMATS[weight.values.dtype], weight.scales.shape[1]
    group = weight.group if groups > 1 else 0
    span = math.gcd(group, min(widest, 64) if name == "int4" else widest)
    values = weight.values.view(torch.int8 if name == "int8" else torch.uint8).to(device)
    scales = weight.scales.to(device).T.clone(memory_format=torch.contiguous_format)
    if weight.zeros is None:
        values = _cut(values, span)
    else:
        low, high = _cut(values, 2 * span).chunk(2, dim=3)
        values = low | high << 4
        bits = scales.view(torch.int32)
        bits.copy_((bits + 8) & -16 | weight.zeros.to(device).T)
    order = None if weight.order is None else weight.order.to(device, copy=True)
    return Panels(name, inputs, values, group, scales[None], order)


def stack(matrices: Sequence[Panels]) -> Panels:
    """Of experts, which the loader has found to be quantised alike."""
    first = matrices[0]
    scales = [m.scales for m in matrices if m.scales is not None]
    return dataclasses.replace(
        first,
        values=torch.cat([m.values for m in matrices]),
        scales=torch.cat(scales) if scales else None,
    )


def _cut(values: Tensor, columns: int) -> Tensor:
    padded = F.pad(values, (0, -values.shape[1] % columns)).reshape(len(values), -1, columns)
    return padded.transpose(0, 1)[None].clone(memory_format=torch.contiguous_format)
