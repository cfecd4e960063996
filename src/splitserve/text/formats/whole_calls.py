"""Reads a call that is one JSON object, once all of it is there."""

import json
from collections.abc import Collection
from typing import NamedTuple

from splitserve.text.formats.layout import as_json

_CALL_KEYS = {"type", "name", "arguments", "parameters"}


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # as JSON text

    def canonical(self) -> "ParsedCall":
        """The same for two calls that differ only in spacing or in the order of their arguments."""
        try:
            arguments = json.loads(self.arguments, strict=False)
            return ParsedCall(self.name, json.dumps(arguments, sort_keys=True))
        except (ValueError, RecursionError):
            return self


def parse_call(text: str, names: Collection[str], is_marked: bool) -> ParsedCall | None:
    """Whatever the order of its keys. It `is_marked` if an opener stood before it."""
    try:
        call = json.loads(text, strict=False)
        if isinstance(call.get("function"), dict):
            call = call["function"]
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters"))
        if not isinstance(name, str) or not name:
            return None
        is_only_a_call = isinstance(arguments, dict) and call.keys() <= _CALL_KEYS
        if not (is_marked or name in names or is_only_a_call):
            return None  # it is an answer in JSON
        if not isinstance(arguments, str):
            arguments = as_json({} if arguments is None else arguments)
    except (ValueError, RecursionError):
        return None
    return ParsedCall(_encodable(name), _encodable(arguments or "{}"))


def is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _encodable(text: str) -> str:
    """Half of a surrogate pair goes back to the escape that the model wrote."""
    return text.encode(errors="backslashreplace").decode()
