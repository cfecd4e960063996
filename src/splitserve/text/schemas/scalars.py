"""Turns the limits on a case's strings and numbers into rules that llguidance gets right.

A rule is a small schema, such as `{"maxLength": 8}`. A lenient writer drops rules one by one.
"""

import math
from fractions import Fraction

from splitserve.text.schemas.case import Bound, Case
from splitserve.text.schemas.node import Json, SchemaError

_MAX_COUNTED_CHARS = 65_536  # each takes three or four of the lexer's 250,000 states
_UNREACHABLE_CHARS = 2**31 - 1  # how some languages write "no limit"; no answer is that long
# llguidance counts in i64 and f64.
_MAX_INTEGER = 2**63 - 1024  # the last that is both an i64 and an f64
_MAX_NUMBER = 9 * 10**18
_MIN_NUMBER = 1e-50  # each digit is a level of a regex, and those are limited
_MAX_EXACT_FLOAT = 2**53

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_EARLY_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
_DAY = f"(?:{_EARLY_DAY}|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-]{_CLOCK})"
_HEX = "[0-9a-fA-F]"
_URI_CHAR = rf"(?:[\w.~!$&'()*+,;=-]|%{_HEX}{{2}})"
_URI_REST = f"(?:{_URI_CHAR}|[:@/?])*"
_URI_START = rf"(?:[a-zA-Z][a-zA-Z0-9+.-]*:)?//{_URI_CHAR}+(?::\d+)?|{_URI_CHAR}*"
_URI_PATH = rf"(?:/(?:{_URI_CHAR}|[:@])+)*/?"
_URI_BASE = f"(?:(?:{_URI_START}){_URI_PATH}|[a-zA-Z]+:(?:{_URI_CHAR}|[:@])+)"
_URI_REFERENCE = rf"{_URI_BASE}(?:\?{_URI_REST})?(?:#{_URI_REST})?"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_LABEL = "[a-zA-Z0-9]{1,15}(?:-[a-zA-Z0-9]{1,15}){0,2}"
_CLASS = r"\[\^?(?:a-z|A-Z|0-9|[\w .,:/@]|\\[dws.])+-?\]"
_ATOM = rf"(?:[^\\\[\](){{}}*+?|^$]|\\[dDwWsS.\\/\[\](){{}}*+?|^$-]|{_CLASS})"
_TIMES = r"(?:[*+?]\??|\{\d{1,3},?\})?"
_PIECES = rf"(?:{_ATOM}{_TIMES}|[|^$])*"

# llguidance's own dates take 29 February in any year, and its times a 60th second in any minute.
_EXACT_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(?:0|[1-9]\d*)(?:#|{_POINTER})",
}
# The usual values of the standard's other formats, which a validator may check.
_NARROWER_FORMATS: dict[str, Json] = {
    "idn-email": {"format": "email"},
    "idn-hostname": {"pattern": rf"^{_LABEL}(?:\.{_LABEL}){{0,4}}$"},
    "iri": {"format": "uri"},
    "iri-reference": {"pattern": f"^{_URI_REFERENCE}$"},
    "uri-reference": {"pattern": f"^{_URI_REFERENCE}$"},
    "uri-template": {"pattern": r"^(?:[\w.~!$&()*+,;=:@/?#-]|\{[+#./;?&]?\w+(?:,\w+)*\})*$"},
    "regex": {"pattern": rf"^{_PIECES}(?:\((?:\?:)?{_PIECES}\){_TIMES}{_PIECES})*$"},
}
_BUILT_IN_FORMATS = {"duration", "email", "hostname", "ipv4", "ipv6", "uri"}  # llguidance has these


def string_rules(case: Case, lenient: bool) -> list[Json]:
    """A format that the standard does not define is only an annotation."""
    rules = [{"pattern": pattern} for pattern in dict.fromkeys(case.each("pattern"))]
    for name in dict.fromkeys(case.each("format")):
        if name in _EXACT_FORMATS:
            rules.append({"pattern": f"^{_EXACT_FORMATS[name]}$"})
        elif name in _BUILT_IN_FORMATS:
            rules.append({"format": name})
        elif name in _NARROWER_FORMATS and not lenient and case.values is None:
            rules.append(_NARROWER_FORMATS[name])
    return rules if case.values is not None else rules + _length_rules(case, lenient)


