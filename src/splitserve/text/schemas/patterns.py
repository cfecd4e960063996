"""Translates a schema's regexes from JavaScript's syntax to Rust's, and asks llguidance about them.

Only llguidance knows which regexes it can read, so each question compiles a small schema.
"""

import functools
import json
import re

from llguidance import LLMatcher

from splitserve.text.schemas.node import Json, SchemaError

_UNSATISFIABLE = "Unsatisfiable schema"
_CACHED_ANSWERS = 4096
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


def as_grammar(schema: Json) -> str:
    return json.dumps({"grammars": [{"json_schema": schema}]})


def compile_error(schema: Json) -> str:
    """llguidance's message, which is empty if the schema compiles."""
    return " ".join(LLMatcher.validate_grammar(as_grammar(schema)).split())


def is_satisfiable(schema: Json) -> bool:
    """Raises SchemaError if the schema does not compile for any other reason."""
    error = compile_error(schema)
    if error and not error.startswith(_UNSATISFIABLE):
        raise SchemaError(error)
    return not error


@functools.lru_cache(_CACHED_ANSWERS)
def is_readable(pattern: str) -> bool:
    error = compile_error({"type": "string", "pattern": pattern})
    return not error or error.startswith(_UNSATISFIABLE)


@functools.lru_cache(_CACHED_ANSWERS)
def matches(pattern: str, text: str) -> bool:
    return is_satisfiable({"type": "string", "pattern": pattern, "const": text})
