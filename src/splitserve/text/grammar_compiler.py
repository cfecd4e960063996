"""Compiles a grammar with llguidance, within the limits that routers and workers share.

As a program, it tries grammars out for a router. The first line of input gives the tokenizer, and
each later line is a grammar. Each line of output is `[what is wrong, the grammar for workers]`.
"""

import functools
import json
import random
import re
import resource
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from splitserve.text.formats.argument_grammar import ArgumentGrammar
from splitserve.text.formats.layout import ArgumentFormat
from splitserve.text.schemas.node import Json
from splitserve.text.schemas.patterns import as_grammar, compile_error
from splitserve.text.schemas.rewrite import is_lenient, lenient_schemas, strict_schema

LARK_OR_GBNF = "lark_or_gbnf"  # a key of our own, for a part that is still to be converted
KEYED_ARGUMENTS = "keyed_arguments"  # another, beside the schema of arguments that are not JSON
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
_ANY_OBJECT = {"json_schema": {"type": "object"}}

_WALKS = 3
_WALK_TOKENS = 48
_SCHEMA_WALK_TOKENS = 12  # for a walk through one schema alone
_WALK_S = 0.1  # of the processor's time
_PUNCTUATION = '"{[:,'  # which leads on to the next choice, where a random letter would not
_LIMIT_ERROR = re.compile(r"too many (items|states|expressions)|row has \d+ items", re.IGNORECASE)


def compile_grammar(
    tokenizer: LLTokenizer, grammar: str, limits: LLParserLimits = _LIMITS
) -> LLMatcher:
    """Releases the GIL. A bad grammar gives a matcher that `is_error`."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # the first mask costs most, and shows a grammar that admits nothing
    return matcher


def describe_error(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:300]


class _Walker:
    """Takes random paths through a grammar, to meet the parser's limits before a stream does."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        def tokens(characters: str) -> list[int]:
            return [ids[0] for c in characters if len(ids := tokenizer.greedy_tokenize(c)) == 1]

        self._punctuation = tokens(_PUNCTUATION)
        self._characters = tokens("".join(map(chr, range(32, 127))) + "\n")

    def limit_met(self, start: LLMatcher, tokens: int) -> str:
        """The error, if any. A dead end does not count, since the model may never go there."""
        rng = random.Random(0)  # so that every router comes to one verdict
        for _ in range(_WALKS):
            matcher = start.deep_copy()
            deadline_s = time.thread_time() + _WALK_S
            for step in range(tokens):
                mask = int.from_bytes(matcher.compute_bitmask(), "little")
                if matcher.is_stopped() or (step > 3 and time.thread_time() > deadline_s):
                    break
                matcher.consume_token(self._pick(mask, rng))
            if _LIMIT_ERROR.search(matcher.get_error()):
                return describe_error(matcher)
        return ""

    def _pick(self, mask: int, rng: random.Random) -> int:
        for tokens in (self._punctuation if rng.random() < 0.7 else [], self._characters):
            if allowed := [token for token in tokens if mask & (1 << token)]:
                return rng.choice(allowed)
        return mask.bit_length() - 1


class _LenientPart(NamedTuple):
    """The part of a grammar for a tool that is not strict, and the looser schemas left for it."""

    part: Json
    schemas: Iterator[Json]


class Converter:
    """Puts a grammar in the form that workers take, and tries it out.

    It holds the GIL for a time that grows with the square of a grammar's rules.
    """

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._walker = _Walker(tokenizer)
        self._try_cached = functools.lru_cache(256)(self._try)

    def convert(self, grammar: str) -> str:
        """Raises ValueError if workers could not enforce the grammar."""
        whole = json.loads(grammar)
        deadline_s = time.monotonic() + RELAXING_S
        lenient = []
        # The small ones come first, so that a slow one takes only its own time.
        for part in sorted(whole["grammars"], key=lambda part: len(json.dumps(part))):
            if keyed := part.get(KEYED_ARGUMENTS):
                layout, given = ArgumentFormat(**keyed["layout"]), part["json_schema"]
                part[KEYED_ARGUMENTS] = ArgumentGrammar(layout, keyed["markers"], given)
            if LARK_OR_GBNF in part:
                part["lark_grammar"] = _to_lark(part.pop(LARK_OR_GBNF))
            elif "json_schema" in part and is_lenient(part["json_schema"]):
                candidates = lenient_schemas(part["json_schema"], self._try_schema, deadline_s)
                schemas = (schema for schema in candidates if not compile_error(schema))
                part["json_schema"] = next(schemas)
                lenient.append(_LenientPart(part, schemas))
            elif "json_schema" in part:
                part["json_schema"] = strict_schema(part["json_schema"], self._try_schema)
        while True:
            converted = _write(whole["grammars"])
            problem = self._try_grammar(converted)
            if not problem:
                return converted
            if not self._loosen(whole, lenient):
                raise ValueError(problem)

    def _loosen(self, whole: Json, lenient: list[_LenientPart]) -> bool:
        """Loosens the tools that fail alone, or else the larger half. False if that is no cure."""
        ids = {id(tool.part) for tool in lenient}
        loosest = [part | _ANY_OBJECT if id(part) in ids else part for part in whole["grammars"]]
        if not lenient or self._try_grammar(_write(loosest)):
            return False
        lenient.sort(key=lambda tool: len(json.dumps(tool.part["json_schema"])))
        failing = [tool for tool in lenient if self._try_part(tool.part)]
        for tool in failing or lenient[len(lenient) // 2 :]:
            if schema := next(tool.schemas, None):
                tool.part["json_schema"] = schema
            else:
                lenient.remove(tool)
        return True

    def _try_grammar(self, grammar: str) -> str:
        return self._try(grammar, _WALK_TOKENS, "choosing a token would be too much work: ")

    def _try_part(self, part: Json) -> str:
        return self._try_cached(_write([part]), _SCHEMA_WALK_TOKENS)

    def _try_schema(self, schema: Json) -> str:
        return self._try_cached(as_grammar(schema), _SCHEMA_WALK_TOKENS)

    def _try(self, grammar: str, walk_tokens: int, limit_prefix: str = "") -> str:
        """Says what is wrong with the grammar, if anything."""
        matcher = compile_grammar(self._tokenizer, grammar, _TRIAL_LIMITS)
        if matcher.is_error():
            return describe_error(matcher)
        error = self._walker.limit_met(matcher, walk_tokens)
        return limit_prefix + error if error else ""


def _write(parts: list[Json]) -> str:
    """As llguidance takes it."""
    written = [
        {"name": part["name"], "lark_grammar": part[KEYED_ARGUMENTS].write(part["json_schema"])}
        if KEYED_ARGUMENTS in part
        else part
        for part in parts
    ]
    return json.dumps({"grammars": written}, separators=(",", ":"))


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
        converter = None
        unusable = f"this model's tokenizer does not suit grammars: {error}"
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
