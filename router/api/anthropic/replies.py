"""Writes chunks in Anthropic's forms: as events, or joined into one message."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from splitserve.core.outputs import Chunk, ToolCall, Usage, join_chunks
from splitserve.router.api.anthropic.signatures import signature_of
from splitserve.router.api.anthropic.tool_input import InputPieces, whole_input

Json = dict[str, Any]
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What is known of a reply before it begins."""

    id: str
    model: str
    prompt_tokens: int
    max_tokens: int  # as the client gave it
    max_model_len: int
    hides_thoughts: bool

    def head(self) -> Json:
        return {"id": self.id, "type": "message", "role": "assistant", "model": self.model}

    def ending(self, last: Chunk) -> Json:
        assert last.usage and last.finish_reason
        reason = _STOP_REASONS[last.finish_reason]
        is_full = last.usage.total_tokens >= self.max_model_len
        if reason == "max_tokens" and is_full and last.usage.completion_tokens < self.max_tokens:
            reason = "model_context_window_exceeded"
        if reason == "end_turn" and last.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        return {"stop_reason": reason, "stop_sequence": None}


def whole_message(reply: Reply, chunks: list[Chunk]) -> Json:
    whole = join_chunks(chunks)
    (choice,) = whole.choices
    content: list[Json] = []
    if thought := choice.reasoning_content:
        shown, hidden = ("", thought) if reply.hides_thoughts else (thought, "")
        content.append({"type": "thinking", "thinking": shown, "signature": signature_of(hidden)})
    if choice.text:
        content.append({"type": "text", "text": choice.text})
    for call in choice.tool_calls:
        is_cut = choice.finish_reason == "length" and call is choice.tool_calls[-1]
        content.append(_tool_use(call, whole_input(call.arguments, is_cut)))
    body = reply.head() | {"content": content} | reply.ending(chunks[-1])
    return body | {"usage": _usage(whole.usage), "route": whole.route}


class EventWriter:
    """It is given each of a reply's chunks once, in order. One block is open at a time."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._has_begun = False
        self._index = -1
        self._open_type: str | None = None
        self._hidden_thought: list[str] = []
        self._input = InputPieces()

    def events(self, chunk: Chunk) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield self._message_start(chunk.cached_tokens)
        # The rest of the open call was written before anything else in the chunk.
        for call in chunk.tool_calls:
            if not call.id:
                yield from self._arguments(self._input.push(call.arguments))
        if chunk.reasoning_content:
            yield from self._thought(chunk.reasoning_content)
        if chunk.text:
            if self._open_type != "text":
                yield from self._start_block({"type": "text", "text": ""})
            yield self._delta({"type": "text_delta", "text": chunk.text})
        for call in chunk.tool_calls:
            if call.id:
                yield from self._start_block(_tool_use(call, {}))
                yield from self._arguments(self._input.push(call.arguments))
        if chunk.usage:
            yield from self._stop_block()
            end = {"delta": self._reply.ending(chunk), "usage": _usage(chunk.usage)}
            yield {"type": "message_delta", **end, "route": chunk.route}
            yield {"type": "message_stop"}

    def _message_start(self, cached_tokens: int) -> Json:
        """It waits for the first token, since some clients read the prompt's usage only here."""
        prompt_tokens = self._reply.prompt_tokens
        usage = Usage(prompt_tokens=prompt_tokens, completion_tokens=0, cached_tokens=cached_tokens)
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = self._reply.head() | empty
        return {"type": "message_start", "message": message | {"usage": _usage(usage)}}

    def _thought(self, piece: str) -> Iterator[Json]:
        if self._open_type != "thinking":
            yield from self._start_block({"type": "thinking", "thinking": "", "signature": ""})
        if self._reply.hides_thoughts:
            self._hidden_thought.append(piece)
        else:
            yield self._delta({"type": "thinking_delta", "thinking": piece})

    def _arguments(self, piece: str) -> Iterator[Json]:
        if piece:
            yield self._delta({"type": "input_json_delta", "partial_json": piece})

    def _start_block(self, block: Json) -> Iterator[Json]:
        yield from self._stop_block()
        self._index += 1
        self._open_type = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _stop_block(self) -> Iterator[Json]:
        if self._open_type == "thinking":
            signature = signature_of("".join(self._hidden_thought))
            self._hidden_thought.clear()
            yield self._delta({"type": "signature_delta", "signature": signature})
        elif self._open_type == "tool_use":
            yield from self._arguments(self._input.flush())
            self._input = InputPieces()
        if self._open_type:
            yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _usage(usage: Usage) -> Json:
    """The three counts of input add up to the prompt. Filling the cache costs nothing extra."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
