"""A string's lengths, patterns and formats, as rules that llguidance can compile."""

from splitserve.text.schemas.case import Case
from splitserve.text.schemas.formats import BUILT_IN, EXACT_FORMATS, NARROWER_FORMATS
from splitserve.text.schemas.node import Json, SchemaError

MAX_COUNTED_CHARS = 65_536  # each takes three or four of the lexer's 250,000 states
_UNREACHABLE_CHARS = 2**31 - 1  # how some languages write "no limit"; no answer is that long


def string_rules(case: Case, lenient: bool) -> list[Json]:
    """A format that the standard does not define is only an annotation."""
    rules = [{"pattern": pattern} for pattern in dict.fromkeys(case.each("pattern"))]
    for name in dict.fromkeys(case.each("format")):
        if name in EXACT_FORMATS:
            rules.append({"pattern": f"^{EXACT_FORMATS[name]}$"})
        elif name in BUILT_IN:
            rules.append({"format": name})
        elif name in NARROWER_FORMATS and not lenient and case.values is None:
            rules.append(NARROWER_FORMATS[name])
    return rules if case.values is not None else rules + _length_rules(case, lenient)


def _length_rules(case: Case, lenient: bool) -> list[Json]:
    least, most = case.size("Length")
    if least > MAX_COUNTED_CHARS and not lenient:
        raise SchemaError(f"minLength is {least:,}; the limit is {MAX_COUNTED_CHARS:,}")
    rules: list[Json] = [{"minLength": least}] if 0 < least <= MAX_COUNTED_CHARS else []
    if most <= MAX_COUNTED_CHARS or (most < _UNREACHABLE_CHARS and not lenient):
        rules.append({"maxLength": min(most, MAX_COUNTED_CHARS)})
    return rules
