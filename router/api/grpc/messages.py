"""Reads the public protos into the router's inputs, and writes its chunks as protos."""

from dataclasses import asdict
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from splitserve.core.errors import InvalidRequestError
from splitserve.core.outputs import Chunk, Logprob, Route, usage_fields
from splitserve.core.requests.chat import MAX_CALLS, MAX_MESSAGES, MAX_TOOLS, TOOL_MODES, Chat
from splitserve.core.requests.sampling import (
    MAX_ANSWERS,
    MAX_BAD_WORDS,
    MAX_CHOICES,
    MAX_KEYS,
    MAX_TOKEN_IDS,
    RequestOptions,
    TokenIds,
    check_count,
    parse,
)
from splitserve.router.admission.prompts import Prompt
from splitserve.router.api.grpc.methods import decode
from splitserve.v1 import inference_pb2 as pb

_SOURCES = ("prompt", "messages", "token_ids", "prompts")
# Checked before a list is copied, for an entry takes two bytes to send and microseconds to read.
_MOST_ENTRIES = {
    "messages": MAX_MESSAGES,
    "tools": MAX_TOOLS,
    "prompts": MAX_ANSWERS,
    "token_ids": MAX_TOKEN_IDS,
    "allowed_token_ids": MAX_TOKEN_IDS,
    "bad_words": MAX_BAD_WORDS,
    "logit_bias": MAX_KEYS,
    "choice": MAX_CHOICES,
}


def read_generate(request: bytes) -> tuple[list[Prompt], RequestOptions, str]:
    """The last is its resume token, or is empty."""
    values = _fields_of(decode(pb.GenerateRequest, request))
    sampling = parse(RequestOptions, values.pop("sampling", {}))
    resume_token = values.pop("resume_token", "")
    return _read_prompts(values), sampling, resume_token


def read_tokenize(request: bytes) -> tuple[Prompt, bool | None]:
    values = _fields_of(decode(pb.TokenizeRequest, request))
    add_special_tokens = values.pop("add_special_tokens", None)
    return _read_prompts(values)[0], add_special_tokens


def read_detokenize(request: bytes) -> TokenIds:
    values = _fields_of(decode(pb.DetokenizeRequest, request))
    return TokenIds(ids=values.get("token_ids", []), field="token_ids")


def _fields_of(message: Message, name: str = "the request") -> dict[str, Any]:
    """Those that are set, as plain values. One from a newer client is never dropped silently."""
    if len(unknown := UnknownFieldSet(message)):
        raise InvalidRequestError(f"field {unknown[0].field_number} of {name} is not supported")
    values: dict[str, Any] = {}
    for field, value in message.ListFields():
        if most := _MOST_ENTRIES.get(field.name):
            check_count(field.name, len(value), most)
        if field.name == "messages":
            check_count("messages", sum(len(m.tool_calls) for m in value), MAX_CALLS, "tool calls")
        if field.message_type is None:
            values[field.name] = value[:] if field.is_repeated else value
        elif field.message_type.GetOptions().map_entry:
            values[field.name] = dict(value)
        elif field.is_repeated:
            values[field.name] = [_fields_of(item, field.name) for item in value]
        else:
            values[field.name] = _fields_of(value, field.name)
    return values


def _read_prompts(values: dict[str, Any]) -> list[Prompt]:
    """`values` are a request's fields, less those that are not about its prompts."""
    given = [name for name in _SOURCES if name in values]
    if len(given) != 1:
        found = " and ".join(given) or "none"
        raise InvalidRequestError(f"set exactly one of {', '.join(_SOURCES)}; got {found}")
    if "messages" in values:
        return [_chat(values)]
    if stray := min(values.keys() - {*given}, default=None):
        raise InvalidRequestError(f"{stray}: goes with messages, not with {given[0]}", stray)
    if "prompt" in values:
        return [values["prompt"]]
    return [_prompt(prompt, given[0]) for prompt in values.get("prompts", [values])]


def write_chunk(chunk: Chunk, resume_token: str) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        text=chunk.text,
        token_ids=chunk.token_ids,
        index=chunk.index,
        finish_reason=chunk.finish_reason or "",
        resume_token=resume_token,
    )
    if chunk.logprobs or chunk.prompt_logprobs:
        response.logprobs.extend(map(_logprob, chunk.logprobs))
        response.prompt_logprobs.extend(map(_logprob, chunk.prompt_logprobs))
    if chunk.reasoning_content or chunk.tool_calls:
        response.reasoning_content = chunk.reasoning_content
        response.tool_calls.extend(pb.ToolCall(**asdict(call)) for call in chunk.tool_calls)
    if chunk.usage and chunk.route:
        route = {name: getattr(chunk.route, name) for name in Route.__dataclass_fields__}
        response.usage.CopyFrom(pb.Usage(**usage_fields(chunk.usage)))
        response.route.CopyFrom(pb.Route(**route))
    return response


def _prompt(values: dict[str, Any], field: str) -> Prompt:
    if len(values) > 1:
        raise InvalidRequestError(f"{field}: each has text or token_ids, not both", field)
    return values.get("text") or TokenIds(ids=values.get("token_ids", []), field=field)


def _chat(values: dict[str, Any]) -> Chat:
    for message in values["messages"]:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                {
                    "id": call.get("id", ""),
                    "type": "function",
                    "function": {key: call.get(key, "") for key in ("name", "arguments")},
                }
                for call in calls
            ]
    values["tools"] = [{"type": "function", "function": tool} for tool in values.get("tools", ())]
    if values.get("tool_choice", "auto") not in TOOL_MODES:
        values["tool_choice"] = {"type": "function", "function": {"name": values["tool_choice"]}}
    return parse(Chat, values)


def _logprob(entry: Logprob) -> pb.Logprob:
    return pb.Logprob(
        token_id=entry.token_id,
        token=entry.token,
        raw_token=entry.token_bytes,
        logprob=entry.logprob,
        top=map(_logprob, entry.top),
    )
