"""Writes chunks and completions in OpenAI's forms."""

import time
import uuid
from typing import Any

import orjson

from splitserve.outputs import Choice, Chunk, Completion, usage_fields
from splitserve.router.openai_requests import Options

DONE = b"data: [DONE]\n\n"


def event(content: object) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"


def error_body(message: str, status: int, field: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": field, "code": status}}


class Reply:
    def __init__(self, model: str, chat: bool, options: Options) -> None:
        kind = "text_completion"
        if chat:
            kind = "chat.completion.chunk" if options.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._chat = chat
        self._options = options
        self._introduced: set[int] = set()

    def whole(self, completion: Completion) -> bytes:
        choices = [self._choice(i, choice) for i, choice in enumerate(completion.choices)]
        usage = usage_fields(completion.usage)
        return orjson.dumps(
            {**self._head, "choices": choices, "usage": usage, "route": completion.route}
        )

    def events(self, chunk: Chunk) -> bytes:
        content = {**self._head, "choices": [self._choice(chunk.index, chunk)]}
        if chunk.usage is None:
            return event(content)
        content["route"] = chunk.route
        if not self._options.stream_options.include_usage:
            return event(content)
        return event(content) + event(content | {"choices": [], "usage": usage_fields(chunk.usage)})

    def _choice(self, index: int, part: Chunk | Choice) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": index}
        if self._chat:
            role = {} if index in self._introduced else {"role": "assistant"}
            self._introduced.add(index)
            choice["delta" if self._options.stream else "message"] = role | {"content": part.text}
        else:
            choice["text"] = part.text
        choice["logprobs"], choice["finish_reason"] = None, part.finish_reason
        if self._options.return_token_ids:
            choice["token_ids"] = part.token_ids
        return choice
