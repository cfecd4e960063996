"""Turns the two sides' results into figures, and decides whether the candidate may be released.

Every comparison with a threshold is written so that a NaN fails it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from splitserve.tools.quality.retrieval import DEPTHS, RetrievalTrial
from splitserve.tools.quality.work import SideResult

_FIRST_BAND_TOKENS = 128
Verdict = Literal["pass", "fail", "inconclusive"]
_AGREEMENT_TOKENS = 50  # of fewer, one near tie would decide a length's agreement


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """How far the candidate is from the baseline, on the tokens that follow some prompts."""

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


def length_bands(prompts: Sequence[Sequence[int]]) -> list[list[int]]:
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


def count_facts(
    trials: Sequence[RetrievalTrial], baseline: Sequence[str], candidate: Sequence[str]
) -> list[Retrieval]:
    """Counts the facts that each side's answers hold, by the context's length."""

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


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    max_kl: float
    min_agreement: float
    max_retrieval_drop: float


@dataclass(frozen=True, kw_only=True)
class Comparison:
    settings: dict[str, dict[str, object]]  # by side
    broken_tokens: dict[str, int]  # by side
    overall: Divergence
    by_length: list[Divergence]
    retrieval: list[Retrieval]
    warnings: list[str]


def judge(comparison: Comparison, thresholds: Thresholds) -> tuple[Verdict, list[str]]:
    """The verdict and, unless it is a pass, the reasons."""
    if failures := list(_failures(comparison, thresholds)):
        return "fail", failures
    if comparison.retrieval and not any(sum(row.baseline) for row in comparison.retrieval):
        return "inconclusive", [
            "the baseline found no planted fact, so no drop in retrieval could show; "
            "set --retrieval-contexts 0 to gate without it"
        ]
    return "pass", []


def _failures(comparison: Comparison, limits: Thresholds) -> Iterator[str]:
    for side, tokens in comparison.broken_tokens.items():
        if tokens:
            yield f"the {side}'s logits held a NaN or an infinity at {tokens:,} tokens"
    # Each length by itself, or many short prompts would hide a loss on the long ones.
    parts = comparison.by_length if len(comparison.by_length) > 1 else []
    for row in (comparison.overall, *parts):
        is_whole = row is comparison.overall
        where = "over all prompts" if is_whole else f"on prompts of {row.lengths} tokens"
        if not row.mean_kl <= limits.max_kl:
            yield f"mean KL is {row.mean_kl:.3g} {where}; --max-kl is {limits.max_kl:g}"
        is_judged = is_whole or row.tokens >= _AGREEMENT_TOKENS
        if is_judged and not row.agreement >= limits.min_agreement:
            yield (
                f"agreement is {row.agreement:.3f} {where}; "
                f"--min-agreement is {limits.min_agreement:g}"
            )
    for facts in comparison.retrieval:
        if not facts.drop <= limits.max_retrieval_drop:
            yield (
                f"retrieval drops by {facts.drop:.2f} at {facts.context_tokens:,} tokens; "
                f"--max-retrieval-drop is {limits.max_retrieval_drop:g}"
            )
