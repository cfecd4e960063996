"""Writes chunks in OpenAI's forms."""

import time
from typing import Any

import orjson

from splitserve.core.outputs import Chunk, ToolCall, usage_fields
from splitserve.router.api.openai.logprobs import LogprobWriter
from splitserve.router.api.openai.options import OpenAIOptions

DONE = b"data: [DONE]\n\n"


def event(content: object) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"


class Reply:
    def __init__(
        self,
        request_id: str,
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
            "id": request_id,
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self.id = request_id
        self.chat = chat
        self.options = options
        self.logprobs = LogprobWriter(chat, options, special_ids)
        self._introduced: set[int] = set()
        self._prompt_tokens, self._completion_tokens = prompt_tokens, 0

    def events(self, chunk: Chunk) -> bytes:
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
            return event(content)
        content["route"] = chunk.route
        if not options.stream_options.include_usage:
            return event(content)
        return event(content) + event(content | {"choices": [], "usage": usage_fields(chunk.usage)})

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
