"""Bounds a client's JSON: its size before it is parsed, and its depth before anything recurses.

orjson is the fast path. The standard parser reads what orjson cannot: a text of so many values
that other threads must run meanwhile, and a model's raw control characters in a tool call.
"""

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
# `re` searches much faster for a pattern that begins with one fixed byte.
_ESCAPE = re.compile(rb"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")


def load_json(text: bytes) -> Any:
    """Raises ValueError, which is an `orjson.JSONDecodeError` if the text is not JSON."""
    if len(text) > MAX_PARTS and _has_too_many_parts(text):
        raise ValueError(f"it has over the limit of {MAX_PARTS:,} strings, arrays and objects")
    if len(text) > _MANY_VALUES and text.count(b",") > _MANY_VALUES:
        return load_slowly(text)
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return orjson.loads(_whole_characters(text))


def check_depth(value: Value) -> Value:
    """Returns the value, or raises ValueError. Each array and object is a level."""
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


def load_slowly(text: bytes, *, strict: bool = True) -> Any:
    """The same result as orjson's, but each call of a hook lets other threads run.

    Unless it is `strict`, a string may hold raw control characters.
    """
    try:
        return json.loads(
            _whole_characters(text).decode(),
            strict=strict,
            object_hook=lambda value: value,
            parse_int=_integer,
            parse_float=_number,
            parse_constant=_number,
        )
    except (ValueError, RecursionError) as error:
        raise orjson.JSONDecodeError(str(error), "", 0) from None


def _number(digits: str) -> float:
    if not math.isfinite(value := float(digits)):
        raise ValueError("a number is not finite")
    return value


def _integer(digits: str) -> float:
    value = int(digits)
    return value if -(2**63) <= value < 2**64 else _number(digits)


def _has_too_many_parts(text: bytes) -> bool:
    if _brackets(text) + text.count(b'"') // 2 <= MAX_PARTS:
        return False
    text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")  # each quote left bounds a string
    room = MAX_PARTS - text.count(b'"') // 2
    return room < 0 or _brackets(b"".join(text.split(b'"')[::2])) > room


def _brackets(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")
