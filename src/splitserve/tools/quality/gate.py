"""Decides whether the candidate may be released. Every comparison is one that a NaN fails."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from splitserve.tools.quality.figures import Divergence, Retrieval

Verdict = Literal["pass", "fail", "inconclusive"]
_AGREEMENT_TOKENS = 50  # of fewer, one near tie would decide a length's agreement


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
    """With the reasons, unless it passes."""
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
