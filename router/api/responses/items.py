"""Reads a request's input into items of one form each, as they are stored and listed.

Clients send back what they were given, with keys of their own. Those are dropped.
"""

import base64
import re
import reprlib
from collections.abc import Callable
from typing import Any, NoReturn

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.chat import MAX_MESSAGES
from splitserve.core.requests.sampling import check_count

Item = dict[str, Any]
MAX_ITEMS = 2 * MAX_MESSAGES
_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})([0-9a-f]{6})")
_ROLES = ("user", "assistant", "system", "developer")
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_PACKED = "splitserve-1:"


def item_id(kind: str, response_id: str, place: int) -> str:
    """It names its response, so that a reference to it needs no index."""
    return f"{_ID_PREFIXES[kind]}_{response_id.removeprefix('resp_')}{place:06x}"


def response_of(item_id: str) -> str:
    """The id of the response that would hold the item. Empty if none could."""
    found = _ITEM_ID.fullmatch(item_id)
    return f"resp_{found[1]}" if found else ""


def is_input(item_id: str) -> bool:
    found = _ITEM_ID.fullmatch(item_id)
    return found is not None and int(found[2], 16) < MAX_ITEMS


def text_of(parts: str | list[Item]) -> str:
    return parts if isinstance(parts, str) else "\n".join([part["text"] for part in parts])


def shown(value: object) -> str:
    """For an error. A client's JSON may nest too deeply for `repr`."""
    return f"{value!r:.80}" if isinstance(value, str) else reprlib.repr(value)[:80]


def pack_thought(thought: str) -> str:
    """For clients that send back only `encrypted_content`. It hides nothing: they have the text."""
    return _PACKED + base64.b64encode(thought.encode()).decode()


def read_input(given: object) -> list[Item]:
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list):
        _refuse("input", "must be a string or a list of items")
    check_count("input", len(given), MAX_ITEMS, "items")
    return [_read_item(item, f"input[{place}]") for place, item in enumerate(given)]


def _read_item(given: object, path: str) -> Item:
    if not isinstance(given, dict):
        _refuse(path, "must be an object")
    is_reference = "id" in given and not given.keys() & {"role", "content"}
    kind = given.get("type") or ("item_reference" if is_reference else "message")
    if not (isinstance(kind, str) and kind in _READERS):
        _refuse(path, f"the type {shown(kind)} is not supported; use {', '.join(_READERS)}")
    return {"type": kind, "status": "completed"} | _READERS[kind](given, path)


def _message(given: Item, path: str) -> Item:
    if (role := given.get("role")) not in _ROLES:
        _refuse(f"{path}.role", f"must be one of {', '.join(_ROLES)}")
    if given.get("tool_calls"):
        _refuse(f"{path}.tool_calls", "send each call as an item of the type function_call")
    if role != "assistant":
        return {"role": role, "content": _parts(given, "content", path, "input_text")}
    parts = _parts(given, "content", path, "output_text", needed=False)
    return {"role": role, "content": [part | {"annotations": []} for part in parts]}


def _reasoning(given: Item, path: str) -> Item:
    content = _parts(given, "content", path, "reasoning_text", needed=False)
    packed = given.get("encrypted_content")
    if not content and isinstance(packed, str) and packed.startswith(_PACKED):  # or another's
        try:
            thought = base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
        except ValueError:
            _refuse(f"{path}.encrypted_content", "it is damaged; send it as it was given")
        content = [{"type": "reasoning_text", "text": thought}]
    summary = _parts(given, "summary", path, "summary_text", needed=False)
    return {"summary": summary, "content": content}


def _call(given: Item, path: str) -> Item:
    keys = ["call_id", "name", "arguments" if given["type"] == "function_call" else "input"]
    if given.get("namespace"):
        keys.append("namespace")
    return {key: _string(given, key, path) for key in keys}


def _result(given: Item, path: str) -> Item:
    output = given.get("output")
    if not isinstance(output, str):
        output = _parts(given, "output", path, "input_text")
    return {"call_id": _string(given, "call_id", path), "output": output}


def _reference(given: Item, path: str) -> Item:
    return {"id": _string(given, "id", path)}


_READERS: dict[str, Callable[[Item, str], Item]] = {
    "message": _message,
    "reasoning": _reasoning,
    "function_call": _call,
    "function_call_output": _result,
    "custom_tool_call": _call,
    "custom_tool_call_output": _result,
    "item_reference": _reference,
}


def _parts(given: Item, key: str, path: str, kind: str, *, needed: bool = True) -> list[Item]:
    parts, path = given.get(key), f"{path}.{key}"
    if parts is None and not needed:
        return []
    if isinstance(parts, str):
        parts = [parts]
    if not isinstance(parts, list):
        _refuse(path, "must be a string or a list of parts")
    return [{"type": kind, "text": _text(part, f"{path}[{at}]")} for at, part in enumerate(parts)]


def _text(part: object, path: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        _refuse(path, "must be an object with a type and a text")
    kind = part.get("type", "text")
    if kind not in (*_TEXT_PARTS, "refusal"):
        _refuse(path, f"the type {shown(kind)} is not supported; the model takes only text")
    return _string(part, "refusal" if kind == "refusal" else "text", path)


def _string(given: Item, key: str, path: str) -> str:
    if not isinstance(value := given.get(key), str):
        _refuse(f"{path}.{key}", "must be a string")
    return value


def _refuse(path: str, problem: str) -> NoReturn:
    raise InvalidRequestError(f"{path}: {problem}", "input")
