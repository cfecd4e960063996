"""Reads saved results, and holds a later run to them."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.differences import Difference, against_baseline, figures
from splitserve.loadtest.load.workload import Load
from splitserve.loadtest.results import VERSION, Mode, Results
from splitserve.loadtest.summary import Slo


@dataclass(frozen=True, slots=True)
class Baseline:
    figures: dict[str, float]
    tolerance: float

    def compare(self, results: Results) -> list[Difference]:
        return against_baseline(self.figures, _headline(results), self.tolerance)


def read_baseline(path: Path, mode: Mode, load: Load, slo: Slo, tolerance: float) -> Baseline:
    saved = read_results(path)
    theirs = {"mode": saved.mode, **asdict(saved.load), **_prefixed(saved.slo)}
    ours = {"mode": mode, **asdict(load), **_prefixed(slo)}
    changes = [f"{k} is {theirs[k]} there and {ours[k]} here" for k in ours if ours[k] != theirs[k]]
    if changes:
        raise SplitserveError(f"{path} is of a different load: {'; '.join(changes)}")
    if saved.interrupted:
        raise SplitserveError(f"{path} is of an interrupted run, so it cannot be a baseline")
    if not any(run.summary.requests > run.summary.errors for run in saved.runs):
        raise SplitserveError(f"no request succeeded in {path}, so it cannot be a baseline")
    return Baseline(_headline(saved), tolerance)


def read_results(path: Path) -> Results:
    try:
        content = json.loads(path.read_bytes(), parse_constant=_refuse)
    except OSError as error:
        raise SplitserveError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SplitserveError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict) or "version" not in content:
        raise SplitserveError(f"{path} has no version, so `loadtest --json` did not write it")
    if content["version"] != VERSION:
        raise SplitserveError(
            f"{path} has results version {content['version']!r:.20}; "
            f"this splitserve reads version {VERSION}"
        )
    try:
        return TypeAdapter(Results).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise SplitserveError(
            f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}"
        ) from None


def _headline(results: Results) -> dict[str, float]:
    if results.mode == "sweep":
        return {"best_rate_per_s": results.best_rate_per_s or 0.0}
    return figures(results.runs[0].summary)


def _prefixed(slo: Slo) -> dict[str, object]:
    return {f"slo.{name}": value for name, value in asdict(slo).items()}


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")