def _length_rules(case: Case, lenient: bool) -> list[Json]:
    least, most = case.size("string")
    if least > _MAX_COUNTED_CHARS and not lenient:
        raise SchemaError(f"minLength is {least:,}; the limit is {_MAX_COUNTED_CHARS:,}")
    rules: list[Json] = [{"minLength": least}] if 0 < least <= _MAX_COUNTED_CHARS else []
    if most <= _MAX_COUNTED_CHARS or (most < _UNREACHABLE_CHARS and not lenient):
        rules.append({"maxLength": min(most, _MAX_COUNTED_CHARS)})
    return rules


def number_rules(case: Case, is_integer: bool, lenient: bool) -> list[Json]:
    """A bound that is out of llguidance's range is moved inwards, or left out if `lenient`."""
    lower, upper = case.bounds()
    low, high = lower.value, upper.value
    limit = _MAX_INTEGER if is_integer else _MAX_NUMBER
    if lenient and abs(low) > limit:
        low = -math.inf
    if lenient and abs(high) > limit:
        high = math.inf
    if low > limit or high < -limit:
        raise SchemaError(f"a number beyond {limit:.1e} cannot be enforced")
    if any(10**18 <= abs(end) < math.inf for end in (low, high)):  # llguidance needs both ends then
        low, high = max(low, -limit), min(high, limit)
    bounds = {}
    if low > -math.inf:
        value, is_exclusive = _safe_minimum(Bound(low, lower.is_exclusive), high, is_integer)
        bounds["exclusiveMinimum" if is_exclusive else "minimum"] = value
    if high < math.inf:
        value, is_exclusive = _safe_minimum(Bound(-high, upper.is_exclusive), -low, is_integer)
        bounds["exclusiveMaximum" if is_exclusive else "maximum"] = -value + 0  # never -0.0
    step = common_multiple(case)
    if step and step <= limit:
        return [bounds, {"multipleOf": float(step)}]
    if step and not lenient:
        raise SchemaError(f"a multipleOf beyond {limit:.1e} cannot be enforced")
    return [bounds]


def _safe_minimum(bound: Bound, high: float, is_integer: bool) -> Bound:
    """The nearest lower bound under which llguidance admits no number that `bound` excludes."""
    low = bound.value
    if is_integer:
        low = bound.first_integer()
        return Bound(low if float(low) >= low else int(math.nextafter(low, math.inf)))
    if abs(low) > _MAX_EXACT_FLOAT:  # its shortest digits may lie on either side of it
        return Bound(math.nextafter(math.nextafter(low, math.inf), math.inf))
    if 0 < abs(low) < _MIN_NUMBER:
        return Bound(_MIN_NUMBER if low > 0 else 0)
    if bound.is_exclusive and low >= 0 and low == int(low) and high < low + 1:
        step = 10.0 ** (math.floor(math.log10(high - low)) - 9)  # or llguidance would admit `low`
        return Bound(max(low + step, math.nextafter(low, math.inf)))
    return bound


def common_multiple(case: Case) -> Fraction | None:
    """The least common multiple of the case's `multipleOf` keywords."""
    steps = [Fraction(str(step)) for step in case.each("multipleOf")]
    if not steps:
        return None
    numerator = math.lcm(*(step.numerator for step in steps))
    return Fraction(numerator, math.gcd(*(step.denominator for step in steps)))


def is_writable(value: object) -> bool:
    """Whether llguidance writes this constant as it is, without rounding a number in it."""
    if isinstance(value, dict | list):
        return all(map(is_writable, value.values() if isinstance(value, dict) else value))
    if isinstance(value, int):
        return abs(value) <= _MAX_INTEGER and float(value) == value
    return not isinstance(value, float) or abs(value) <= _MAX_EXACT_FLOAT
