"""One request of a trace, whatever its format."""

from dataclasses import dataclass

MAX_TOKENS = 10**8
MOONCAKE_BLOCK_TOKENS = 512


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
