"""Turns a call's arguments into JSON text, piece by piece as the model writes them."""

import functools
import re
from collections.abc import Callable

from splitserve.text.formats.layout import CallFormat, as_json
from splitserve.text.formats.literals import NUMBER, WORDS, LiteralReader, escaped
from splitserve.text.formats.patterns import LayoutPattern
from splitserve.text.formats.value_ends import value_ends_of
from splitserve.text.formats.value_kinds import ANY, STRING, Kinds, argument_kinds
from splitserve.text.formats.whole_calls import is_json

_SPACING = re.compile(r"\s*")
_SPACING_OR_COMMA = re.compile(r"[\s,]*")
_MAY_BE_SCALAR = re.compile(r"\s*+(?:[-+.0-9eE]{0,400}|[A-Za-z]{0,5})\s*+")
_PYTHON_END = re.compile(r"[,)]")
_CONTAINERS = {"[": "array", "{": "object"}
_pattern = functools.cache(LayoutPattern)


class JsonArguments:
    """Passes a JSON object on as it is, and finds where it ends."""

    def __init__(self) -> None:
        self.ended = False
        self._depth = 0
        self._quoted = self._escaped = False

    def read(self, text: str, is_last: bool = False) -> tuple[str, int]:
        """The JSON that is now certain, and how many characters of the text that took."""
        used = 0
        for char in text:
            if char == "<" and not self._quoted:  # a marker, after an object that lacks a brace
                self.ended = True
                break
            used += 1
            if self._quoted:
                self._quoted = self._escaped or char != '"'
                self._escaped = not self._escaped and char == "\\"
            elif char == '"':
                self._quoted = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    self.ended = True
                    break
        return text[:used], used


