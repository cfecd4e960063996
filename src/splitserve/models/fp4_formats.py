"""NVFP4 and MXFP4, as ModelOpt, compressed-tensors, gpt-oss and DeepSeek store them.

All pack two inputs in a byte, the even one in the low bits. NVFP4 has an FP8 scale for 16 inputs
and a float32 one for the matrix. MXFP4 has a power of two for 32 inputs.
"""

import torch
from torch import Tensor

from splitserve.core.errors import StartupError
from splitserve.models.quantised import Fp4, Quantised, take_columns, take_rows
from splitserve.models.tensor_files import FLOATS, ModuleTensors

SCALE_SUFFIXES = ("weight_scale_inv", "weight_scale", "scale")  # the last is DeepSeek's own
_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_POWERS_OF_TWO = (torch.uint8, torch.float8_e8m0fnu, torch.float32)
_NV_GROUP, _MX_GROUP = 16, 32


def read_fp4(
    tensors: ModuleTensors, shape: tuple[int, int], rows: slice, columns: slice
) -> Quantised | None:
    """None if the module is in some other form. Nothing is unpacked."""
    outputs, inputs = shape
    if tensors.has("blocks"):  # gpt-oss
        values = tensors.take("blocks", _PAIRS, (outputs, inputs // _MX_GROUP, _MX_GROUP // 2))
        values, scale_suffix = values.flatten(1), "scales"
    else:
        suffix = tensors.first_of("weight_packed", "weight")
        if not suffix or tensors.take_any(suffix).dtype not in _PAIRS:
            return None
        values = tensors.take(suffix, _PAIRS, (outputs, inputs // 2))
        scale_suffix = tensors.first_of(*SCALE_SUFFIXES) or "weight_scale"
    if tensors.take_any(scale_suffix).dtype == torch.float8_e4m3fn:
        group, dtypes, matrix_scale = _NV_GROUP, [torch.float8_e4m3fn], _matrix_scale(tensors)
    else:
        group, dtypes, matrix_scale = _MX_GROUP, list(_POWERS_OF_TWO), torch.ones(1, 1)
    if 2 * values.shape[1] != inputs:
        raise StartupError(f"{tensors.module} has {inputs} inputs, which FP4 does not pack")
    scales = tensors.take(scale_suffix, dtypes, (outputs, -(-inputs // group)))
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    whole = Fp4(values.view(torch.uint8), scales, group, row_scales=matrix_scale.expand(outputs, 1))
    part = take_columns(take_rows(whole, rows), columns)
    assert isinstance(part, Quantised)
    return part


def _matrix_scale(tensors: ModuleTensors) -> Tensor:
    """ModelOpt's multiplies, and that of compressed-tensors divides."""
    divides = tensors.has("weight_global_scale")
    suffix = "weight_global_scale" if divides else "weight_scale_2"
    scale = tensors.take(suffix, FLOATS, (), (1,), (1, 1)).float().reshape(1, 1)
    return scale.reciprocal() if divides else scale
