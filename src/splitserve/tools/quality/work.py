"""What a side's process is given, and what it hands back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

Report = Callable[[str, float], None]  # what is being done, and the part of it that is done


@dataclass(frozen=True, kw_only=True)
class Work:
    prompts: list[list[int]]
    max_tokens: list[int]  # for each of them
    stop_token_ids: frozenset[int]
    questions: list[list[int]]  # the retrieval trials' prompts
    logits_file: Path  # the baseline writes a float32 row for each token, and the candidate reads
    forced: list[list[int]] | None = None  # the baseline's continuations, given to the candidate


@dataclass(kw_only=True)
class SideResult:
    """The lists have an entry for each prompt, and in it one for each generated token."""

    top_tokens: list[list[int]]  # what this side found likeliest
    kl: list[list[float]]  # from the baseline, in nats; the baseline's own are empty
    answers: list[list[int]] = field(default_factory=list)  # to the questions
    broken_tokens: int = 0  # whose logits held a NaN or an infinity
