"""A linear layer that keeps its weight as small as the checkpoint has it."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splitserve.models.quantised import E2M1, Fp4, Quantised, Weight

# Widened at a time. A CPU's slice stays in its cache, and a GPU's is worth the kernel launches.
_SLICE_WEIGHTS = {"cpu": 1 << 19}
_DEVICE_SLICE_WEIGHTS = 1 << 25
_FEWEST_SLICE_ROWS = 64  # a product with fewer is slow for a long prompt
_INT4_MIDDLE = 8


class StoredLinear(nn.Module):
    """In place of `nn.Linear`. It copies what it is given, and must not be cast afterwards."""

    bias: Tensor | None
    plain: Tensor | None

    def __init__(
        self, weight: Weight, bias: Tensor | None, dtype: torch.dtype, device: torch.device | str
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.dtype = dtype
        self.register_buffer("bias", None if bias is None else _copy(bias, device, dtype))
        plain = _copy(weight, device, dtype) if isinstance(weight, Tensor) else None
        self.register_buffer("plain", plain)
        self.packed = None if isinstance(weight, Tensor) else _Packed(weight, torch.device(device))

    @property
    def weight_bytes(self) -> int:
        """What it holds on its device, with the scales and the bias."""
        return sum(buffer.nbytes for buffer in self.buffers())

    @property
    def weight(self) -> Tensor:
        """For code that reads `nn.Linear.weight` itself. Each reading widens it again."""
        return self.widened()

    def widened(self, rows: slice = slice(None)) -> Tensor:
        """[outputs, inputs] in the layer's dtype. A plain weight is not copied."""
        if self.packed is None:
            assert self.plain is not None
            return self.plain[rows]
        weight = self.packed.widened(rows).to(self.dtype)
        order = self.packed.order
        return weight if order is None else weight[:, order.argsort()]

    def forward(self, inputs: Tensor) -> Tensor:
        if self.packed is None:
            assert self.plain is not None
            return F.linear(inputs, self.plain, self.bias)
        if self.packed.order is not None:
            inputs = inputs[..., self.packed.order]
        weights = _SLICE_WEIGHTS.get(inputs.device.type, _DEVICE_SLICE_WEIGHTS)
        step = max(weights // self.in_features, _FEWEST_SLICE_ROWS)
        outputs = inputs.new_empty(*inputs.shape[:-1], self.out_features)
        for rows in (slice(start, start + step) for start in range(0, self.out_features, step)):
            bias = None if self.bias is None else self.bias[rows]
            outputs[..., rows] = F.linear(inputs, self.packed.widened(rows).to(inputs.dtype), bias)
        return outputs


class _Packed(nn.Module):
    """Values of four bits lie two in a byte, and the rows of a block share one row of scales."""

    values: Tensor
    scales: Tensor
    blocks: Tensor | None  # int32 [outputs]: each one's row of `scales`
    row_scales: Tensor | None
    zeros: Tensor | None
    order: Tensor | None

    def __init__(self, weight: Quantised, device: torch.device) -> None:
        super().__init__()
        self.inputs, self.group = weight.shape[1], weight.group
        values, scales, zeros = weight.values, weight.scales, weight.zeros
        blocks = row_scales = None
        if isinstance(weight, Fp4):
            self.kind, row_scales = "fp4", weight.row_scales
        else:
            self.kind = "int8" if values.dtype == torch.int8 else "fp8"
            scales, blocks = _shared_rows(_narrowed(scales))
        if zeros is not None:
            self.kind = "int4"
            values = F.pad(values, (0, self.inputs % 2))
            values = values[:, 0::2] | values[:, 1::2] << 4
            zeros = None if (zeros == _INT4_MIDDLE).all() else zeros
        kept = {"values": values, "scales": scales, "blocks": blocks, "row_scales": row_scales}
        for name, tensor in (kept | {"zeros": zeros, "order": weight.order}).items():
            self.register_buffer(name, None if tensor is None else _copy(tensor, device))

    def widened(self, rows: slice) -> Tensor:
        """In float32, with the columns in the stored order."""
        scales = self.scales[rows] if self.blocks is None else self.scales[self.blocks[rows]]
        scales = _to_float32(scales)
        if self.row_scales is not None:
            scales = scales * self.row_scales[rows]
        values = self._values(rows)
        if short := scales.shape[1] * self.group - values.shape[1]:
            values = F.pad(values, (0, short))
        groups = values.view(len(values), scales.shape[1], self.group)
        if self.zeros is not None:
            groups -= self.zeros[rows, :, None].float() - _INT4_MIDDLE
        return groups.mul_(scales[:, :, None]).flatten(1)[:, : self.inputs]

    def _values(self, rows: slice) -> Tensor:
        stored = self.values[rows]
        if self.kind in ("int8", "fp8"):
            return _to_float32(stored)
        pairs = _pair_table(self.kind, stored.device).index_select(0, stored.flatten().int())
        return pairs.view(torch.float32).view(len(stored), 2 * stored.shape[1])


def _to_float32(stored: Tensor) -> Tensor:
    """On a CPU torch converts FP8 one value at a time, and float16 ten times as fast."""
    if stored.dtype != torch.float8_e4m3fn or not stored.is_cpu:
        return stored.float()
    # Sign, exponent and mantissa in float16's places, where the exponent's bias is 8 more.
    halves = stored.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return halves.view(torch.float16).float().mul_(256)


@functools.cache
def _pair_table(kind: str, device: torch.device) -> Tensor:
    """Each byte's two float32 values as one int64, so that one look-up fetches both."""
    values = torch.tensor(E2M1) if kind == "fp4" else torch.arange(16.0) - _INT4_MIDDLE
    pairs = torch.stack((values.repeat(16), values.repeat_interleave(16)), dim=1)
    return pairs.float().view(torch.int64).flatten().to(device)


def _narrowed(scales: Tensor) -> Tensor:
    """In 16 bits, if the checkpoint had them so."""
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal((narrow := scales.to(dtype)).float(), scales):
            return narrow
    return scales


def _shared_rows(scales: Tensor) -> tuple[Tensor, Tensor | None]:
    """The distinct rows and each output's index among them, if that is smaller."""
    is_new = F.pad((scales[1:] != scales[:-1]).any(dim=1), (1, 0), value=True)
    distinct, blocks = scales[is_new], is_new.cumsum(0).int() - 1
    return (distinct, blocks) if distinct.nbytes + blocks.nbytes < scales.nbytes else (scales, None)


def _copy(tensor: Tensor, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    """A view would keep its file mapped, with every page that any tensor has touched."""
    return tensor.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
