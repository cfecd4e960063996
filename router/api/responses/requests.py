"""Reads the body of a request to the Responses API."""

from typing import Any, NamedTuple, NoReturn

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.sampling import StructuredOutputs, parse
from splitserve.router.api.http.bodies import load_object
from splitserve.router.api.responses.items import Item, read_input
from splitserve.router.api.responses.options import LOGPROBS, ResponseOptions
from splitserve.router.api.responses.tools import Toolset


class ResponseRequest(NamedTuple):
    options: ResponseOptions
    items: list[Item]
    tools: Toolset
    body: bytes  # only of a background request, which another router may have to read again


def read_request(body: bytes, ignored: set[str]) -> ResponseRequest:
    """It adds to `ignored` the unknown fields that it passes over."""
    values = load_object(body)
    options = parse(ResponseOptions, values, ignored)
    _check(options)
    if "input" not in values and not (options.previous_response_id or options.instructions):
        raise InvalidRequestError("input is required", "input")
    return ResponseRequest(
        options.model_copy(update=_under_common_names(options)),
        read_input(values.get("input", [])),
        Toolset(values.get("tools", []), values.get("tool_choice", "auto"), ignored),
        body if options.background else b"",
    )


def _check(options: ResponseOptions) -> None:
    def refuse(name: str, problem: str) -> NoReturn:
        raise InvalidRequestError(f"{name}: {problem}", name)

    if options.n != 1:
        refuse("n", "a response has one answer; use /v1/chat/completions for more")
    if options.prompt_logprobs is not None:
        refuse("prompt_logprobs", "a response has no place for them; use /v1/chat/completions")
    if options.background and not options.store:
        refuse("background", "it needs store to be true")
    if options.structured_outputs and options.text.format.type != "text":
        refuse("text.format", "set it or structured_outputs, not both")
    if options.max_output_tokens and options.max_tokens not in (None, options.max_output_tokens):
        refuse("max_output_tokens", "it differs from max_tokens; set one of them")


def _under_common_names(options: ResponseOptions) -> dict[str, Any]:
    """What this API has its own words for, as `RequestOptions` calls it."""
    changes: dict[str, Any] = {}
    if options.max_output_tokens:
        changes["max_tokens"] = options.max_output_tokens
    if LOGPROBS in options.include or options.top_logprobs:
        changes["logprobs"] = True
    if options.text.format.type != "text":
        schema = options.text.format.answer_schema
        structured = StructuredOutputs.model_construct(json=schema, json_object=schema is None)
        changes["structured_outputs"] = structured
    if options.prompt_cache_options.ttl and not options.prompt_cache_retention:
        changes["prompt_cache_retention"] = "24h"
    elif options.previous_response_id and not options.prompt_cache_retention:
        changes["prompt_cache_retention"] = "in_memory"  # a conversation is likely to go on
    return changes
