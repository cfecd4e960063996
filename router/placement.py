"""Chooses a request's workers. Pure: work is counted in tokens still to be computed."""

from collections.abc import Sequence
from dataclasses import dataclass

_MAX_RECOMPUTE = 4  # a prefill worker may compute this many times what the decode worker lacks


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    id: str
    role: str
    root: bytes  # workers can share blocks only if theirs are equal
    uncached_tokens: int  # of this prompt
    backlog_tokens: int  # of the requests that it already has
    placed: int  # requests so far, which spreads them when all else is equal


@dataclass(frozen=True, slots=True)
class Placement:
    decode: Candidate
    prefill: Candidate | None
    reason: str


def place(candidates: Sequence[Candidate], handoff: str, handoff_min_tokens: int) -> Placement:
    """The decode worker comes first; a prefill worker generates only when no other can."""
    decode = min([c for c in candidates if c.role != "prefill"] or candidates, key=_work)
    sources = [c for c in candidates if c.role == "prefill" and c.root == decode.root]
    uncached = f"{decode.uncached_tokens:,} uncached prompt tokens"
    if decode.role == "prefill":
        return Placement(decode, None, "no decode worker is ready, so a prefill worker generates")
    if handoff == "never":
        return Placement(decode, None, "handoff is never")
    if handoff == "auto" and decode.role == "colocated":
        return Placement(decode, None, "a colocated worker computes its own prompts")
    if handoff == "auto" and decode.uncached_tokens < handoff_min_tokens:
        return Placement(decode, None, f"{uncached}: a hand-off starts at {handoff_min_tokens:,}")
    if not sources:
        return Placement(decode, None, "no prefill worker with the same fingerprint is ready")
    if handoff == "always":
        return Placement(decode, min(sources, key=_work), "handoff is always")
    warm = [c for c in sources if c.uncached_tokens <= _MAX_RECOMPUTE * decode.uncached_tokens]
    if not warm:
        return Placement(decode, None, f"{uncached}: a prefill worker would compute far more")
    return Placement(decode, min(warm, key=_work), f"{uncached} would stall decoding")


def _work(candidate: Candidate) -> tuple[int, int]:
    return candidate.backlog_tokens + candidate.uncached_tokens, candidate.placed
