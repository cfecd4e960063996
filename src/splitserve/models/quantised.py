"""The forms in which quantised matrices leave a checkpoint. The tuned kernels take the first."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from splitserve.core.errors import StartupError

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = (*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))  # FP4's value for each code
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


@dataclass(frozen=True, kw_only=True)
class Fp4(Quantised):
    """weight[o, i] = E2M1[values[o, i]] * scales[o, i // group] * row_scales[o]

    `values` is uint8 [outputs, inputs / 2], with the even input in the low four bits. `scales`
    keeps the checkpoint's dtype: float8_e4m3fn for NVFP4, and mostly float8_e8m0fnu for MXFP4.
    """

    row_scales: Tensor  # float32 [outputs, 1], so that matrices with different ones can be joined

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.values.shape[0], 2 * self.values.shape[1]))

    def widened(self) -> Tensor:
        groups = torch.arange(self.shape[1], device=self.values.device) // self.group
        values = torch.tensor(E2M1, device=groups.device)[unpack_nibbles(self.values).long()]
        return values * (self.scales.float() * self.row_scales)[:, groups]


Weight = Tensor | Quantised


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)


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
    taken: dict[str, Any] = {name: tensor[rows] for name, tensor in _by_row(weight).items()}
    return dataclasses.replace(weight, **taken)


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
    if isinstance(weight, Fp4):
        if start % 2 or stop % 2:
            raise StartupError(f"FP4 inputs are stored in pairs, which {start} to {stop} would cut")
        values = weight.values[:, start // 2 : stop // 2]
        scales = weight.scales.index_select(1, groups)
        return dataclasses.replace(weight, values=values, scales=scales, group=group)
    zeros = None if weight.zeros is None else weight.zeros[:, groups]
    return Quantised(weight.values[:, columns], weight.scales[:, groups], group, zeros)


def join_rows(weights: Sequence[Weight]) -> Weight:
    """Of matrices that take the same inputs, and are quantised alike."""
    if not (parts := [weight for weight in weights if isinstance(weight, Quantised)]):
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
    assert len(parts) == len(weights)
    joined: dict[str, Any] = {
        name: torch.cat([getattr(part, name) for part in parts]) for name in _by_row(parts[0])
    }
    return dataclasses.replace(parts[0], **joined)


def _by_row(weight: Quantised) -> dict[str, Tensor]:
    """The fields that have a row for each output."""
    fields = vars(weight).items()
    return {name: value for name, value in fields if isinstance(value, Tensor) and name != "order"}
