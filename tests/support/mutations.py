"""A valid request of every kind, and seeded ways to spoil one."""

import json

from google.protobuf.json_format import ParseDict

from splitserve.v1 import inference_pb2 as pb

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "array", "items": {"$ref": "#/$defs/d"}, "minItems": 1, "maxItems": 2},
        "b": {"anyOf": [{"type": "string", "pattern": "^a+$", "maxLength": 3}, {"enum": [1]}]},
    },
    "required": ["a"],
    "$defs": {"d": {"type": "number", "minimum": 0, "maximum": 9, "multipleOf": 3}},
}
_FUNCTION = {"name": "f", "description": "d", "parameters": {"properties": {"a": {"const": 1}}}}
_TOOLS = [{"type": "function", "function": _FUNCTION | {"strict": True}}]
_CALL = {"name": "f", "arguments": '{"a": 1}'}
_ASK = [{"role": "user", "content": "Hi"}]
_DRAW = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "n": 2}
_DRAW |= {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "presence_penalty": 0.5}
_DRAW |= {"logit_bias": {"5": 1.5}, "stop": ["ab"], "stop_token_ids": [7], "min_tokens": 1}
_SCORE = {"echo": True, "logprobs": True, "top_logprobs": 2, "prompt_version": "v1"}
_BEAMS = {"use_beam_search": True, "n": 2, "length_penalty": 0.5, "ignore_eos": True}
_CUT = {"max_tokens": 2, "truncate_prompt_tokens": -1}  # a tool prompt in bytes is long
_FORMS = [{"regex": "[ab]+"}, {"choice": ["a", "b"]}, {"grammar": 'start: "a" | /[0-9]/'}]
_FORMS += [{"json_object": True}, {"json": json.dumps(SCHEMA)}]
_SAMPLINGS = [_DRAW, _SCORE, _BEAMS, *({"structured_outputs": form} for form in _FORMS)]
_HISTORY = [
    {"role": "system", "content": [{"type": "text", "text": "S"}], "name": "n"},
    {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": _CALL}]},
    {"role": "tool", "content": "4", "tool_call_id": "1"},
]
_PROTO_CHAT = {
    "messages": [*_ASK, {"role": "assistant", "tool_calls": [_CALL | {"id": "1"}]}],
    "tools": [_FUNCTION | {"parameters": json.dumps(_FUNCTION["parameters"])}],
    "chat_template_kwargs": '{"x": [1]}',
}
_COMPLETIONS = [{"prompt": "Go", **sampling} for sampling in _SAMPLINGS] + [
    {"prompt": [[1, 2], "Go"], "logprobs": 1, "model": "tiny", "return_token_ids": True},
    {"prompt": [1, 2], "stream": True, "stream_options": {"include_usage": True}, **_SCORE},
]
_CHATS = [
    {"messages": _HISTORY, "chat_template_kwargs": {"x": [1]}, "max_completion_tokens": 2},
    {"messages": _ASK, "tools": _TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    {
        "messages": _ASK,
        "tools": _TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "stream": True,
    },
    {
        "messages": _ASK,
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
    },
]
BODIES = [
    *(("/v1/completions", body | {"max_tokens": 2}) for body in _COMPLETIONS),
    *(("/v1/chat/completions", body | {"max_tokens": 2}) for body in _CHATS),
    ("/tokenize", {"prompt": "Go", "add_special_tokens": False, "model": "tiny"}),
    ("/tokenize", {"messages": _HISTORY, "tools": _TOOLS, "chat_template_kwargs": {"x": 1}}),
    ("/detokenize", {"tokens": [1, 2], "model": "tiny"}),
    ("/admin/drain", {"worker": "absent"}),
]
_GENERATES = [{"prompt": "Go", "sampling": s | {"max_tokens": 2}} for s in _SAMPLINGS] + [
    {"sampling": {"max_tokens": 2}} | prompt
    for prompt in (
        {"token_ids": [1, 2]},
        {"prompts": [{"text": "Go"}, {"token_ids": [1]}]},
        _PROTO_CHAT | {"tool_choice": "f", "parallel_tool_calls": False, "sampling": _CUT},
    )
]
MESSAGES = [
    (f"/splitserve.v1.Inference/{method}", ParseDict(values, getattr(pb, f"{method}Request")()))
    for method, values in (
        *(("Generate", values) for values in _GENERATES),
        ("Tokenize", {"prompt": "Go", "add_special_tokens": False}),
        ("Tokenize", _PROTO_CHAT),
        ("Detokenize", {"token_ids": [1, 2]}),
    )
]

_INTS = [0, 1, -1, 2, 20, 258, 259, 511, 512, 2**31 - 1, -(2**31)]
_WIDE_INTS = [2**31, 2**32, 2**63 - 1, -(2**63), 2**63, 2**64 - 1, 2**64, 10**400]
_FLOATS = [-0.0, 5e-324, 1e-5, 0.01, 1.0, 1 - 1e-16, -10.0, 10.0, 100.0, -100.0, 1e39, 1.7e308]
_TEXTS = ["", " ", "\0", "\x7f", "\\", "\n", '"', "/", "%s{0}{{ x }}", "é\u2028\ufeff", "</s>", "#"]
_TEXTS += ["🙂" * 3000, "a" * 1024, "9" * 4000, "9" * 5000, "-1", "null", "[]", "{}", "{", "none"]
_TEXTS += ["(a*)*b{99}", "[^\\s\\S]", "<[999]>", "start: <[258]>", "start: start", "root ::= root"]
_TEXTS += ['{"a":' * depth + "1" + "}" * depth for depth in (64, 65, 300, 1000, 5000)]
_KEYS = ["self", "messages", "role", "content", "function", "x-guidance", "$ref", "bos_token"]
_KEYS += ["type", "required", "properties", "tool_calls", "json_schema", "model_config", "5"]
# What a parser takes and `json.dumps` cannot write, and what no parser may take.
_DEEP = [b"[" * depth + b"]" * depth for depth in (60, 65, 260, 990, 1015)]
NOT_JSON = [b"NaN", b"-Infinity", b"1e999", b'"\\ud80"', b'"\\udc0xa"', b'"\xff"', b'"\xc0\x80"']
NOT_JSON += [b'"\xed\xa0\x80"', b'"\0"', b"01", b"'a'", b"[1,]", b"[" * 100_000]
_HOLE = "a hole for bytes"


def paths(value, path=()):
    """Every place in a JSON value, with what is there."""
    yield path, value
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


def spliced(body, path, raw):
    return json.dumps(replaced(body, path, _HOLE)).encode().replace(f'"{_HOLE}"'.encode(), raw)


def mutate_bytes(rng, raw):
    at = rng.randrange(len(raw) + 1)
    inserted = rng.choice(
        [b"", rng.randbytes(1), rng.randbytes(4), raw[rng.randrange(at + 1) : at]]
    )
    return raw[:at] + inserted + raw[at + rng.choice([0, 1, len(inserted)]) :]


def mutate_body(rng, body):
    for _ in range(rng.choice([1, 1, 2, 3])):
        path, old = rng.choice([*paths(body)])
        body = replaced(body, path, _mutate_value(rng, old))
    if rng.random() < 0.1:
        return spliced(body, rng.choice([*paths(body)])[0], rng.choice(_DEEP))
    raw = json.dumps(body).encode()
    return mutate_bytes(rng, raw) if rng.random() < 0.1 else raw


def mutate_message(rng, valid):
    message = type(valid).FromString(valid.SerializeToString())
    for _ in range(rng.choice([1, 1, 2, 3])):
        _mutate_field(rng, message)
    raw = message.SerializeToString(deterministic=True)
    return mutate_bytes(rng, raw) if rng.random() < 0.2 else raw


def _any_value(rng):
    borrowed = [value for _, value in paths(rng.choice(BODIES)[1])]
    pools = [
        _INTS,
        _WIDE_INTS,
        _FLOATS,
        _TEXTS,
        [None, True, False, [], {}, [[]], [None]],
        borrowed,
    ]
    return rng.choice(rng.choice(pools))


def _mutate_text(rng, old):
    if old.startswith('{"') and len(old) < 1000 and rng.random() < 0.7:
        try:
            return mutate_body(rng, json.loads(old)).decode(errors="replace")
        except ValueError:
            pass
    at, new = rng.randrange(len(old) + 1), rng.choice(_TEXTS)
    return rng.choice([new, old[:at] + new + old[at:]])


def _mutate_value(rng, old):
    """Mostly within its type, so as to get past the first check."""
    if rng.random() < 0.3 or old is None:
        return _any_value(rng)
    if isinstance(old, dict):
        other, dropped = rng.choice(BODIES)[1], rng.choice([*old, None])
        key = rng.choice([*other])
        without = {k: v for k, v in old.items() if k != dropped}
        added = {rng.choice(_KEYS + _TEXTS): _any_value(rng)}
        return rng.choice([old | {key: other[key]}, old | added, without])
    if isinstance(old, list):
        return rng.choice([old[1:], old * 3, [*old, _any_value(rng)]])
    if isinstance(old, str):
        return _mutate_text(rng, old)
    if isinstance(old, bool):
        return not old
    return rng.choice(_FLOATS if isinstance(old, float) else _INTS + _WIDE_INTS)


def _mutate_field(rng, message):
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.7 else message.DESCRIPTOR.fields)
    old, floats = getattr(message, field.name), [*_FLOATS, *map(float, ("nan", "inf", "-inf"))]
    if rng.random() < 0.05:
        message.ClearField(field.name)
    elif field.name == "logit_bias":
        old[rng.choice(_INTS)] = rng.choice(floats)
    elif field.message_type and field.is_repeated:
        _mutate_field(rng, rng.choice(old) if old and rng.random() < 0.8 else old.add())
    elif field.message_type:
        _mutate_field(rng, old)
    else:
        pools = {field.TYPE_BOOL: [True, False], field.TYPE_DOUBLE: floats}
        new = rng.choice(pools.get(field.type, _INTS))
        if field.type == field.TYPE_STRING:
            new = _mutate_text(rng, "" if field.is_repeated else old)
        old.append(new) if field.is_repeated else setattr(message, field.name, new)
