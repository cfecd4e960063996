"""Bounds a client's JSON: its size before it is parsed, and its depth before anything recurses."""

import re
from typing import Any, TypeVar

import orjson

MAX_DEPTH = 64
MAX_PARTS = 400_000  # strings, arrays and objects, each of which the parser must allocate
Value = TypeVar("Value")
# An escaped backslash, a pair of surrogates, or half of a pair. Only the last is a group.
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


def load_json(text: bytes) -> Any:
    """Raises ValueError, which is an `orjson.JSONDecodeError` if the text is not JSON."""
    if len(text) > MAX_PARTS and _has_too_many_parts(text):
        raise ValueError(f"it has over the limit of {MAX_PARTS:,} strings, arrays and objects")
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        # JavaScript that cuts a string inside an emoji leaves half of it, which is no character.
        return orjson.loads(_ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], text))


def check_depth(value: Value) -> Value:
    """Each array and object is a level."""
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return value
    raise ValueError(f"it is nested too deeply; the limit is {MAX_DEPTH} levels")


def _has_too_many_parts(text: bytes) -> bool:
    if _brackets(text) + text.count(b'"') // 2 <= MAX_PARTS:
        return False
    text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")  # each quote left bounds a string
    room = MAX_PARTS - text.count(b'"') // 2
    return room < 0 or _brackets(b"".join(text.split(b'"')[::2])) > room


def _brackets(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")
