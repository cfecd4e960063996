"""The one form in which every kind of quantised matrix reaches the kernels."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_WEIGHTS = 1 << 20  # quantised at a time: a whole table in float32 would take gigabytes


@dataclass(frozen=True)
class Quantised:
    """weight[o, i] = (values[o, i] - zeros[o, i // group]) * scales[o, i // group]"""

    values: Tensor  # [outputs, inputs]: int8, float8_e4m3fn, or uint8 for int4 (0 to 15)
    scales: Tensor  # float32 [outputs, groups]
    group: int  # a multiple of 16, or all the inputs; the last group may be short
    zeros: Tensor | None = None  # uint8 [outputs, groups], for int4 and only for it
    order: Tensor | None = None  # int32 [inputs]: the input that each column multiplies

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def widened(self) -> Tensor:
        """In float32, with the columns in the order of the inputs."""
        groups = torch.arange(self.shape[1], device=self.values.device) // self.group
        zeros = 0 if self.zeros is None else self.zeros[:, groups]
        weight = (self.values.float() - zeros) * self.scales[:, groups]
        return weight if self.order is None else weight[:, self.order.argsort()]


Weight = Tensor | Quantised


def to_int8(weight: Tensor, group: int) -> Quantised:
    outputs, inputs = weight.shape
    values = weight.new_empty(outputs, inputs, dtype=torch.int8)
    scales = weight.new_empty(outputs, -(-inputs // group), dtype=torch.float32)
    step = max(_CHUNK_WEIGHTS // inputs, 1)
    for rows in (slice(start, start + step) for start in range(0, outputs, step)):
        groups = F.pad(weight[rows].float(), (0, -inputs % group)).unflatten(1, (-1, group))
        scales[rows] = groups.abs().amax(dim=2).clamp_min(1e-30) / 127
        values[rows] = (groups / scales[rows, :, None]).round_().flatten(1)[:, :inputs]
    return Quantised(values, scales, group)


def take_rows(weight: Weight, rows: slice) -> Weight:
    if isinstance(weight, Tensor):
        return weight[rows]
    zeros = None if weight.zeros is None else weight.zeros[rows]
    return dataclasses.replace(
        weight, values=weight.values[rows], scales=weight.scales[rows], zeros=zeros
    )


def take_columns(weight: Weight, columns: slice) -> Weight:
    """A cut through a group leaves smaller groups, with the same scales."""
    if isinstance(weight, Tensor):
        return weight[:, columns]
    start, stop, _ = columns.indices(weight.shape[1])
    if stop - start == weight.shape[1]:
        return weight
    assert weight.order is None
    group = stop - start if weight.scales.shape[1] == 1 else math.gcd(weight.group, start)
    groups = torch.arange(start, stop, group) // weight.group
    zeros = None if weight.zeros is None else weight.zeros[:, groups]
    return Quantised(weight.values[:, columns], weight.scales[:, groups], group, zeros)


def join_rows(weights: Sequence[Weight]) -> Weight:
    """Of matrices that take the same inputs, and are quantised alike."""
    if not (parts := [weight for weight in weights if isinstance(weight, Quantised)]):
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
    assert len(parts) == len(weights)
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return dataclasses.replace(
        parts[0],
        values=torch.cat([part.values for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat(zeros) if zeros else None,
    )
