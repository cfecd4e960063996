"""A call's arguments as a `tool_use` block's input, which is always an object."""

import re
from typing import Any

import orjson
import pydantic_core

from splitserve.core.requests.json_limits import check_depth, load_json

_INVALID_KEY = "INVALID_JSON"  # the tool then fails, and the model sees what it wrote
_SPECIAL = re.compile(r'["\\\x00-\x1f]')


class InputPieces:
    """Passes on a call's arguments as they come, in a form that clients' parsers can read."""

    def __init__(self) -> None:
        self._is_object: bool | None = None
        self._held = ""
        self._quoted = False
        self._escaped_at = -1  # the place of the character after a backslash

    def push(self, piece: str) -> str:
        if not self._is_object:
            self._held += piece
            if self._is_object is None and self._held.strip():
                self._is_object = self._held.lstrip().startswith("{")
            if not self._is_object:
                return ""
            piece, self._held = self._held.lstrip(), ""
        mended = _SPECIAL.sub(self._mend, piece)
        self._escaped_at -= len(piece)
        return mended

    def flush(self) -> str:
        """The rest, once the call has ended."""
        if self._is_object:
            return ""
        return orjson.dumps({_INVALID_KEY: self._held} if self._held.strip() else {}).decode()

    def _mend(self, found: re.Match[str]) -> str:
        """Models write raw newlines and tabs into strings."""
        char = found[0]
        if found.start() == self._escaped_at:
            return char
        if char == '"':
            self._quoted = not self._quoted
        elif char == "\\":
            self._escaped_at = found.end()
        elif self._quoted:
            return f"\\u{ord(char):04x}"
        return char


def whole_input(arguments: str, is_cut: bool) -> Any:
    """A call that was cut short keeps its whole values, as it does for a stream's client."""
    pieces = InputPieces()
    text = (pieces.push(arguments) + pieces.flush()).encode()
    try:
        if is_cut:
            text = pydantic_core.to_json(pydantic_core.from_json(text, allow_partial=True))
        return check_depth(load_json(text))
    except ValueError:
        return {_INVALID_KEY: arguments}
