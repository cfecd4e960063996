"""Lists how a value can violate a schema, for `not`, `if` and `oneOf`.

A violation is itself a schema. For example, `{"exclusiveMaximum": 3}` violates `{"minimum": 3}`.
"""

import itertools
import math
from typing import Any

from splitserve.text.schemas.case import Case, are_tagged, may_hold, property_of
from splitserve.text.schemas.node import (
    ALL_KINDS,
    NOTHING,
    NUMBERS,
    SIZE_KEYWORDS,
    Node,
    kind_of,
    of_kind,
    one_of_values,
)

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
# No grammar has all the values that violate these keywords.
_NOT_NEGATABLE = {
    "string": {"pattern", "format"},
    "integer": {"multipleOf"},
    "fraction": {"multipleOf"},
    "array": {"items", "contains", "uniqueItems", "unevaluatedItems"},
    "object": {
        "additionalProperties",
        "patternProperties",
        "propertyNames",
        "unevaluatedProperties",
    },
}


def violations(node: Node, case: Case) -> list[Node]:
    """Each violates a keyword of `node` other than `allOf`. `case` says which are worth having."""
    found = []
    if "type" in node:
        found.append(of_kind(*ALL_KINDS - node["type"]))
    if "enum" in node:
        found += _other_values(node["enum"], case)
    if "not" in node:
        found.append(node["not"])
    for keyword in sorted(node.keys() & {"anyOf", "oneOf"}):
        found.append(Node(allOf=[child.negated for child in node[keyword]]))
    for keyword, opposite in _OPPOSITE_BOUNDS.items():
        if keyword in node:
            found.append(of_kind(*NUMBERS, **{opposite: node[keyword]}))
    for kind, (least, most) in SIZE_KEYWORDS.items():
        if node.get(least):
            found.append(of_kind(kind, **{most: node[least] - 1}))
        if most in node:
            found.append(of_kind(kind, **{least: node[most] + 1}))
    for index, child in enumerate(node.get("prefixItems") or filter(None, [node.get("items")])):
        prefix = [*(Node() for _ in range(index)), child.negated]
        found.append(of_kind("array", prefixItems=prefix, minItems=index + 1))
    found += [_without(name) for name in node.get("required", ()) if name not in case.required]
    for name in dict.fromkeys([*case.names(), *node.get("properties", ())]):
        for child in filter(None, property_of(node, name)):
            found.append(of_kind("object", properties={name: child.negated}, required=[name]))
    return found


def unlisted_violations(node: Node, case: Case) -> dict[str, str]:
    """For each kind of value that has violations besides those listed, a keyword to blame."""
    blamed = {}
    for kind in case.kinds:
        keywords = {keyword for keyword in _NOT_NEGATABLE.get(kind, ()) if node.get(keyword)}
        if "oneOf" in node and not are_tagged(node["oneOf"], case.parts):
            keywords.add("oneOf")
        enum_kinds = map(kind_of, node.get("enum", {}).values())
        if kind in ("array", "object") and case.values is None and kind in enum_kinds:
            keywords.add("enum")
        if keywords:
            blamed[kind] = min(keywords)
    return blamed


def cheapest_violation(node: Node, case: Case) -> Node | None:
    """Leaving out a required property that `case` never mentions costs `case` nothing."""
    if case.kinds == {"object"} and node.get("required"):
        mentioned = set(case.names())
        for name in node["required"]:
            if name not in mentioned and may_hold(case.property(name)):
                return _without(name)
    return None


def _without(name: str) -> Node:
    return of_kind("object", properties={name: NOTHING})


def _other_values(enum: dict[object, Any], case: Case) -> list[Node]:
    if case.values is not None:
        return [Node(enum={key: value for key, value in case.values.items() if key not in enum})]
    by_kind: dict[str, list[Any]] = {}
    for value in enum.values():
        by_kind.setdefault(kind_of(value), []).append(value)
    numbers = sorted([*by_kind.get("integer", ()), *by_kind.get("fraction", ())])
    others = [of_kind(*ALL_KINDS - by_kind.keys() - (NUMBERS if numbers else set()))]
    if "boolean" in by_kind:
        others.append(one_of_values([b for b in (False, True) if b not in by_kind["boolean"]]))
    if numbers:
        for low, high in itertools.pairwise([-math.inf, *numbers, math.inf]):
            gap = {"exclusiveMinimum": low, "exclusiveMaximum": high}
            finite = {keyword: end for keyword, end in gap.items() if abs(end) != math.inf}
            others.append(of_kind(*NUMBERS, **finite))
    if "string" in by_kind:
        others.append(of_kind("string", pattern=f"^{_none_of(by_kind['string'])}$"))
    return others


def _none_of(texts: list[str]) -> str:
    """A regex for any other string: one that ends early, or leaves the path of every text."""
    rests: dict[str, list[str]] = {}
    for text in filter(None, texts):
        rests.setdefault(rf"\x{{{ord(text[0]):x}}}", []).append(text[1:])
    elsewhere = rf"[^{''.join(rests)}][\s\S]*" if rests else r"[\s\S]+"
    options = [elsewhere, *(first + _none_of(rest) for first, rest in rests.items())]
    return f"(?:{'|'.join(options)}){'' if '' in texts else '?'}"
