"""Turns the two sides' outcomes into figures by length."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from splitserve.tools.quality.retrieval import DEPTHS, RetrievalTrial
from splitserve.tools.quality.work import SideResult

_FIRST_BAND_TOKENS = 128


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """Of the tokens generated after some prompts."""

    min_prompt_tokens: int
    max_prompt_tokens: int
    prompts: int
    tokens: int
    mean_kl: float
    p99_kl: float
    max_kl: float
    worst_line: int  # of the prompt that has `max_kl`
    agreement: float

    @property
    def lengths(self) -> str:
        ends = dict.fromkeys((self.min_prompt_tokens, self.max_prompt_tokens))
        return " to ".join(f"{tokens:,}" for tokens in ends)


@dataclass(frozen=True, kw_only=True)
class Retrieval:
    """Each side's list has the facts that it found at each of `DEPTHS`."""

    context_tokens: int
    trials: int
    baseline: list[int]
    candidate: list[int]

    @property
    def drop(self) -> float:
        return (sum(self.baseline) - sum(self.candidate)) / self.trials


def bands(prompts: Sequence[Sequence[int]]) -> list[list[int]]:
    """The prompts' numbers, grouped by the power of two that their lengths reach up to."""
    groups: dict[int, list[int]] = {}
    for number, prompt in enumerate(prompts):
        power = (max(len(prompt), _FIRST_BAND_TOKENS) - 1).bit_length()
        groups.setdefault(power, []).append(number)
    return [groups[power] for power in sorted(groups)]


def divergence(
    numbers: Sequence[int],
    prompts: Sequence[Sequence[int]],
    lines: Sequence[int],
    baseline: SideResult,
    candidate: SideResult,
) -> Divergence:
    """NumPy's reductions pass a NaN on, where Python's `max` may drop it."""
    kl = np.concatenate([candidate.kl[n] for n in numbers])
    tops = [np.concatenate([side.top_tokens[n] for n in numbers]) for side in (baseline, candidate)]
    return Divergence(
        min_prompt_tokens=min(len(prompts[n]) for n in numbers),
        max_prompt_tokens=max(len(prompts[n]) for n in numbers),
        prompts=len(numbers),
        tokens=len(kl),
        mean_kl=float(kl.mean()),
        p99_kl=float(np.quantile(kl, 0.99)),
        max_kl=float(kl.max()),
        worst_line=[lines[n] for n in numbers for _ in candidate.kl[n]][kl.argmax()],
        agreement=float(np.mean(tops[0] == tops[1])),
    )


def retrieval(
    trials: Sequence[RetrievalTrial], baseline: Sequence[str], candidate: Sequence[str]
) -> list[Retrieval]:
    """From each side's answers."""

    def found(length: int, answers: Sequence[str]) -> list[int]:
        pairs = zip(trials, answers, strict=True)
        depths = [t.depth for t, answer in pairs if t.length == length and t.code in answer]
        return [depths.count(depth) for depth in DEPTHS]

    lengths = [trial.length for trial in trials]
    return [
        Retrieval(
            context_tokens=length,
            trials=lengths.count(length),
            baseline=found(length, baseline),
            candidate=found(length, candidate),
        )
        for length in sorted(set(lengths))
    ]
