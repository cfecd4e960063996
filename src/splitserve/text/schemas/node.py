"""A schema as the reader leaves it."""

import functools
from collections.abc import Iterator
from typing import Any

# These do not overlap: "fraction" is a number that is no integer.
KINDS = ("null", "boolean", "integer", "fraction", "string", "array", "object")
ALL_KINDS = frozenset(KINDS)
NUMBERS = frozenset({"integer", "fraction"})

Json = dict[str, Any]


class SchemaError(ValueError):
    """A schema is malformed, or has something that no grammar enforces."""


class Node(dict[str, Any]):
    """Keywords of draft 2020-12. Recursive schemas are cycles, so a node equals only itself.

    `type` is a set of kinds, `enum` maps each value's `identity` to it, and `$ref` and `const`
    have become `allOf`. `advisory` is a schema that we enforce although a validator may not.
    """

    @functools.cached_property
    def opposite(self) -> "Node":
        """Always the same node, so that a recursive schema's negation closes its cycle."""
        return Node({"not": self})

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


ANYTHING = Node()
NOTHING = Node(type=frozenset())


def of_kind(*kinds: str, **keywords: Any) -> Node:
    return Node(type=frozenset(kinds), **keywords)


def one_of_values(values: list[Any]) -> Node:
    return Node(enum={identity(value): value for value in values})


def in_place(node: Node) -> Iterator[Node]:
    """The schemas that apply to the very value that `node` does."""
    for keyword in ("allOf", "anyOf", "oneOf"):
        yield from node.get(keyword, ())
    yield from (node[keyword] for keyword in ("not", "advisory") if keyword in node)


def kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    kinds = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def identity(value: Any) -> object:
    """Equal for values that JSON Schema calls equal: 1 is 1.0, and is not true."""
    if isinstance(value, list):
        return tuple(map(identity, value))
    if isinstance(value, dict):
        return frozenset((name, identity(member)) for name, member in value.items())
    return str(value).encode() if isinstance(value, bool) else value
