"""The response object from its creation to its end, and the events of its stream."""

import time
from collections.abc import Mapping
from typing import Any

from splitserve.core.outputs import Chunk, Usage
from splitserve.router.api.http.errors import message_of, status_of
from splitserve.router.api.responses.options import ENCRYPTED_REASONING
from splitserve.router.api.responses.output import Output
from splitserve.router.api.responses.output_items import Event
from splitserve.router.api.responses.requests import ResponseRequest
from splitserve.text.tokenizer import Tokenizer

_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
_ECHOED = (
    *("instructions", "previous_response_id", "store", "background", "metadata"),
    *("parallel_tool_calls", "top_logprobs", "truncation"),
)


def failure(message: str, code: str = "server_error") -> dict[str, Any]:
    """The fields of a response that has failed."""
    return {"status": "failed", "error": {"code": code, "message": message}}


def failure_of(error: Exception) -> dict[str, Any]:
    return failure(message_of(error), _ERROR_CODES.get(status_of(error), "server_error"))


def last_event(response: dict[str, Any]) -> Event:
    """The API has no event for a cancellation."""
    status = response["status"]
    return _event("incomplete" if status == "cancelled" else status, response)


class Reply:
    """Each step returns its events, which have no numbers yet."""

    def __init__(
        self,
        response_id: str,
        created_s: int,
        model: str,
        request: ResponseRequest,
        tokenizer: Tokenizer,
    ) -> None:
        options = request.options
        self.response: dict[str, Any] = {
            "id": response_id,
            "object": "response",
            "created_at": created_s,
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": model,
            "output": [],
            "usage": None,
        } | _echo(request, tokenizer.defaults)
        self._output = Output(
            response_id,
            request.tools.callees,
            ENCRYPTED_REASONING in options.include,
            tokenizer.special_ids if options.skip_special_tokens else frozenset(),
        )

    @property
    def has_ended(self) -> bool:
        return bool(self.response["status"] != "in_progress")

    def begin(self) -> list[Event]:
        return [_event("created", self.response), _event("in_progress", self.response)]

    def add(self, chunk: Chunk) -> list[Event]:
        events = self._output.add(chunk)
        if chunk.usage:
            self.response |= {"usage": _usage(chunk.usage), "route": chunk.route}
            if chunk.finish_reason == "length":
                details = {"reason": "max_output_tokens"}
                events += self._end({"status": "incomplete", "incomplete_details": details})
            else:
                events += self._end({"status": "completed", "completed_at": int(time.time())})
        return events

    def fail(self, error: Exception) -> list[Event]:
        return self._end(failure_of(error))

    def _end(self, outcome: dict[str, Any]) -> list[Event]:
        last_status = "completed" if outcome["status"] == "completed" else "incomplete"
        events = [] if self.has_ended else self._output.end(last_status)
        self.response |= outcome | {"output": self._output.items}
        return events


def _event(name: str, response: dict[str, Any]) -> Event:
    return {"type": f"response.{name}", "response": response}


def _echo(request: ResponseRequest, model_defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters that a response repeats."""
    options = request.options
    echoed = {name: getattr(options, name) for name in _ECHOED}
    for name in ("temperature", "top_p"):
        value = getattr(options, name)
        is_given = name in options.model_fields_set
        echoed[name] = value if is_given else model_defaults.get(name, value)
    retention = options.prompt_cache_retention
    return echoed | {
        "max_output_tokens": options.max_tokens,
        "reasoning": {"effort": options.reasoning.effort, "summary": None},
        "text": {"format": options.text.format.echo(), "verbosity": options.text.verbosity},
        "tools": request.tools.echoed_tools,
        "tool_choice": request.tools.echoed_choice,
        "prompt_cache_key": options.prompt_cache_key or None,
        "prompt_cache_retention": retention and retention.replace("-", "_"),
    }


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        # Caching is never charged apart, so no token counts as written.
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }
