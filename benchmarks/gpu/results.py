"""What a part of the run reports, and the table that is made of it."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.gpu.timing import Figure
from splitserve.core.check import Check

HEADER = ("figure", "measured", "against", "ratio", "target")
_PREFILL = "Llama-3.1-8B in {}, prefill, 4,096 tokens"
_FP8_PREFILL_TARGET = 1.5


class Measured(NamedTuple):
    name: str
    value: float
    unit: str
    against: str = ""
    ratio: float | None = None  # its speed over the speed of that
    target: float | None = None  # the least that the ratio should be

    @classmethod
    def of(cls, figure: Figure) -> "Measured":
        against = f"{figure.limit}, {figure.limit_ms:.4g} ms"
        ratio = figure.limit_ms / figure.ms
        return cls(figure.name, figure.ms, "ms", against, ratio, figure.target)


Result = Measured | Check


def row(result: Result) -> list[str]:
    if isinstance(result, Check):
        detail = " ".join(result.detail.split()).replace("|", "/")[:200]
        return [result.name, result.status, detail, "", ""]
    value = f"{result.value:,.0f}" if result.value >= 1000 else f"{result.value:.4g}"
    ratio = target = ""
    if result.ratio is not None:
        ratio = f"{result.ratio:.2f}"
        if result.target:
            target = f"{result.target:.2f}, {'met' if result.ratio >= result.target else 'missed'}"
    return [result.name, f"{value} {result.unit}", result.against, ratio, target]


def table_rows(results: Sequence[Result]) -> list[list[str]]:
    """Of the checks that passed, only their number."""
    checks = [result for result in results if isinstance(result, Check)]
    figures = [result for result in results if isinstance(result, Measured)]
    others = [check for check in checks if check.status != "ok"]
    passed = ["checks that passed", str(len(checks) - len(others)), "", "", ""]
    return [passed, *map(row, others), *map(row, _fp8_gain(figures) + figures)]


def _fp8_gain(figures: Sequence[Measured]) -> list[Measured]:
    """The two times come from different processes."""
    times_ms = {figure.name: figure.value for figure in figures}
    plain_ms, fp8_ms = (times_ms.get(_PREFILL.format(form)) for form in ("bfloat16", "fp8"))
    if not plain_ms or not fp8_ms:
        return []
    name, against = _PREFILL.format("fp8"), f"bfloat16, {plain_ms:.4g} ms"
    return [Measured(name, fp8_ms, "ms", against, plain_ms / fp8_ms, _FP8_PREFILL_TARGET)]
