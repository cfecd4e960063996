"""Bounds a client's JSON: its size before it is parsed, and its depth before anything recurses."""

import json
import math
import re
from typing import Any, TypeVar

import orjson

MAX_DEPTH = 64
MAX_PARTS = 400_000  # strings, arrays and objects, each of which the parser must allocate
_MANY_VALUES = 200_000  # orjson holds the GIL throughout, for up to 50 ns a value
Value = TypeVar("Value")
# An escaped backslash, a pair of surrogates, or half of a pair. Only the last is a group.
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


def load_json(text: bytes) -> Any:
    """Raises ValueError, which is an `orjson.JSONDecodeError` if the text is not JSON."""
    if len(text) > MAX_PARTS and _has_too_many_parts(text):
        raise ValueError(f"it has over the limit of {MAX_PARTS:,} strings, arrays and objects")
    if len(text) > _MANY_VALUES and text.count(b",") > _MANY_VALUES:
        return _load_beside_others(_whole_characters(text))
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return orjson.loads(_whole_characters(text))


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


def _whole_characters(text: bytes) -> bytes:
    """JavaScript that cuts a string inside an emoji leaves half of it, which is no character."""
    return _ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], text)


def _load_beside_others(text: bytes) -> Any:
    """The same result as orjson's, more slowly. Each call of a hook lets other threads run."""

    def number(digits: str) -> float:
        if not math.isfinite(value := float(digits)):
            raise ValueError("a number is not finite")
        return value

    def integer(digits: str) -> float:
        return value if -(2**63) <= (value := int(digits)) < 2**64 else number(digits)

    hooks: dict[str, Any] = {"parse_int": integer, "parse_float": number, "parse_constant": number}
    try:
        return json.loads(text.decode(), object_hook=lambda value: value, **hooks)
    except (ValueError, RecursionError) as error:
        raise orjson.JSONDecodeError(str(error), "", 0) from None


def _has_too_many_parts(text: bytes) -> bool:
    if _brackets(text) + text.count(b'"') // 2 <= MAX_PARTS:
        return False
    text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")  # each quote left bounds a string
    room = MAX_PARTS - text.count(b'"') // 2
    return room < 0 or _brackets(b"".join(text.split(b'"')[::2])) > room


def _brackets(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")
