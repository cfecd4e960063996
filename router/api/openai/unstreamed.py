"""Joins a stream into an unstreamed reply. Its long lists are kept as JSON from the start.

As objects, a reply's logprobs would take ten times the memory, and seconds to write at its end.
"""

import io
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import orjson

from splitserve.core.outputs import Chunk, ToolCall, join_calls, usage_fields
from splitserve.router.api.openai.replies import Reply

_PIECE_BYTES = 256 * 1024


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
    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._choices = defaultdict[int, _Choice](_Choice)
        self._last: Chunk | None = None

    def add(self, chunk: Chunk) -> None:
        reply, choice, self._last = self._reply, self._choices[chunk.index], chunk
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
