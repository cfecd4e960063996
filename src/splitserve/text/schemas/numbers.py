"""Puts a number's limits in a form that llguidance, which counts in i64 and f64, gets right."""

import math
from fractions import Fraction

from splitserve.text.schemas.case import Bound, Case
from splitserve.text.schemas.node import Json, SchemaError

_MAX_INTEGER = 2**63 - 1024  # the last that is both an i64 and an f64
_MAX_NUMBER = 9 * 10**18
_MIN_NUMBER = 1e-50  # each digit is a level of a regex, and those are limited
_EXACT = 2**53


def number_rules(case: Case, integer: bool, lenient: bool) -> list[Json]:
    """A bound that is out of reach is moved inwards, or left out if `lenient`."""
    (low, low_open), (high, high_open) = case.bounds()
    limit = _MAX_INTEGER if integer else _MAX_NUMBER
    if lenient:
        low, high = (
            low if abs(low) <= limit else -math.inf,
            high if abs(high) <= limit else math.inf,
        )
    if low > limit or high < -limit:
        raise SchemaError(f"a number beyond {limit:.1e} cannot be enforced")
    if any(10**18 <= abs(bound) < math.inf for bound in (low, high)):  # it needs both ends then
        low, high = max(low, -limit), min(high, limit)
    bounds = {}
    if low > -math.inf:
        value, is_open = _lower((low, low_open), high, integer)
        bounds["exclusiveMinimum" if is_open else "minimum"] = value
    if high < math.inf:
        value, is_open = _lower((-high, high_open), -low, integer)
        bounds["exclusiveMaximum" if is_open else "maximum"] = -value + 0  # never -0.0
    step = common_multiple(case)
    if step and step > limit:
        if lenient:
            return [bounds]
        raise SchemaError(f"a multipleOf beyond {limit:.1e} cannot be enforced")
    return [bounds, {"multipleOf": float(step)}] if step else [bounds]


def common_multiple(case: Case) -> Fraction | None:
    if not (steps := [Fraction(str(step)) for step in case.each("multipleOf")]):
        return None
    numerator = math.lcm(*(step.numerator for step in steps))
    return Fraction(numerator, math.gcd(*(step.denominator for step in steps)))


def is_writable(value: object) -> bool:
    """Whether llguidance writes this constant as it is, and no rounded one."""
    if isinstance(value, dict | list):
        return all(map(is_writable, value.values() if isinstance(value, dict) else value))
    if isinstance(value, int):
        return abs(value) <= _MAX_INTEGER and float(value) == value
    return not isinstance(value, float) or abs(value) <= _EXACT


def _lower(bound: Bound, high: float, integer: bool) -> Bound:
    low, is_open = bound
    if integer:
        low = math.floor(low) + 1 if is_open else math.ceil(low)
        return (low if float(low) >= low else int(math.nextafter(low, math.inf))), False
    if abs(low) > _EXACT:  # its shortest digits may lie on either side of it
        return math.nextafter(math.nextafter(low, math.inf), math.inf), False
    if 0 < abs(low) < _MIN_NUMBER:
        return (_MIN_NUMBER if low > 0 else 0), False
    if is_open and low >= 0 and low == int(low) and high < low + 1:  # or it would admit `low`
        step = 10.0 ** (math.floor(math.log10(high - low)) - 9)
        return max(low + step, math.nextafter(low, math.inf)), False
    return bound
