"""Compiles a grammar with llguidance, within the limits that routers and workers share.

As a program, it tries grammars out for a router: each line in is a grammar, and each line out
has, in JSON, what is wrong with it and its form for workers. The first line in gives the tokenizer.
"""

import functools
import json
import resource
import sys
import time
from collections.abc import Iterator

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from splitserve.text.grammar_walks import Walker
from splitserve.text.schemas.node import Json
from splitserve.text.schemas.rewrite import is_lenient, lenient_schemas, strict_schema

LARK_OR_GBNF = "lark_or_gbnf"  # a key of our own, for a part that is still to be converted
RELAXING_S = 2.0  # then tools that are not strict lose what is slow, to stay in the trial's time
# These bound the work of each token's mask, to some tens of milliseconds. An optional property
# takes four items of a row. A trial allows less, since it sees only some of the masks.
_LIMITS = LLParserLimits(
    max_items_in_row=20_000, step_max_items=100_000, step_lexer_fuel=400_000, verbose_errors=False
)
_TRIAL_LIMITS = LLParserLimits(
    max_items_in_row=10_000, step_max_items=50_000, step_lexer_fuel=300_000, verbose_errors=False
)
_TRIAL_BYTES = 2 << 30
_TRIAL_FRAMES = 5_000  # a chain of references takes about ten for each link
_PART_TOKENS = 12


def compile_grammar(
    tokenizer: LLTokenizer, grammar: str, limits: LLParserLimits = _LIMITS
) -> LLMatcher:
    """Releases the GIL. A bad grammar gives a matcher that `is_error`."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # the first mask is the dearest, and shows a grammar with no way in
    return matcher


def describe_error(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:300]


class Converter:
    """Holds the GIL, for a time that grows with the square of a grammar's rules."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._walker = Walker(tokenizer)
        self._part_problem = functools.lru_cache(256)(self._try_part)

    def convert(self, grammar: str) -> str:
        """The grammar as workers take it. Raises ValueError if they could not enforce it."""
        whole, deadline_s = json.loads(grammar), time.monotonic() + RELAXING_S
        looser: list[tuple[Json, Iterator[Json]]] = []
        # The small ones come first, so that a slow one takes only its own time.
        for part in sorted(whole["grammars"], key=lambda part: len(json.dumps(part))):
            if LARK_OR_GBNF in part:
                part["lark_grammar"] = _to_lark(part.pop(LARK_OR_GBNF))
            elif "json_schema" in part and is_lenient(part["json_schema"]):
                schemas = lenient_schemas(part["json_schema"], self._overload, deadline_s)
                part["json_schema"] = next(filter(_compiles, schemas))
                looser.append((part, schemas))
            elif "json_schema" in part:
                part["json_schema"] = strict_schema(part["json_schema"], self._overload)
        while problem := self._problem(converted := json.dumps(whole, separators=(",", ":"))):
            if not self._loosen(whole, looser):
                raise ValueError(problem)
        return converted

    def _loosen(self, whole: Json, looser: list[tuple[Json, Iterator[Json]]]) -> bool:
        """Loosens the tools that fail alone, or else the larger half. False if that is no cure."""
        tight = {id(part) for part, _ in looser}
        rest = [part | _ANY_OBJECT if id(part) in tight else part for part in whole["grammars"]]
        if not looser or self._problem(json.dumps({"grammars": rest})):
            return False
        looser.sort(key=lambda pair: len(json.dumps(pair[0])))
        failing = [pair for pair in looser if self._overload(pair[0]["json_schema"])]
        for pair in failing or looser[len(looser) // 2 :]:
            part, schemas = pair
            if schema := next(filter(_compiles, schemas), None):
                part["json_schema"] = schema
            else:
                looser.remove(pair)
        return True

    def _problem(self, grammar: str) -> str:
        matcher = compile_grammar(self._tokenizer, grammar, _TRIAL_LIMITS)
        if matcher.is_error():
            return describe_error(matcher)
        failed = self._walker.limit_met(matcher)
        return (
            f"choosing a token would be too much work: {describe_error(failed)}" if failed else ""
        )

    def _overload(self, schema: Json) -> str:
        return self._part_problem(_alone(schema))

    def _try_part(self, grammar: str) -> str:
        matcher = compile_grammar(self._tokenizer, grammar, _TRIAL_LIMITS)
        failed = matcher if matcher.is_error() else self._walker.limit_met(matcher, _PART_TOKENS)
        return describe_error(failed) if failed else ""


_ANY_OBJECT = {"json_schema": {"type": "object"}}


def _alone(schema: Json) -> str:
    return json.dumps({"grammars": [{"json_schema": schema}]})


def _compiles(schema: Json) -> bool:
    return not LLMatcher.validate_grammar(_alone(schema))


def _to_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the converter has no error class for all of its faults
        raise ValueError(f"neither Lark with a start rule nor GBNF: {error}") from None


def main() -> None:
    source, end_ids = json.loads(sys.stdin.buffer.readline())
    try:
        converter = Converter(LLTokenizer(source, eos_token=end_ids))
    except ValueError as error:
        converter, unusable = None, f"this model's tokenizer does not suit grammars: {error}"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_TRIAL_BYTES, _TRIAL_BYTES))
    sys.setrecursionlimit(_TRIAL_FRAMES)
    print(flush=True)
    for line in sys.stdin.buffer:
        try:
            verdict = ["", converter.convert(line.decode())] if converter else [unusable, ""]
        except ValueError as error:
            verdict = [str(error)[:300], ""]
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
