"""Turns a value in Python's spelling, or in JSON's, into JSON text as it arrives."""

import re

from splitserve.text.formats.layout import as_json

WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}  # in any case
NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_BRACKETS = {"[": "[", "(": "[", "{": "{", "]": "]", ")": "]", "}": "}"}
_TOKEN = re.compile(r"""\s+|"{3}|'{3}|[\w.+-]+|.""", re.DOTALL)
_IN_STRING = re.compile(
    r"""[^\\"']+|\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)|.""",
    re.DOTALL,
)
_CUT_ESCAPE = re.compile(r"\\(?:[uxU][0-9a-fA-F]{0,7})?")
_CUT_TOKEN = re.compile(r""""{1,2}|'{1,2}|[\w.+-]+""")


class LiteralReader:
    """Reads one string, list or dictionary. What is no literal comes out as it is."""

    def __init__(self) -> None:
        self.ended = False
        self._quote = ""
        self._depth = 0
        self._comma = ""  # held back, since Python allows one before a closing bracket

    def read(self, text: str, at: int) -> tuple[str, int]:
        """The JSON that is now certain, and where to go on."""
        pieces = []
        while at < len(text) and not self.ended:
            piece, end = (self._in_string if self._quote else self._outside)(text, at)
            if end == at:
                break
            pieces.append(piece)
            at = end
            self.ended = not (self._quote or self._depth > 0)
        return "".join(pieces), at

    def _outside(self, text: str, at: int) -> tuple[str, int]:
        found = _TOKEN.match(text, at)
        assert found
        token, end = found[0], found.end()
        if token == "<":  # a marker, after a value that lacks a bracket
            self.ended = True
        if self.ended or _CUT_TOKEN.fullmatch(text, at):
            return "", at
        if token.isspace() or token == ",":
            self._comma = ", " if token == "," else self._comma
            return "", end
        comma, self._comma = self._comma, ""
        if token in "])}":
            self._depth -= 1
            return _BRACKETS[token], end
        if token[0] in "\"'":
            self._quote = token
            return comma + '"', end
        self._depth += token in "[({"
        spelt = ": " if token == ":" else _BRACKETS.get(token) or WORDS.get(token.lower(), token)
        return comma + spelt, end

    def _in_string(self, text: str, at: int) -> tuple[str, int]:
        if text.startswith(self._quote, at):
            end, self._quote = at + len(self._quote), ""
            return '"', end
        found = _IN_STRING.match(text, at)
        assert found
        piece = found[0]
        is_cut_quote = len(text) - at < 3 and self._quote.startswith(text[at:])
        if is_cut_quote or (len(piece) <= 2 and _CUT_ESCAPE.fullmatch(text, at)):
            return "", at
        return (_escape(piece) if piece[0] == "\\" else escaped(piece)), found.end()


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return as_json(text)[1:-1]


def _escape(escape: str) -> str:
    if escape[1] in '"\\/bfnrt' or len(escape) == len(r"\u0000"):
        return escape
    if len(escape) > 2:
        return escaped(chr(int(escape[2:], 16))).encode(errors="backslashreplace").decode()
    return {"'": "'", "\n": ""}.get(escape[1], escaped(escape))  # Python keeps an unknown one
