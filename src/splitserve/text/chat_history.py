"""Rewrites a conversation's past calls and results in the form that a template can take."""

import hashlib
import json
import re
from collections import deque
from typing import Any

from splitserve.text.markup import END_RESULT, HERMES, MISTRAL_ID_CHARS, RESULT

Dicts = list[dict[str, Any]]
_TOOLS_NOTE = """You can call these tools:
{tools}
To call one, write: {opener}{{"name": its name, "arguments": a JSON object}}{closer}"""
_MISTRAL_ID = re.compile(rf"[A-Za-z0-9]{{{MISTRAL_ID_CHARS}}}")


def as_plain_messages(messages: Dicts, tools: Dicts) -> Dicts:
    """For a template that would drop tools and calls: spell them out, in the Hermes format."""
    plain = []
    for message in messages:
        parts = [message["content"]] if message["content"] else []
        for call in message.pop("tool_calls", ()):
            written = {key: call["function"].get(key) for key in ("name", "arguments")}
            parts.append(f"{HERMES.opener}\n{_json(written)}\n{HERMES.closer}")
        if message["role"] == "tool":
            message["role"], parts = "user", [RESULT, *parts, END_RESULT]
        plain.append(message | {"content": "\n".join(parts)})
    if tools:
        listed = "\n".join(_json(tool["function"]) for tool in tools)
        note = _TOOLS_NOTE.format(tools=listed, opener=HERMES.opener, closer=HERMES.closer)
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, note])})
    return plain


def set_mistral_ids(messages: Dicts) -> None:
    """An id is always written the same, so that the next turn finds this one's prefix cached.

    A result without an id answers the first call of its turn that had none.
    """
    unanswered = deque[str]()
    for turn, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered.clear()
            for place, call in enumerate(calls):
                given = call.get("id")
                call["id"] = _mistral_id(given or (turn, place))
                if not given:
                    unanswered.append(call["id"])
        elif message["role"] == "tool":
            given = message.get("tool_call_id") or (unanswered.popleft() if unanswered else turn)
            message["tool_call_id"] = _mistral_id(given)


def one_call_a_turn(messages: Dicts) -> Dicts:
    """Makes a message with several calls several messages, each followed by its result."""
    split, waiting = [], deque(messages)
    while waiting:
        message = waiting.popleft()
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            split.append(message)
            continue
        results = []
        while waiting and waiting[0]["role"] == "tool":
            results.append(waiting.popleft())
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        turns = [[{"role": message["role"], "content": "", "tool_calls": [c]}] for c in calls]
        turns[0][0] = message | {"tool_calls": calls[:1]}
        for order, result in enumerate(results):
            in_order = min(order, len(calls) - 1)
            by_id = places.get(str(result.get("tool_call_id")), in_order)
            turns[by_id if len(places) == len(calls) else in_order].append(result)
        split += [each for turn in turns for each in turn]
    return split


def _mistral_id(given: object) -> str:
    if isinstance(given, str) and _MISTRAL_ID.fullmatch(given):
        return given
    return hashlib.sha256(str(given).encode()).hexdigest()[:MISTRAL_ID_CHARS]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
