"""One way to satisfy a schema: nodes whose own keywords all hold, with nothing left to choose."""

import math
from collections.abc import Iterable
from typing import Any

from splitserve.text.schemas.node import ALL_KINDS, NUMBERS, Node, kind_of
from splitserve.text.schemas.probes import matches

Nodes = tuple[Node, ...]  # all of which hold
Bound = tuple[float, bool]  # and whether it is exclusive
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}


class Case:
    def __init__(self, parts: Nodes) -> None:
        self.parts = parts
        self.required = dict.fromkeys(name for names in self.each("required") for name in names)
        self.kinds = frozenset(filter(self.has_room, ALL_KINDS.intersection(*self.each("type"))))
        self.values: dict[object, Any] | None = None  # by identity, if the case lists them
        if enums := self.each("enum"):
            self.values = {
                key: value
                for key, value in min(enums, key=len).items()
                if all(key in enum for enum in enums) and self._fits(value)
            }
            self.kinds = frozenset(map(kind_of, self.values.values()))

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def size(self, what: str) -> tuple[int, float]:
        """The least and the most of "Length", "Items" or "Properties"."""
        least = max(self.each(f"min{what}"), default=0)
        return least, min(self.each(f"max{what}"), default=math.inf)

    def bounds(self) -> tuple[Bound, Bound]:
        lower = [(-math.inf, False), *((bound, False) for bound in self.each("minimum"))]
        lower += [(bound, True) for bound in self.each("exclusiveMinimum")]
        upper = [(math.inf, False), *((bound, False) for bound in self.each("maximum"))]
        upper += [(bound, True) for bound in self.each("exclusiveMaximum")]
        return max(lower), min(upper, key=lambda bound: (bound[0], not bound[1]))

    def names(self) -> list[str]:
        """Of the properties that the case mentions, in its order."""
        listed = [name for properties in self.each("properties") for name in properties]
        return list(dict.fromkeys([*listed, *self.required]))

    def property(self, name: str) -> Nodes:
        return tuple(child for part in self.parts for child in property_of(part, name))

    def item(self, index: float) -> Nodes:
        return tuple(child for part in self.parts for child in _item_of(part, index))

    def has_room(self, kind: str) -> bool:
        if kind in NUMBERS:
            (low, low_open), (high, high_open) = self.bounds()
            if kind == "integer" and math.isfinite(low):
                low, low_open = math.floor(low) + 1 if low_open else math.ceil(low), False
            return low < high or (low == high and not low_open and not high_open)
        if kind in _SIZES:
            least, most = self.size(_SIZES[kind])
            return max(least, len(self.required) if kind == "object" else 0) <= most
        return True

    def _fits(self, value: Any) -> bool:
        kind = kind_of(value)
        if kind not in self.kinds:
            return False
        if kind in NUMBERS:
            lower, (high, high_open) = self.bounds()
            return (value, False) >= lower and (value, high_open) <= (high, False)
        if kind in _SIZES:
            least, most = self.size(_SIZES[kind])
            return least <= len(value) <= most
        return True


def property_of(node: Node, name: str) -> list[Node]:
    patterns = node.get("patternProperties", {})
    children = [child for pattern, child in patterns.items() if matches(pattern, name)]
    if name in node.get("properties", ()):
        return [node["properties"][name], *children]
    return children or _present([node.get("additionalProperties")])


def _item_of(node: Node, index: float) -> list[Node]:
    prefix = node.get("prefixItems", ())
    return [prefix[index]] if index < len(prefix) else _present([node.get("items")])


def _present(nodes: Iterable[Node | None]) -> list[Node]:
    return [node for node in nodes if node is not None]
