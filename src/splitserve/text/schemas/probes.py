"""Asks llguidance about a small schema, since it alone knows which regexes it can read."""

import functools
import json

from llguidance import LLMatcher

from splitserve.text.schemas.node import Json, SchemaError

_REMEMBERED = 4096


def is_satisfiable(schema: Json) -> bool:
    """Raises SchemaError if it does not compile."""
    problem = _problem(schema)
    if problem and not _says_unsatisfiable(problem):
        raise SchemaError(problem)
    return not problem


@functools.lru_cache(_REMEMBERED)
def pattern_problem(pattern: str) -> str:
    problem = _problem({"type": "string", "pattern": pattern})
    return "" if _says_unsatisfiable(problem) else problem


@functools.lru_cache(_REMEMBERED)
def matches(pattern: str, text: str) -> bool:
    return is_satisfiable({"type": "string", "pattern": pattern, "const": text})


def _problem(schema: Json) -> str:
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    return " ".join(LLMatcher.validate_grammar(grammar).split())


def _says_unsatisfiable(problem: str) -> bool:
    return problem.startswith("Unsatisfiable schema")
