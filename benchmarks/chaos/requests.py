"""Every kind of request, on every protocol, as a function of a seed. Each fits in 512 tokens."""

import random
from typing import Any, NamedTuple

TENANTS = ("normal", "low")  # each is also its key and its priority
_RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "sizes": {"type": "array", "items": {"enum": ["small", "large"]}, "minItems": 4},
    },
    "required": ["name", "sizes"],
}
_FUNCTION = {"name": "order", "parameters": _RECORD, "strict": True}
_KINDS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0, "ignore_eos": True},
    "long": {"temperature": 0.8, "max_tokens": 160, "ignore_eos": True},
    "sampled": {"temperature": 0.9, "top_p": 0.9, "ignore_eos": True},
    "penalised": {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "min_tokens": 16},
    "stopped": {"stop": ["zz", "\n\n"], "min_tokens": 8},
    "parallel": {"n": 3, "ignore_eos": True},
    "scored": {"logprobs": True, "top_logprobs": 2, "ignore_eos": True},
    "echoed": {"logprobs": True, "echo": True, "ignore_eos": True},
    "json": {"structured_outputs": {"json": _RECORD}},
    "regex": {"structured_outputs": {"regex": "([a-z]{2,6} ){20}"}, "n": 2},
    "beams": {"use_beam_search": True, "n": 2, "max_tokens": 16},
    "chat": {"temperature": 0.7},
    "call": {"tools": [{"type": "function", "function": _FUNCTION}], "tool_choice": "required"},
}
_CHATS = ("chat", "call")
_KINDS_OF = {
    "gRPC": list(_KINDS),
    "completions": [kind for kind in _KINDS if kind not in (*_CHATS, "beams")],
    "chat/completions": [kind for kind in _KINDS if kind not in ("echoed", "beams")],
    "messages": list(_CHATS),
    "responses": list(_CHATS),
}
_SHARES = {"gRPC": 5, "completions": 1.5, "chat/completions": 1.5, "messages": 1, "responses": 1}


class Request(NamedTuple):
    kind: str
    protocol: str  # gRPC, or a path under /v1
    body: dict[str, Any]  # for gRPC, the client's arguments
    tenant: str


def mixed_requests(count: int, rng: random.Random) -> list[Request]:
    stems = [rng.choices(range(256), k=length) for length in (0, 0, 48, 160)]
    requests = []
    for index, protocol in enumerate(rng.choices(list(_SHARES), list(_SHARES.values()), k=count)):
        kind = rng.choice(_KINDS_OF[protocol])
        prompt: Any = rng.choice(stems) + rng.choices(range(256), k=rng.choice([5, 17, 40, 130]))
        if kind in _CHATS or protocol == "chat/completions":
            prompt = [{"role": "user", "content": f"Tell me about the number {index}."}]
        options = {"seed": index, "max_tokens": rng.randint(16, 64)} | _KINDS[kind]
        body = _body(protocol, prompt, options)
        requests.append(Request(kind, protocol, body, rng.choice(TENANTS)))
    return requests


def _body(protocol: str, prompt: Any, options: dict[str, Any]) -> dict[str, Any]:
    if protocol == "gRPC":
        return {"prompt": prompt, **options}
    body: dict[str, Any] = {"model": "chaos", "stream": True}
    if protocol.endswith("completions"):
        body |= options | {"stream_options": {"include_usage": True}}
        if protocol == "chat/completions":
            return body | {"messages": prompt}
        if body.get("logprobs"):
            body["logprobs"] = body.pop("top_logprobs", 1)
        return body | {"prompt": prompt}
    body["temperature"] = 0  # these two APIs have no seed
    if protocol == "messages":
        if "tools" in options:
            tool = {"name": "order", "input_schema": _RECORD, "strict": True}
            body |= {"tools": [tool], "tool_choice": {"type": "any"}}
        return body | {"messages": prompt, "max_tokens": options["max_tokens"]}
    if "tools" in options:
        body |= {"tools": [{"type": "function", **_FUNCTION}], "tool_choice": "required"}
    return body | {"input": prompt, "max_output_tokens": options["max_tokens"], "store": False}
