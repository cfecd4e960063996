"""What one worker costs, measured or estimated. `splitserve profile` stores it as JSON."""

import codecs
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from splitserve.core.cache_layout import CacheLayout
from splitserve.core.costs import StepCost
from splitserve.core.errors import SplitserveError

FORMAT: Final = "splitserve-profile"
VERSION: Final = 1
VALUE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_MAX_FILE_BYTES = 2**20
Count = Annotated[int, Field(ge=1, le=2**40, strict=True)]
Ms = Annotated[float, Field(ge=0, le=1e9, strict=True)]
StepMs = Annotated[float, Field(ge=1e-4, le=1e15, strict=True)]


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class StepFit(_Stored):
    """The arguments of a `StepCost`."""

    ms_by_tokens: dict[Annotated[int, Field(ge=1, le=2**40)], StepMs] = Field(min_length=2)
    ms_per_attended_token: Ms
    prompt_share: Annotated[float, Field(gt=0, le=1, strict=True)]
    ms_per_prompt_pair: Ms

    def cost(self) -> StepCost:
        return StepCost(**self.model_dump())


class Hardware(_Stored):
    format: Literal["splitserve-profile"]
    version: Literal[1]
    name: str
    is_estimate: bool = False
    model: str
    dtype: Literal["float32", "bfloat16", "float16"]
    device: Literal["cpu", "cuda"]
    threads: Count = 1
    ranks: Count = 1
    quantization: str = "none"  # "int8" if at load, or else the checkpoint's `quant_method`
    kv_cache_dtype: Literal["auto", "fp8", "int8"] = "auto"
    token_bytes: Count  # a block's bytes over its tokens, with each head counted once
    pool_tokens: Count  # blocks times their tokens, whichever cache group they go to
    step: StepFit
    contention: Annotated[Ms, Field(le=10)] = 0.0  # what a step gains when all others work too
    request_ms: Ms  # of a TTFT, outside steps
    lease_ms: Ms  # what a hand-off adds to that, besides the bytes
    transfer_bytes_per_s: Annotated[float, Field(ge=1, strict=True)]
    # Not stored: it follows from the model and the plan's block size. None is plain K and V.
    layout: CacheLayout | None = Field(default=None, exclude=True)

    @property
    def has_8_bit_kv(self) -> bool:
        return self.kv_cache_dtype != "auto"

    @property
    def kv_value_bytes(self) -> int:
        return 1 if self.has_8_bit_kv else VALUE_BYTES[self.dtype]

    def transfer_ms(self, tokens: int) -> float:
        """The time to move so many tokens' KV between two such workers."""
        return 1e3 * tokens * self.token_bytes / self.transfer_bytes_per_s


Costs = Hardware | Mapping[int, Hardware]  # of every worker, or by a worker's ranks


def any_layout(costs: Costs) -> CacheLayout | None:
    """Workers of all sizes have the same cache groups."""
    return (costs if isinstance(costs, Hardware) else costs[min(costs)]).layout


def read_profile(path: Path) -> Hardware:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8)
        hardware = Hardware.model_validate_json(content)
    except OSError as error:
        raise SplitserveError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        raise SplitserveError(f"{path} {_problem(error)}") from None
    if min(hardware.step.ms_by_tokens) != 1:
        raise SplitserveError(f"{path} is damaged: step.ms_by_tokens must begin at 1 token")
    return hardware


def _problem(error: ValidationError) -> str:
    found = {problem["loc"]: problem for problem in error.errors()}
    if whole := found.get(()) or found.get(("format",)):
        return f"is not a file that `splitserve profile` wrote ({whole['msg']})"
    if (version := found.get(("version",))) and version["type"] != "missing":
        return f"has version {version['input']!r:.20}; this release reads {VERSION}"
    place, first = next(iter(found.items()))
    return f"is damaged: {'.'.join(map(str, place))}: {first['msg']}"
