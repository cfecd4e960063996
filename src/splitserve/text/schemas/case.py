"""A case of a schema, and the proofs that no value fits one."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from splitserve.text.schemas.node import (
    ALL_KINDS,
    NUMBERS,
    SIZE_KEYWORDS,
    Node,
    Nodes,
    SchemaError,
    flatten,
    kind_of,
)
from splitserve.text.schemas.patterns import is_satisfiable, matches

_PROOF_DEPTH = 3  # the objects and arrays that a proof enters
_PROOF_CASES = 256  # the cases that a proof tries before it gives up


class Bound(NamedTuple):
    value: float
    is_exclusive: bool = False

    def first_integer(self) -> int:
        """The least integer that this admits as a lower bound."""
        return math.floor(self.value) + 1 if self.is_exclusive else math.ceil(self.value)


class Case:
    """Nodes that a value must all satisfy. Their allOf, anyOf, oneOf and not are ignored.

    `kinds` are those that the value can still have. `values` is set if an `enum` lists them.
    """

    def __init__(self, parts: Nodes) -> None:
        self.parts = parts
        self._keywords: dict[str, list[Any]] = {}
        for part in parts:
            for keyword, value in part.items():
                self._keywords.setdefault(keyword, []).append(value)
        self.required = self.merged("required")
        self.kinds = frozenset(filter(self.has_room, ALL_KINDS.intersection(*self.each("type"))))
        self.values: dict[object, Any] | None = None
        if enums := self.each("enum"):
            self.values = {
                key: value
                for key, value in min(enums, key=len).items()
                if all(key in enum for enum in enums) and self._fits(value)
            }
            self.kinds = frozenset(map(kind_of, self.values.values()))

    def each(self, keyword: str) -> list[Any]:
        """The keyword's value in each part that has it."""
        return self._keywords.get(keyword, [])

    def merged(self, keyword: str) -> dict[str, None]:
        """The names that the parts list under the keyword, as an ordered set."""
        return dict.fromkeys(name for names in self.each(keyword) for name in names)

    def size(self, kind: str) -> tuple[int, float]:
        """The least and the most characters, items or properties."""
        least, most = map(self.each, SIZE_KEYWORDS[kind])
        return max(least, default=0), min(most, default=math.inf)

    def bounds(self) -> tuple[Bound, Bound]:
        """The tightest lower and upper bounds on a number."""
        lower = [Bound(-math.inf), *map(Bound, self.each("minimum"))]
        lower += [Bound(value, True) for value in self.each("exclusiveMinimum")]
        upper = [Bound(math.inf), *map(Bound, self.each("maximum"))]
        upper += [Bound(value, True) for value in self.each("exclusiveMaximum")]
        return max(lower), min(upper, key=lambda bound: (bound.value, not bound.is_exclusive))

    def names(self) -> list[str]:
        """The properties that the case mentions, in its order."""
        return list(self.merged("properties") | self.required)

    def prefix_length(self) -> int:
        return max(map(len, self.each("prefixItems")), default=0)

    def property(self, name: str) -> Nodes:
        """The schemas that apply to this property's value."""
        return tuple(child for part in self.parts for child in property_of(part, name))

    def item(self, index: float) -> Nodes:
        """The schemas that apply to this item. An infinite index means those past every prefix."""
        return tuple(child for part in self.parts for child in _item_of(part, index))

    def has_room(self, kind: str) -> bool:
        """Whether the bounds and sizes leave any value of this kind."""
        if kind in NUMBERS:
            lower, upper = self.bounds()
            if kind == "integer" and math.isfinite(lower.value):
                lower = Bound(lower.first_integer())
            if lower.is_exclusive or upper.is_exclusive:
                return lower.value < upper.value
            return lower.value <= upper.value
        if kind in SIZE_KEYWORDS:
            least, most = self.size(kind)
            return max(least, len(self.required) if kind == "object" else 0) <= most
        return True

    def possible_kinds(self, depth: int) -> frozenset[str]:
        """`kinds`, less those that a pattern or a member within `depth` levels rules out."""
        return frozenset(kind for kind in self.kinds if self._may_be(kind, depth))

    def _fits(self, value: Any) -> bool:
        kind = kind_of(value)
        if kind not in self.kinds:
            return False
        if kind in NUMBERS:
            lower, upper = self.bounds()
            is_excluded = Bound(value, True) in (lower, upper)
            return bool(lower.value <= value <= upper.value) and not is_excluded
        if kind in SIZE_KEYWORDS:
            least, most = self.size(kind)
            return least <= len(value) <= most
        return True

    def _may_be(self, kind: str, depth: int) -> bool:
        try:
            if kind == "string" and (patterns := self.each("pattern")):
                return self._may_match(patterns)
            if kind == "object" and depth:
                return all(may_hold(self.property(name), (), depth - 1) for name in self.required)
            if kind == "array" and depth:
                least, _ = self.size("array")
                indexes = range(min(least, self.prefix_length() + 1))
                return all(may_hold(self.item(index), (), depth - 1) for index in indexes)
        except SchemaError:
            pass  # a pattern that cannot be read proves nothing
        return True

    def _may_match(self, patterns: list[str]) -> bool:
        if self.values is not None:
            texts = (value for value in self.values.values() if isinstance(value, str))
            return any(all(matches(pattern, text) for pattern in patterns) for text in texts)
        keywords = ("minLength", "maxLength", "pattern")
        rules = [{keyword: value} for keyword in keywords for value in self.each(keyword)]
        return is_satisfiable({"type": "string", "allOf": rules})


def property_of(node: Node, name: str) -> list[Node]:
    """The schemas that one node applies to a property's value."""
    patterns = node.get("patternProperties", {})
    children = [child for pattern, child in patterns.items() if matches(pattern, name)]
    if name in node.get("properties", ()):
        return [node["properties"][name], *children]
    if not children and "additionalProperties" in node:
        return [node["additionalProperties"]]
    return children


def _item_of(node: Node, index: float) -> list[Node]:
    if index < len(node.get("prefixItems", ())):
        return [node["prefixItems"][index]]
    return [node["items"]] if "items" in node else []


def may_hold(nodes: Nodes, given: Nodes = (), depth: int = _PROOF_DEPTH) -> bool:
    """False only if it is proved that no value satisfies both `nodes` and a case's parts."""
    for count, case in enumerate(_rough_cases(given, nodes)):
        if count == _PROOF_CASES or case.possible_kinds(depth):
            return True
    return False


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


def are_tagged(branches: list[Node], given: Nodes) -> bool:
    """Whether the value, or one property of it, tells the branches apart. Linear in branches."""
    tags = [_tags(Case(given + flatten((branch,)))) for branch in branches]
    for place in tags[0] if tags else ():
        values = [value for tag in tags for value in tag.get(place, ())]
        if all(place in tag for tag in tags) and len(values) == len(set(values)):
            return True
    return False


def _tags(case: Case) -> dict[str | None, dict[object, object]]:
    """The values that the case lists for each required property, or under None for itself."""
    if case.values is not None:
        return {None: case.values}
    names = case.required if case.kinds == {"object"} else {}
    values = {name: Case(flatten(case.property(name))).values for name in names}
    return {name: listed for name, listed in values.items() if listed is not None}
