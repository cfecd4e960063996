"""Puts a chat's past messages into the form that one template takes.

What is done to a message never depends on later ones, so that each turn extends the last prompt.
"""

import hashlib
from collections import deque
from typing import Any

from splitserve.text.formats.layout import ID_CHARS
from splitserve.text.reported_calls import SHORT_ID
from splitserve.text.template_traits import AS_PART, THOUGHT_KEYS, Dicts, Traits


def adapt_history(messages: Dicts, traits: Traits) -> Dicts:
    """May change the messages that it is given."""
    calls = traits.calls
    for message in messages:
        if message["role"] == "assistant":
            _place_thought(message, traits)
        for call in message.get("tool_calls", ()):
            call.setdefault("type", "function")
            if calls and calls.arguments and not isinstance(call["function"]["arguments"], dict):
                call["function"]["arguments"] = {}  # it was cut short, and has no keys to write
    if calls and calls.ids == "short":
        _set_short_ids(messages)
    elif calls and calls.ids == "numbered":
        _set_numbered_ids(messages)
    if traits.takes_one_call:
        messages = _one_call_a_turn(messages)
    return _one_system_message(messages) if traits.takes_one_system else messages


def _place_thought(message: dict[str, Any], traits: Traits) -> None:
    """Clients, like templates, differ in the key that they keep it under."""
    given = (message.get(key) for key in THOUGHT_KEYS)
    thought = next((text for text in given if text and isinstance(text, str)), None)
    if not (thought and traits.thought_key):
        return
    if traits.takes_thought_or_content and message["content"] and "tool_calls" in message:
        thought, message["content"] = f"{thought}\n\n{message['content']}", ""
    for key in THOUGHT_KEYS:
        message.pop(key, None)
    message[THOUGHT_KEYS[0] if traits.thought_key == AS_PART else traits.thought_key] = thought


def _one_system_message(messages: Dicts) -> Dicts:
    """Joins those at the start. A later one becomes the user's, rather than be dropped."""
    count = next((i for i, each in enumerate(messages) if each["role"] != "system"), len(messages))
    rest = [m | {"role": "user"} if m["role"] == "system" else m for m in messages[count:]]
    if count < 2:
        return messages[:count] + rest
    return [messages[0] | {"content": "\n\n".join(m["content"] for m in messages[:count])}, *rest]


def _set_numbered_ids(messages: Dicts) -> None:
    """Kimi names a call by its tool and its place among all the chat's calls.

    A result answers the first open call with its id, or else the first that is open.
    """
    count = 0
    unanswered: dict[str, deque[str]] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered.clear()
            for call in calls:
                numbered = f"functions.{call['function']['name']}:{count}"
                unanswered.setdefault(str(call.get("id")), deque()).append(numbered)
                call["id"], count = numbered, count + 1
        elif message["role"] == "tool" and unanswered:
            given = str(message.get("tool_call_id"))
            given = given if given in unanswered else next(iter(unanswered))
            message["tool_call_id"] = unanswered[given].popleft()
            if not unanswered[given]:
                del unanswered[given]


def _set_short_ids(messages: Dicts) -> None:
    """Gives every call and result an id of the form that Mistral's templates demand.

    An id is always rewritten the same way, so that the next turn finds this one's prefix cached.
    A result without an id answers the first call of its turn that had none.
    """
    unanswered = deque[str]()
    for turn, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered.clear()
            for place, call in enumerate(calls):
                given = call.get("id")
                call["id"] = _short_id(given or (turn, place))
                if not given:
                    unanswered.append(call["id"])
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            if not given:
                given = unanswered.popleft() if unanswered else turn
            message["tool_call_id"] = _short_id(given)


def _short_id(given: object) -> str:
    if isinstance(given, str) and SHORT_ID.fullmatch(given):
        return given
    return hashlib.sha256(str(given).encode()).hexdigest()[:ID_CHARS]


def _one_call_a_turn(messages: Dicts) -> Dicts:
    """Makes a message with several calls several messages, each followed by its result."""
    split = []
    waiting = deque(messages)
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
