"""Compiles a grammar with llguidance, within the limits that routers and workers share.

As a program, it tries grammars out for a router: each line in is a grammar, and each line out
has, in JSON, what is wrong with it and its form for workers. The first line in gives the tokenizer.
"""

import json
import resource
import sys

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

LARK_OR_GBNF = "lark_or_gbnf"  # a key of our own, for a part that is still to be converted
# llguidance's own limits bound the work of each token's mask, to some tens of milliseconds.
_LIMITS = LLParserLimits(verbose_errors=False)
_TRIAL_BYTES = 2 << 30


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Releases the GIL. A bad grammar gives a matcher that `is_error`."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # the first mask is the dearest, and shows a grammar with no way in
    return matcher


def describe_error(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().split())[:300]


def convert_parts(grammar: str) -> str:
    """Raises ValueError. It holds the GIL, for a time that grows with the square of the rules."""
    whole = json.loads(grammar)
    for part in whole["grammars"]:
        if LARK_OR_GBNF in part:
            try:
                part["lark_grammar"] = any_to_lark(part.pop(LARK_OR_GBNF))
            except Exception as error:  # the converter has no error class for all of its faults
                raise ValueError(f"neither Lark with a start rule nor GBNF: {error}") from None
    return json.dumps(whole)


def main() -> None:
    source, end_ids = json.loads(sys.stdin.buffer.readline())
    try:
        tokenizer = LLTokenizer(source, eos_token=end_ids)
    except ValueError as error:
        tokenizer, unusable = None, f"this model's tokenizer does not suit grammars: {error}"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_TRIAL_BYTES, _TRIAL_BYTES))
    print(flush=True)
    for line in sys.stdin.buffer:
        try:
            grammar = convert_parts(line.decode())
            problem = describe_error(compile_grammar(tokenizer, grammar)) if tokenizer else unusable
        except ValueError as error:
            grammar, problem = "", str(error)[:300]
        print(json.dumps([problem, grammar]), flush=True)


if __name__ == "__main__":
    main()
