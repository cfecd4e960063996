"""A schema as the reader leaves it: a graph of nodes, each with keywords of draft 2020-12."""

import functools
from typing import Any

# JSON's types, made disjoint: a "fraction" is a number that is not an integer.
KINDS = ("null", "boolean", "integer", "fraction", "string", "array", "object")
ALL_KINDS = frozenset(KINDS)
NUMBERS = frozenset({"integer", "fraction"})
SIZE_KEYWORDS = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}

Json = dict[str, Any]


class SchemaError(ValueError):
    """A schema is malformed, or has something that no grammar enforces."""


class Node(dict[str, Any]):
    """One schema. A recursive schema is a cycle of nodes, so a node equals only itself.

    `type` is a set of kinds, `enum` maps each value's `_identity` to it, and `$ref` and `const`
    have become `allOf`. `advisory` is a schema that we enforce although a validator may not.
    """

    @functools.cached_property
    def negated(self) -> "Node":
        """Always the same node, so that a recursive schema's negation closes its cycle."""
        return Node({"not": self})

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __ne__ = object.__ne__


Nodes = tuple[Node, ...]  # a value must satisfy all of them
ANYTHING = Node()
NOTHING = Node(type=frozenset())


def of_kind(*kinds: str, **keywords: Any) -> Node:
    return Node(type=frozenset(kinds), **keywords)


def one_of_values(values: list[Any]) -> Node:
    return Node(enum={_identity(value): value for value in values})


def flatten(nodes: Nodes) -> Nodes:
    """The nodes, and all that they include through `allOf`."""
    found: dict[Node, None] = {}
    todo = list(reversed(nodes))
    while todo:
        if (node := todo.pop()) not in found:
            found[node] = None
            todo += reversed(node.get("allOf", ()))
    return tuple(found)


def kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    kinds = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def _identity(value: Any) -> object:
    """A key that is equal for values that JSON Schema calls equal: 1 is 1.0, and is not true."""
    if isinstance(value, list):
        return tuple(map(_identity, value))
    if isinstance(value, dict):
        return frozenset((name, _identity(member)) for name, member in value.items())
    return str(value).encode() if isinstance(value, bool) else value
