"""Reads ShareGPT's conversations, which are text with no times, as lengths."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from splitserve.loadtest.load.trace import TraceError, TraceRequest

# No tokenizer is at hand for another's server, and a baseline must hold for any model.
_BYTES_PER_TOKEN = 4
_LISTS = ("conversations", "conversation", "messages")
_ANSWERERS = {"gpt", "chatgpt", "bing", "bard", "assistant", "model", "function_call"}
_ASKERS = {"human", "user", "system", "tool", "function", "observation"}


def is_conversation(fields: Mapping[str, Any]) -> bool:
    return "inputlength" not in fields and any(isinstance(fields.get(n), list) for n in _LISTS)


def read_conversations(
    objects: Iterable[tuple[int, Mapping[str, Any]]], noun: str
) -> tuple[list[TraceRequest], str]:
    """A request for each conversation, and how they were read, in words."""
    requests = []
    unanswered = 0
    for number, fields in objects:
        try:
            turns = list(_turns(fields))
        except TraceError as error:
            raise TraceError(f"{noun} {number} {error}") from None
        if turns:
            requests.append(TraceRequest(None, *turns[0], (), next_turns=tuple(turns[1:])))
        else:
            unanswered += 1
    if not requests:
        raise TraceError("it holds no conversation with both a question and an answer")
    reading = (
        f"ShareGPT's: {len(requests):,} conversations; no times, so --rate sets them; "
        f"lengths estimated at {_BYTES_PER_TOKEN} bytes a token"
    )
    if unanswered:
        reading += f"; without {unanswered:,} that have no answer"
    return requests, reading


def _turns(fields: Mapping[str, Any]) -> Iterator[tuple[int, int]]:
    """Long conversations were published in parts, so one may begin with an answer, as its past."""
    prompt_bytes = output_bytes = 0
    is_asked = False
    for role, size in _messages(fields):
        if role in _ANSWERERS and is_asked:
            output_bytes += size
            continue
        if output_bytes:
            yield _tokens(prompt_bytes), _tokens(output_bytes)
            prompt_bytes = output_bytes = 0
        prompt_bytes += size
        is_asked = is_asked or role in ("human", "user")
    if output_bytes:
        yield _tokens(prompt_bytes), _tokens(output_bytes)


def _messages(fields: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """Who wrote each, and how many bytes."""
    messages = next((fields[name] for name in _LISTS if isinstance(fields.get(name), list)), None)
    if messages is None:
        raise TraceError("has no list of conversations")
    for message in messages:
        parts = {k.lower(): v for k, v in message.items()} if isinstance(message, dict) else {}
        role = str(parts.get("from") or parts.get("role")).strip().lower()
        texts = [parts[name] for name in ("value", "content") if name in parts]
        if not texts or not isinstance(texts[0], str | int | None):
            raise TraceError("has a message with no text in its value or content")
        if role not in _ANSWERERS | _ASKERS:
            raise TraceError(f"has a message from {role[:40]!r}, which is neither human nor gpt")
        yield role, len(str(texts[0] or "").encode(errors="replace"))


def _tokens(size_bytes: int) -> int:
    return max(1, -(-size_bytes // _BYTES_PER_TOKEN))
