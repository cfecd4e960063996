"""Writes chunks in OpenAI's forms: as events, or joined into one reply."""

import io
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import orjson

from splitserve.core.outputs import Chunk, ToolCall, join_calls, usage_fields
from splitserve.router.api.http.replies import event
from splitserve.router.api.openai.logprobs import LogprobWriter
from splitserve.router.api.openai.options import OpenAIOptions
from splitserve.router.streams.cursor import Cursor

DONE = b"data: [DONE]\n\n"
_PIECE_BYTES = 256 * 1024


class Reply:
    def __init__(
        self,
        cursor: Cursor,
        model: str,
        chat: bool,
        options: OpenAIOptions,
        prompt_tokens: int,
        special_ids: frozenset[int],
    ) -> None:
        kind = "text_completion"
        if chat:
            kind = "chat.completion.chunk" if options.stream else "chat.completion"
        self.head: dict[str, Any] = {
            "id": cursor.reply_id,
            "object": kind,
            "created": cursor.created_s,
            "model": model,
        }
        self.id = cursor.reply_id
        self.chat = chat
        self.options = options
        self.logprobs = LogprobWriter(chat, options, special_ids)
        self._introduced: set[int] = set()
        self._prompt_tokens = prompt_tokens
        self._completion_tokens = 0

    def events(self, chunk: Chunk) -> list[bytes]:
        options, choice = self.options, self.choice(chunk)
        if options.logprobs:
            choice["logprobs"] = self.logprobs.of_answer(chunk)
        if options.return_token_ids:
            choice["token_ids"] = chunk.token_ids
        if chunk.prompt_logprobs and options.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self.logprobs.of_prompt(chunk)
        content: dict[str, Any] = {**self.head, "choices": [choice]}
        if options.stream_options.continuous_usage_stats:
            self._completion_tokens += len(chunk.token_ids)
            content["usage"] = {
                "prompt_tokens": self._prompt_tokens,
                "completion_tokens": self._completion_tokens,
                "total_tokens": self._prompt_tokens + self._completion_tokens,
            }
        if chunk.usage is None:
            return [event(content)]
        content["route"] = chunk.route
        if not options.stream_options.include_usage:
            return [event(content)]
        usage = {"choices": [], "usage": usage_fields(chunk.usage)}
        return [event(content), event(content | usage)]

    def choice(self, chunk: Chunk) -> dict[str, Any]:
        """Without its lists of token ids and logprobs."""
        choice: dict[str, Any] = {"index": chunk.index}
        if self.chat:
            choice["delta" if self.options.stream else "message"] = self._message(chunk)
        else:
            choice["text"] = chunk.text
        choice["logprobs"] = None
        choice["finish_reason"] = chunk.finish_reason
        return choice

    def _message(self, chunk: Chunk) -> dict[str, Any]:
        message: dict[str, Any] = {} if chunk.index in self._introduced else {"role": "assistant"}
        self._introduced.add(chunk.index)
        message["content"] = chunk.text if chunk.text or not chunk.tool_calls else None
        if chunk.reasoning_content and self.options.include_reasoning:
            message["reasoning_content"] = chunk.reasoning_content
        if chunk.tool_calls:
            message["tool_calls"] = [self._tool_call(call) for call in chunk.tool_calls]
        return message

    def _tool_call(self, call: ToolCall) -> dict[str, Any]:
        written: dict[str, Any] = {"index": call.index} if self.options.stream else {}
        if not call.id:
            return written | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return written | {"id": call.id, "type": "function", "function": function}


class _JsonArray:
    def __init__(self) -> None:
        self._items = bytearray()

    def extend(self, items: list[Any]) -> None:
        if items and self._items:
            self._items += b","
        self._items += orjson.dumps(items)[1:-1]

    def pieces(self) -> Iterator[bytes | memoryview]:
        items = memoryview(self._items)
        yield b"["
        yield from (items[at : at + _PIECE_BYTES] for at in range(0, len(items), _PIECE_BYTES))
        yield b"]"


class _Choice:
    def __init__(self) -> None:
        self.text, self.reasoning = io.StringIO(), io.StringIO()
        self.tool_calls: list[ToolCall] = []
        self.finish_reason: str | None = None
        self.token_ids, self.prompt_logprobs = _JsonArray(), _JsonArray()
        self.logprobs = defaultdict[str, _JsonArray](_JsonArray)


class WholeReply:
    """Joins a stream into an unstreamed reply. Its long lists are kept as JSON from the start.

    As objects, its logprobs would take ten times the memory, and seconds to write at its end.
    """

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._choices = defaultdict[int, _Choice](_Choice)
        self._last: Chunk | None = None

    def add(self, chunk: Chunk) -> None:
        self._last = chunk
        reply, choice = self._reply, self._choices[chunk.index]
        choice.text.write(chunk.text)
        choice.reasoning.write(chunk.reasoning_content)
        choice.tool_calls += chunk.tool_calls
        choice.finish_reason = chunk.finish_reason
        if reply.options.return_token_ids:
            choice.token_ids.extend(chunk.token_ids)
        if reply.options.logprobs:
            for name, items in reply.logprobs.of_answer(chunk).items():
                choice.logprobs[name].extend(items)
        if chunk.prompt_logprobs and reply.options.prompt_logprobs is not None:
            choice.prompt_logprobs.extend(reply.logprobs.of_prompt(chunk))

    def pieces(self) -> Iterator[bytes | memoryview]:
        """Of the body, once the stream has ended. None takes long to make or to send."""
        reply, last = self._reply, self._last
        assert last and last.usage
        body = reply.head | {"choices": map(self._choice, sorted(self._choices))}
        body |= {"usage": usage_fields(last.usage), "route": last.route}
        if reply.chat and reply.options.prompt_logprobs is not None:
            body["prompt_logprobs"] = self._choices[0].prompt_logprobs
        return _pieces(body)

    def _choice(self, index: int) -> dict[str, Any]:
        reply, choice = self._reply, self._choices[index]
        joined = Chunk(
            index=index,
            text=choice.text.getvalue(),
            token_ids=[],
            finish_reason=choice.finish_reason,
            reasoning_content=choice.reasoning.getvalue(),
            tool_calls=join_calls(choice.tool_calls),
        )
        written = reply.choice(joined)
        if reply.options.logprobs:
            written["logprobs"] = choice.logprobs
        if reply.options.return_token_ids:
            written["token_ids"] = choice.token_ids
        if not reply.chat and reply.options.prompt_logprobs is not None:
            written["prompt_logprobs"] = choice.prompt_logprobs
        return written


def _pieces(value: object) -> Iterator[bytes | memoryview]:
    """A value as JSON. An iterator is an array whose items are made one at a time."""
    if isinstance(value, _JsonArray):
        yield from value.pieces()
    elif isinstance(value, dict):
        yield b"{"
        for index, (name, item) in enumerate(value.items()):
            yield (b"," if index else b"") + orjson.dumps(name) + b":"
            yield from _pieces(item)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," if index else b""
            yield from _pieces(item)
        yield b"]"
    else:
        yield orjson.dumps(value)
