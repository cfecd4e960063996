"""What the rules are given, and what they give."""

from collections.abc import Iterable
from typing import NamedTuple

_NAMES_SHOWN = 4


class Goals(NamedTuple):
    url: str  # for the commands that are suggested
    ttft_slo_ms: float | None = None
    tpot_slo_ms: float | None = None
    tokens_per_s: float | None = None


class Finding(NamedTuple):
    symptom: str  # this and the cause are names for programs to match
    cause: str
    summary: str
    evidence: list[str]
    next_step: str


def some_of(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _NAMES_SHOWN
    shown = ", ".join(ordered[:_NAMES_SHOWN])
    return f"{shown} and {more:,} more" if more > 0 else shown
