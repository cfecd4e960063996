"""How near the reference a result must be, and FP8 pools in a form that can be compared."""

import torch
from torch import Tensor

from splitserve.core.errors import SplitserveError
from splitserve.models.cache_plan import KV_SCALE_BYTES

# Of a row's error relative to its norm. TF32 would miss the first by a factor of ten.
TOLERANCES = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TOLERANCES[torch.int8] = 4e-2  # inputs that are rounded to it add 2.5e-2 to that, in quadrature
FP8 = torch.float8_e4m3fn


class CheckError(SplitserveError):
    """A kernel gave a wrong result."""


def expect_close(what: str, got: Tensor, wanted: Tensor, dtype: torch.dtype) -> None:
    if not torch.equal(got.isnan(), wanted.isnan()):
        raise CheckError(f"{what}: NaN is not where the reference has it")
    got, wanted = got.float().nan_to_num(1), wanted.float().nan_to_num(1)
    error = float(((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())
    if not error < TOLERANCES[dtype]:
        raise CheckError(f"{what}: relative error {error:.1e}; the limit is {TOLERANCES[dtype]}")


def expect_rounded_alike(got: Tensor, wanted: Tensor, count: int) -> None:
    """Of `count` new values, the few within rounding of a tie may go to either neighbour."""
    if not torch.equal(got.isnan(), wanted.isnan()):
        raise CheckError("the pool: NaN is not where the reference has it")
    got, wanted = got.nan_to_num(1), wanted.nan_to_num(1)
    errors, floor = (got - wanted).abs(), 1e-5 * wanted.abs().amax(dim=-1, keepdim=True)
    if not (errors <= 0.13 * wanted.abs() + floor).all():
        raise CheckError("the pool: a value is more than one FP8 step from the reference's")
    if (differing := int((errors > floor).sum())) > count // 200:
        raise CheckError(f"the pool: {differing:,} of {count:,} new values are rounded otherwise")


def to_fp8_pool(pool: Tensor) -> Tensor:
    scales = pool.float().abs().amax(dim=-1, keepdim=True) / torch.finfo(FP8).max
    parts = (pool / scales).to(FP8), scales
    planes = torch.cat([part.flatten(4).view(torch.uint8) for part in parts], dim=4)
    return planes.view(*pool.shape[:5], -1)


def from_fp8_pool(pool: Tensor) -> Tensor:
    slots, dim = pool.shape[4], pool.shape[5] - KV_SCALE_BYTES
    values, scales = torch.split(pool.flatten(4), [slots * dim, slots * KV_SCALE_BYTES], dim=4)
    scales = scales.contiguous().view(torch.float32)
    return torch.unflatten(values.view(FP8).float(), 4, (slots, dim)) * scales[..., None]
