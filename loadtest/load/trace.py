"""What the readers of all trace formats are given, and what they give back."""

from dataclasses import dataclass
from typing import Literal

from splitserve.core.errors import SplitserveError

MAX_TOKENS = 10**8
MOONCAKE_BLOCK_TOKENS = 512
TimeUnit = Literal["s", "ms", "us"]


class TraceError(SplitserveError):
    """The trace cannot be read, or not without a guess."""


@dataclass(frozen=True, slots=True)
class TraceRequest:
    time_s: float | None  # None in every request of a trace that has no times
    prompt_tokens: int
    output_tokens: int
    block_ids: tuple[int, ...]  # empty where the trace says nothing of prefixes
    block_tokens: int = MOONCAKE_BLOCK_TOKENS  # what one of those names
    choices: int = 1
    tenant: int | None = None  # only a router's recording tells it
    conversation: int | None = None  # equal in the requests that must stay with one tenant
    next_turns: tuple[tuple[int, int], ...] = ()  # the new prompt and output tokens of each


@dataclass(frozen=True, slots=True, kw_only=True)
class TraceHints:
    """What the user's flags add to a file."""

    time_unit: TimeUnit | None = None
    block_tokens: int | None = None
    has_pace: bool = False  # a rate, a concurrency or a search stands in for missing times

    def refuse_time_unit(self, reason: str) -> None:
        if self.time_unit:
            raise TraceError(f"--trace-time-unit does not apply, since {reason}")

    def refuse_block_size(self, reason: str) -> None:
        if self.block_tokens:
            raise TraceError(f"--trace-block-size does not apply, since {reason}")
