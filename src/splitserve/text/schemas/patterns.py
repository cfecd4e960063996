"""A schema's patterns are JavaScript's, and llguidance reads Rust's."""

import re

_ESCAPE = r"\\[pPux]\{[^{}]{1,64}\}|\\."
_POSIX_CLASS = r"\[:[a-z]{1,8}:\]"
_PIECE = re.compile(
    rf"{_ESCAPE}|\[\^\]|\[(?:{_POSIX_CLASS}|\\.|[^\]\\])*+\]?|\{{[\d, ]+\}}|\{{", re.S
)
_IN_CLASS = re.compile(rf"{_ESCAPE}|{_POSIX_CLASS}|[\[&~]", re.S)
_RESPELT = {"[^]": r"[\s\S]", "{": r"\{", r"\<": "<", r"\>": ">"}
_RESPELT_IN_CLASS = {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08", r"\<": "<", r"\>": ">"}


def in_rust_syntax(pattern: str) -> str:
    """Escapes the characters that stand for themselves in JavaScript only."""
    return _PIECE.sub(_respell, pattern)


def _respell(match: re.Match[str]) -> str:
    piece = match[0]
    if piece in _RESPELT or not piece.startswith("["):
        return _RESPELT.get(piece, piece)
    return "[" + _IN_CLASS.sub(lambda inner: _RESPELT_IN_CLASS.get(inner[0], inner[0]), piece[1:])
