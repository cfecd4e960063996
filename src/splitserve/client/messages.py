"""Writes a client's arguments as the public protos, and reads the responses."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from splitserve.core.errors import InvalidRequestError
from splitserve.core.outputs import Chunk, Logprob, Route, ToolCall, Usage
from splitserve.v1 import inference_pb2 as pb

Request = TypeVar("Request", bound=Message)
_ON_THE_REQUEST = (
    *("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "reasoning_effort", "resume_token"),
)


def generate_request(prompt: Any, options: Mapping[str, Any]) -> pb.GenerateRequest:
    return _fill(pb.GenerateRequest(), {"prompt": prompt, **options}, _ON_THE_REQUEST)


def tokenize_request(prompt: Any, options: Mapping[str, Any]) -> pb.TokenizeRequest:
    return _fill(pb.TokenizeRequest(), {"prompt": prompt, **options}, tuple(options))


def detokenize_request(token_ids: Sequence[int]) -> pb.DetokenizeRequest:
    return _fill(pb.DetokenizeRequest(), {"token_ids": token_ids}, ("token_ids",))


def read_chunk(response: pb.GenerateResponse) -> Chunk:
    chunk = Chunk(
        text=response.text,
        token_ids=list(response.token_ids),
        index=response.index,
        finish_reason=response.finish_reason or None,
        logprobs=[*map(_logprob, response.logprobs)],
        prompt_logprobs=[*map(_logprob, response.prompt_logprobs)],
        reasoning_content=response.reasoning_content,
        tool_calls=[
            ToolCall(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
            for call in response.tool_calls
        ],
        resume_token=response.resume_token,
    )
    if response.HasField("usage"):
        usage, route = response.usage, response.route
        chunk.usage = Usage(
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            cached_tokens=usage.prompt_tokens_details.cached_tokens,
            reasoning_tokens=usage.completion_tokens_details.reasoning_tokens,
        )
        fields = {name: getattr(route, name) for name in Route.__dataclass_fields__}
        fields["prefill_worker"] = route.prefill_worker or None
        chunk.route = Route(**fields)
    return chunk


def _fill(
    request: Request, arguments: Mapping[str, Any], outside_sampling: Sequence[str]
) -> Request:
    for name, value in arguments.items():
        try:
            if name == "prompt":
                fields = _prompt_fields(value)
            else:
                fields = {name: None if value is None else _proto_value(name, value)}
                fields = fields if name in outside_sampling else {"sampling": fields}
            request.MergeFrom(type(request)(**fields))
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InvalidRequestError(f"{name}: {problem}", name) from None
    return request


def _prompt_fields(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    first = next(iter(prompt), None)
    if isinstance(first, Mapping):
        return {"messages": [_message(message) for message in prompt]}
    if isinstance(first, Sequence):
        return {"prompts": [{"text" if isinstance(p, str) else "token_ids": p} for p in prompt]}
    return {"token_ids": prompt}


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    """Its calls may be in OpenAI's form, or be those of a reply."""
    calls = [
        {"id": call.id, "name": call.name, "arguments": call.arguments}
        if isinstance(call, ToolCall)
        else {"id": call.get("id"), **call["function"]}
        for call in message.get("tool_calls") or ()
    ]
    calls = [call | {"arguments": _json(call.get("arguments", {}))} for call in calls]
    fields = {name: value for name, value in message.items() if value not in (None, [])}
    if isinstance(parts := fields.get("content"), list):
        fields["content"] = "\n".join(part["text"] for part in parts)
    return fields | {"tool_calls": calls}


def _proto_value(name: str, value: Any) -> Any:
    if name == "stop" and isinstance(value, str):
        return [value]
    if name == "bad_words" and isinstance(value, str):  # protobuf would take it letter by letter
        raise TypeError("must be a list of words")
    if name == "allowed_token_ids" and len(value) == 0:  # which gRPC would send as unset
        raise ValueError("it is empty; leave it out to allow every token")
    if name == "structured_outputs" and "json" in value:
        return {**value, "json": _json(value["json"])}
    if name == "tools":
        functions = [tool["function"] for tool in value]
        return [{**f, "parameters": _json(f.get("parameters"))} for f in functions]
    if name == "tool_choice" and isinstance(value, Mapping):
        if (tool := value["function"]["name"]) in ("auto", "none", "required"):
            raise ValueError(f"gRPC cannot force a tool named {tool}")
        return tool
    return _json(value) if name == "chat_template_kwargs" else value


def _json(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)


def _logprob(entry: pb.Logprob) -> Logprob:
    value = entry.logprob if entry.HasField("logprob") else None
    return Logprob(entry.token_id, entry.token, entry.raw_token, value, [*map(_logprob, entry.top)])