class KeyedArguments:
    """Arguments that come one by one. Its states say whether they got anywhere.

    between -> value -> a string, a literal, or a held value -> end of the value -> between
    """

    def __init__(self, calls: CallFormat, parameters: object, is_constrained: bool) -> None:
        layout = calls.arguments
        assert layout
        self.ended = False
        self._layout = layout
        self._parameters = parameters
        self._ends = value_ends_of(layout.end.strip(), calls, is_constrained)
        self._pads = layout.end.startswith("\n")  # a newline on each side is not part of a value
        self._state: Callable[[], bool] = self._between
        self._text, self._at, self._is_last = "", 0, False
        self._pieces = ["{"]
        self._comma = ""
        self._kinds = ANY
        self._held = ""
        self._literal = LiteralReader()

    def read(self, text: str, is_last: bool = False) -> tuple[str, int]:
        """As `JsonArguments.read`. `is_last` says that the model has stopped of its own accord."""
        self._text, self._at, self._is_last = text, 0, is_last
        while not self.ended and self._state():
            pass
        pieces, self._pieces = self._pieces, []
        return "".join(pieces), self._at

    def _between(self) -> bool:
        self._skip(_SPACING_OR_COMMA)
        patterns = [_pattern(start) for start in self._layout.starts]
        for index, pattern in enumerate(patterns):
            if found := pattern.match(self._text, self._at):
                self._at = found.end()
                self._begin_value(found["key"], is_json_argument=bool(index))
                return True
        if self._is_last or not any(each.may_match(self._text, self._at) for each in patterns):
            self._pieces.append("}")
            self.ended = True
        return False

    def _begin_value(self, key: str, is_json_argument: bool) -> None:
        self._pieces.append(f"{self._comma}{as_json(key)}: ")
        self._comma, self._held, self._literal = ", ", "", LiteralReader()
        if self._layout.json_argument:
            self._kinds = ANY - STRING if is_json_argument else STRING
        else:
            self._kinds = argument_kinds(self._parameters, key)
        self._state = self._at_python_value if self._layout.is_python else self._at_bare_value

    def _at_python_value(self) -> bool:
        self._skip(_SPACING)
        if not (first := self._text[self._at : self._at + 1]):
            return False
        if first in "[({" or (first in "\"'" and "string" in self._kinds):
            self._state = self._in_literal
        else:
            self._state = self._in_quoted_scalar if first in "\"'" else self._in_python_word
        return True

    def _in_python_word(self) -> bool:
        if not (end := _PYTHON_END.search(self._text, self._at)):
            self._held += self._take(len(self._text))
            return False
        word = (self._held + self._take(end.start())).strip()
        kinds = self._kinds | {"null"}  # without quotes, None is never text
        return self._end_value(_typed(word, kinds), self._between)

    def _in_quoted_scalar(self) -> bool:
        """Some templates teach the model to put every value in quotes."""
        piece, self._at = self._literal.read(self._text, self._at)
        self._held += piece
        if not self._literal.ended:
            return False
        return self._end_value(_scalar(self._held[1:-1]) or self._held, self._between)

    def _at_bare_value(self) -> bool:
        if self._at == len(self._text):
            return False
        self._at += self._pads and self._text[self._at] == "\n"
        if self._kinds == STRING:
            return self._begin_string()
        self._state = self._in_unsure_value if "string" in self._kinds else self._at_other_value
        return True

    def _at_other_value(self) -> bool:
        self._skip(_SPACING)
        if self._at == len(self._text):
            return False
        is_literal = self._text[self._at] in _CONTAINERS
        self._state = self._in_literal if is_literal else self._in_held_value
        return True

    def _in_unsure_value(self) -> bool:
        """A value waits for as long as it may turn out not to be a string."""
        known = len(self._held)
        if self._in_held_value():
            return True
        if not self._held[known:].strip():  # more spacing decides nothing
            return False
        if _CONTAINERS.get(self._held.lstrip()[0]) in self._kinds:
            self._state = self._in_held_value
            return False
        return not _MAY_BE_SCALAR.fullmatch(self._held) and self._begin_string()

    def _in_held_value(self) -> bool:
        piece, has_ended = self._take_value()
        self._held += piece
        return has_ended and self._end_value(_typed(self._held, self._kinds), self._between)

    def _begin_string(self) -> bool:
        self._pieces.append('"' + escaped(self._held))
        self._state = self._in_string
        return True

    def _in_string(self) -> bool:
        piece, has_ended = self._take_value()
        self._pieces.append(escaped(piece))
        return has_ended and self._end_value('"', self._between)

    def _in_literal(self) -> bool:
        piece, self._at = self._literal.read(self._text, self._at)
        self._pieces.append(piece)
        following = self._between if self._layout.is_python else self._after_literal
        return self._literal.ended and self._end_value("", following)

    def _after_literal(self) -> bool:
        _, has_ended = self._take_value()
        return has_ended and self._end_value("", self._between)

    def _end_value(self, piece: str, following: Callable[[], bool]) -> bool:
        self._pieces.append(piece)
        self._state = following
        return True

    def _take_value(self) -> tuple[str, bool]:
        """The text that is certain to be part of a bare value, and whether that has ended."""
        end, following = self._ends.find(self._text, self._at, self._is_last)
        is_padded = self._pads and self._text.endswith("\n", self._at, end)
        piece = self._take(end - is_padded)
        if following is not None:
            self._at = following
        return piece, following is not None

    def _take(self, end: int) -> str:
        piece, self._at = self._text[self._at : end], end
        return piece

    def _skip(self, pattern: re.Pattern[str]) -> None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()


ArgumentReader = JsonArguments | KeyedArguments


def _typed(text: str, kinds: Kinds) -> str:
    """A whole bare value as JSON. It is a string if it is nothing else that the schema allows."""
    bare = text.strip()
    if "string" not in kinds:
        is_quoted = bare.startswith('"') and is_json(bare)
        return _scalar(bare) or (bare if is_quoted else as_json(text))
    if _CONTAINERS.get(bare[:1]) in kinds:
        reader = LiteralReader()
        written, end = reader.read(bare, 0)
        return written if reader.ended and end == len(bare) and is_json(written) else as_json(text)
    scalar = _scalar(bare) if _MAY_BE_SCALAR.fullmatch(text) else None
    kind = {"true": "boolean", "false": "boolean", "null": "null"}.get(scalar or "", "number")
    is_plain_word = kind == "null" and bare not in ("null", "None")  # such as an enum's "none"
    return scalar if scalar and kind in kinds and not is_plain_word else as_json(text)


def _scalar(text: str) -> str | None:
    return text if re.fullmatch(NUMBER, text) else WORDS.get(text.lower())
