"""What a request gives back, in the router and in the client alike."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # prompt tokens that no worker computed for this request
    reasoning_tokens: int = 0  # those of the completion tokens that were thought

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


def usage_fields(usage: Usage) -> dict[str, Any]:
    """As both APIs spell it."""
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


@dataclass(frozen=True, slots=True, kw_only=True)
class Route:
    shape: str
    reason: str
    prefill_worker: str | None
    decode_worker: str
    transferred_tokens: int
    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    predicted_ttft_ms: float


@dataclass(slots=True)
class Logprob:
    token_id: int
    token: str
    token_bytes: bytes  # unlike `token`, exact for a part of a character
    logprob: float | None  # None for a prompt's first token
    top: list["Logprob"]  # the likeliest tokens in its place, best first


@dataclass(slots=True, kw_only=True)
class ToolCall:
    """In a stream, a call's first part has its id and name, and its arguments come in pieces."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(slots=True, kw_only=True)
class Chunk:
    """The new part of answer `index`. The stream's last chunk has `usage` and `route`."""

    text: str
    token_ids: list[int]
    index: int = 0
    finish_reason: str | None = None
    usage: Usage | None = None
    route: Route | None = None
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    resume_token: str = field(default="", compare=False, repr=False)  # to go on after this chunk
    # These two are only in the router.
    stop_string: str | None = None  # that ended the answer
    cached_tokens: int = 0  # of the first prompt, as known so far; `usage` has the final count


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice:
    text: str
    token_ids: list[int]
    finish_reason: str
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """A whole reply. `text`, `token_ids` and `finish_reason` are those of the first choice."""

    choices: list[Choice]
    usage: Usage
    route: Route

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> str:
        return self.choices[0].finish_reason


def join_chunks(chunks: list[Chunk]) -> Completion:
    """An unstreamed reply is the joined stream."""
    by_index: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        by_index.setdefault(chunk.index, []).append(chunk)
    choices = [
        Choice(
            text="".join(part.text for part in parts),
            token_ids=[token for part in parts for token in part.token_ids],
            finish_reason=parts[-1].finish_reason or "",
            logprobs=[entry for part in parts for entry in part.logprobs],
            prompt_logprobs=[entry for part in parts for entry in part.prompt_logprobs],
            reasoning_content="".join(part.reasoning_content for part in parts),
            tool_calls=join_calls([call for part in parts for call in part.tool_calls]),
        )
        for _, parts in sorted(by_index.items())
    ]
    assert chunks[-1].usage and chunks[-1].route
    return Completion(choices=choices, usage=chunks[-1].usage, route=chunks[-1].route)


def join_calls(parts: list[ToolCall]) -> list[ToolCall]:
    calls: dict[int, ToolCall] = {}
    for part in parts:
        calls.setdefault(part.index, replace(part, arguments="")).arguments += part.arguments
    return list(calls.values())
