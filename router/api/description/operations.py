"""What the OpenAPI document says of each route, beside what the types of its body say."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Schema = dict[str, Any]


class Operation(NamedTuple):
    method: str
    path: str
    name: str
    summary: str
    access: Literal["anyone", "api_key", "admin_token"] = "api_key"
    status: int = 200
    media_types: tuple[str, ...] = ("application/json",)
    # Those of its body that no type declares, or that may be written in more ways than one does.
    fields: Mapping[str, Schema] = {}
    required: tuple[str, ...] | None = None  # by default, what the types require
    query: Mapping[str, Schema] = {}


def _list_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _one_of(*options: Schema) -> Schema:
    return {"anyOf": list(options)}


_TEXT: Schema = {"type": "string"}
_OBJECT: Schema = {"type": "object"}
_IDS = _list_of({"type": "integer"})
_TEXT_OR_OBJECT = _one_of(_TEXT, _OBJECT)
_TEXT_OR_PARTS = _one_of(_TEXT, _list_of(_OBJECT))
_STREAMS = ("application/json", "text/event-stream")
_PLAIN = ("text/plain",)
_COMPLETION = {
    "prompt": _one_of(_TEXT, _IDS, _list_of(_one_of(_TEXT, _IDS))),
    "logprobs": _one_of({"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 20}),
}
_RESPONSE = {"input": _TEXT_OR_PARTS, "tools": _list_of(_OBJECT), "tool_choice": _TEXT_OR_OBJECT}
_TURN = {"role": _TEXT, "content": _TEXT_OR_PARTS}
_MESSAGE = {
    "system": _TEXT_OR_PARTS,
    "messages": _list_of(_OBJECT | {"properties": _TURN, "required": ["role", "content"]}),
}
_PAGE: dict[str, Schema] = {
    "after": _TEXT,
    "limit": {"type": "integer", "minimum": 1, "maximum": 100, "default": 20},
    "order": {"enum": ["asc", "desc"], "default": "desc"},
}
_EVENTS: dict[str, Schema] = {
    "stream": {"type": "boolean", "default": False},
    "starting_after": {"type": "integer", "minimum": -1},
}
# A chat's message, before it is put in one form.
CHAT_MESSAGE = {
    "role": {"enum": ["system", "developer", "user", "assistant", "tool", "function"]},
    "content": _one_of(_TEXT, _list_of(_TEXT_OR_OBJECT), {"type": "null"}),
}

OPERATIONS = {
    "OpenAI": (
        Operation(
            *("POST", "/v1/chat/completions", "createChatCompletion", "Answer a conversation"),
            media_types=_STREAMS,
            fields={"tool_choice": _TEXT_OR_OBJECT},
        ),
        Operation(
            *("POST", "/v1/completions", "createCompletion", "Continue prompts"),
            media_types=_STREAMS,
            fields=_COMPLETION,
            required=("prompt",),
        ),
        Operation("GET", "/v1/models", "listModels", "List the model's names"),
        Operation("GET", "/v1/models/{name}", "getModel", "Describe the model"),
    ),
    "Responses": (
        Operation(
            *("POST", "/v1/responses", "createResponse", "Make a response"),
            media_types=_STREAMS,
            fields=_RESPONSE,
        ),
        Operation(
            *("POST", "/v1/responses/input_tokens", "countInputTokens", "Count a prompt's tokens"),
            fields=_RESPONSE,
        ),
        Operation("POST", "/v1/responses/compact", "compact", "Always refused", status=404),
        Operation(
            *("GET", "/v1/responses/{id}", "getResponse", "Read a stored response, or its events"),
            media_types=_STREAMS,
            query=_EVENTS,
        ),
        Operation("DELETE", "/v1/responses/{id}", "deleteResponse", "Delete a stored response"),
        Operation(
            *("GET", "/v1/responses/{id}/input_items", "listInputItems", "List a response's input"),
            query=_PAGE,
        ),
        Operation("POST", "/v1/responses/{id}/cancel", "cancelResponse", "Cancel a response"),
    ),
    "Anthropic": (
        Operation(
            *("POST", "/v1/messages", "createMessage", "Answer a conversation"),
            media_types=_STREAMS,
            fields=_MESSAGE,
            required=("messages", "max_tokens"),
        ),
        Operation(
            *("POST", "/v1/messages/count_tokens", "countMessageTokens", "Count a prompt's tokens"),
            fields=_MESSAGE,
        ),
    ),
    "Tokenizer": (
        Operation(
            *("POST", "/tokenize", "tokenize", "Give the token ids of a prompt or of messages"),
            fields={"prompt": _TEXT},
            required=(),
        ),
        Operation("POST", "/detokenize", "detokenize", "Give the text of token ids"),
    ),
    "Admin": (
        Operation("GET", "/admin/status", "getStatus", "List the workers", "admin_token"),
        Operation("POST", "/admin/scale", "scale", "Set the counts of workers", "admin_token", 202),
        Operation("POST", "/admin/drain", "drain", "Drain a worker", "admin_token", 202),
        Operation("POST", "/admin/doctor", "doctor", "Run the workers' checks", "admin_token"),
        Operation("POST", "/admin/steps", "getSteps", "Read logs of steps", "admin_token"),
    ),
    "Server": (
        Operation("GET", "/healthz", "isLive", "Whether the router runs", "anyone", 200, _PLAIN),
        Operation("GET", "/readyz", "isReady", "Whether it can serve", "anyone", 200, _PLAIN),
        Operation("GET", "/health", "isHealthy", "The same as /readyz", "anyone", 200, _PLAIN),
        Operation("GET", "/metrics", "getMetrics", "Prometheus metrics", "anyone", 200, _PLAIN),
        Operation("GET", "/version", "getVersion", "The release", "anyone"),
        Operation("GET", "/openapi.json", "getOpenApi", "This document", "anyone"),
    ),
}
