"""Proves that no value satisfies some schemas together. What it cannot prove may be satisfiable."""

import itertools
from collections.abc import Iterator

from splitserve.text.schemas.case import Case, Nodes
from splitserve.text.schemas.node import Node, SchemaError
from splitserve.text.schemas.probes import is_satisfiable, matches

_DEPTH = 3  # objects and arrays that a proof enters
_CASES = 256


def may_hold(nodes: Nodes, given: Nodes = (), depth: int = _DEPTH) -> bool:
    """Of `given`, only their own keywords count: they are the parts of a case."""
    for count, case in enumerate(_rough_cases(given, nodes)):
        if count == _CASES or possible_kinds(case, depth):
            return True
    return False


def possible_kinds(case: Case, depth: int = _DEPTH) -> frozenset[str]:
    return frozenset(kind for kind in case.kinds if _may_be(case, kind, depth))


def flatten(nodes: Nodes) -> Nodes:
    """The nodes, and all that they include without a choice."""
    found: dict[Node, None] = {}
    todo = list(reversed(nodes))
    while todo:
        if (node := todo.pop()) not in found:
            found[node] = None
            todo += reversed(node.get("allOf", ()))
    return tuple(found)


def are_tagged(branches: list[Node], given: Nodes) -> bool:
    """Whether the value, or one property of it, tells the branches apart. Linear in branches."""
    tags = [_tags(Case(given + flatten((branch,)))) for branch in branches]
    for place in tags[0] if tags else ():
        values = [value for tag in tags for value in tag.get(place, ())]
        if all(place in tag for tag in tags) and len(values) == len(set(values)):
            return True
    return False


def _tags(case: Case) -> dict[str | None, dict[object, object]]:
    if case.values is not None:
        return {None: case.values}
    names = case.required if case.kinds == {"object"} else {}
    values = {name: Case(flatten(case.property(name))).values for name in names}
    return {name: listed for name, listed in values.items() if listed is not None}


def _rough_cases(given: Nodes, nodes: Nodes) -> Iterator[Case]:
    """Together they cover every valid value: `not` is ignored, and `oneOf` is read as `anyOf`."""
    parts = flatten(nodes)
    case = Case(given + parts)
    choices = [part[key] for part in parts for key in ("anyOf", "oneOf") if key in part]
    if not choices or not case.kinds:
        yield case
        return
    for chosen in itertools.product(*choices):
        yield from _rough_cases(case.parts, chosen)


def _may_be(case: Case, kind: str, depth: int) -> bool:
    try:
        if kind == "string" and (patterns := case.each("pattern")):
            return _may_match(case, patterns)
        if kind == "object" and depth:
            return all(may_hold(case.property(name), (), depth - 1) for name in case.required)
        if kind == "array" and depth:
            prefix = max(map(len, case.each("prefixItems")), default=0)
            indexes = range(min(case.size("Items")[0], prefix + 1))
            return all(may_hold(case.item(index), (), depth - 1) for index in indexes)
    except SchemaError:
        pass  # a pattern that cannot be read proves nothing
    return True


def _may_match(case: Case, patterns: list[str]) -> bool:
    if case.values is not None:
        texts = (value for value in case.values.values() if isinstance(value, str))
        return any(all(matches(pattern, text) for pattern in patterns) for text in texts)
    rules = [
        {key: value} for key in ("minLength", "maxLength", "pattern") for value in case.each(key)
    ]
    return is_satisfiable({"type": "string", "allOf": rules})
