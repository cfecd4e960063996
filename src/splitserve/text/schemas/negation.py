"""The ways in which a value can break a schema, for `not`, `if` and `oneOf`."""

import math
from typing import Any

from splitserve.text.schemas.case import Case, property_of
from splitserve.text.schemas.node import (
    ALL_KINDS,
    NOTHING,
    NUMBERS,
    Node,
    kind_of,
    of_kind,
    one_of_values,
)
from splitserve.text.schemas.overlap import are_tagged, may_hold

_FLIPPED = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_SIZES = {"Length": "string", "Items": "array", "Properties": "object"}
# No grammar has all the values that break these.
_PARTLY_BREAKABLE = {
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


def ways_to_break(node: Node, case: Case) -> list[Node]:
    """Each breaks a keyword of `node` other than `allOf`. `case` says which are worth having."""
    ways = []
    if "type" in node:
        ways.append(of_kind(*ALL_KINDS - node["type"]))
    if "enum" in node:
        ways += _other_values(node["enum"], case)
    if "not" in node:
        ways.append(node["not"])
    for keyword in sorted(node.keys() & {"anyOf", "oneOf"}):
        ways.append(Node(allOf=[child.opposite for child in node[keyword]]))
    ways += [of_kind(*NUMBERS, **{to: node[key]}) for key, to in _FLIPPED.items() if key in node]
    for what, kind in _SIZES.items():
        if node.get(f"min{what}"):
            ways.append(of_kind(kind, **{f"max{what}": node[f"min{what}"] - 1}))
        if f"max{what}" in node:
            ways.append(of_kind(kind, **{f"min{what}": node[f"max{what}"] + 1}))
    for index, child in enumerate(node.get("prefixItems") or filter(None, [node.get("items")])):
        prefix = [*(Node() for _ in range(index)), child.opposite]
        ways.append(of_kind("array", prefixItems=prefix, minItems=index + 1))
    ways += [_without(name) for name in node.get("required", ()) if name not in case.required]
    for name in dict.fromkeys([*case.names(), *node.get("properties", ())]):
        for child in filter(None, property_of(node, name)):
            ways.append(of_kind("object", properties={name: child.opposite}, required=[name]))
    return ways


def missing_ways(node: Node, case: Case) -> dict[str, str]:
    """For each kind of value that can break `node` in a way that is not listed, the keyword."""
    missing = {}
    for kind in case.kinds:
        keywords = {keyword for keyword in _PARTLY_BREAKABLE.get(kind, ()) if node.get(keyword)}
        if "oneOf" in node and not are_tagged(node["oneOf"], case.parts):
            keywords.add("oneOf")
        listed = map(kind_of, node.get("enum", {}).values())
        if kind in ("array", "object") and case.values is None and kind in listed:
            keywords.add("enum")
        if keywords:
            missing[kind] = min(keywords)
    return missing


def unmentioned_property(node: Node, case: Case) -> Node | None:
    """Leaving out a property that only `node` knows of breaks it, and costs `case` nothing."""
    if case.kinds == {"object"} and (names := [*node.get("required", ())]):
        mentioned = set(case.names())
        for name in names:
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
    ways = [of_kind(*ALL_KINDS - by_kind.keys() - (NUMBERS if numbers else set()))]
    if "boolean" in by_kind:
        ways.append(one_of_values([b for b in (False, True) if b not in by_kind["boolean"]]))
    if numbers:
        for low, high in zip([-math.inf, *numbers], [*numbers, math.inf], strict=True):
            bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
            ways.append(
                of_kind(*NUMBERS, **{k: v for k, v in bounds.items() if abs(v) != math.inf})
            )
    if "string" in by_kind:
        ways.append(of_kind("string", pattern=f"^{_none_of(by_kind['string'])}$"))
    return ways


def _none_of(texts: list[str]) -> str:
    """A regex for any other string: one that ends early, or leaves the path of every text."""
    rests: dict[str, list[str]] = {}
    for text in filter(None, texts):
        rests.setdefault(rf"\x{{{ord(text[0]):x}}}", []).append(text[1:])
    elsewhere = rf"[^{''.join(rests)}][\s\S]*" if rests else r"[\s\S]+"
    options = [elsewhere, *(first + _none_of(rest) for first, rest in rests.items())]
    return f"(?:{'|'.join(options)}){'' if '' in texts else '?'}"
