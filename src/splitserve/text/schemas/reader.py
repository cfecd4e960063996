"""Reads a schema of any draft into nodes. Annotations and vendors' keys stay behind."""

import json
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from splitserve.text.schemas.node import (
    ALL_KINDS,
    ANYTHING,
    NOTHING,
    NUMBERS,
    Json,
    Node,
    SchemaError,
    in_place,
    of_kind,
    one_of_values,
)
from splitserve.text.schemas.patterns import in_rust_syntax
from splitserve.text.schemas.probes import pattern_problem

if TYPE_CHECKING:
    from referencing._core import Resolver

_TYPES = {kind: {kind} for kind in ALL_KINDS - {"fraction"}} | {"number": set(NUMBERS)}
_COUNTS = {
    f"{end}{what}"
    for end in ("min", "max")
    for what in ("Length", "Items", "Properties", "Contains")
}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_ONE_SCHEMA = {"not", "contains", "propertyNames", "additionalProperties"}
_ONE_SCHEMA |= {"unevaluatedProperties", "unevaluatedItems"}
_DEPENDENCIES = {"dependencies", "dependentRequired", "dependentSchemas"}
_UNENFORCEABLE = {"$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy"}
_IGNORES_REF_SIBLINGS = re.compile(r"draft-0[3-7]")


def read_schema(schema: Json, lenient: bool) -> Node:
    """What is malformed raises SchemaError, or is left out if `lenient`."""
    return _Reader(schema, lenient).read_root()


class _Reader:
    def __init__(self, schema: Json, lenient: bool) -> None:
        self._schema = schema
        self._lenient = lenient
        dialect = str(schema.get("$schema"))
        self._draft = specification_with(dialect, default=DRAFT202012)
        self._old_refs = bool(_IGNORES_REF_SIBLINGS.search(dialect))
        self._by_source: dict[int, Node] = {}

    def read_root(self) -> Node:
        # The registry has no way to retrieve a document, so a remote $ref is never fetched.
        resource = self._draft.create_resource(self._schema)
        uri = self._id(self._schema) or ""
        root = self._read(self._schema, Registry().with_resource(uri, resource).resolver(uri), True)
        sound: set[Node] = set()
        for node in self._by_source.values():
            self._check_cycles(node, set(), sound)
        return root

    def _id(self, source: Json) -> str | None:
        if any(not isinstance(source.get(key, ""), str) for key in ("id", "$id")):
            return None
        return self._draft.create_resource(source).id()

    def _read(self, source: Any, scope: "Resolver[Any]", entered: bool = False) -> Node:
        """`entered` says that `scope` is already inside the schema's own `$id`."""
        if isinstance(source, bool):
            return ANYTHING if source else NOTHING
        if not isinstance(source, dict):
            self._reject(f"a schema must be an object or a boolean, not {_show(source)}")
            return ANYTHING
        if id(source) in self._by_source:
            return self._by_source[id(source)]
        node = self._by_source[id(source)] = Node()
        if not entered and self._id(source):
            scope = scope.in_subresource(self._draft.create_resource(source))
        for keyword in source:
            try:
                self._read_keyword(node, keyword, source, scope)
            except SchemaError as error:
                self._reject(str(error))
        if self._lenient:
            _drop_unreadable_patterns(node)
        elif self._old_refs and source.get("$ref") is not None:
            siblings, target = Node(node), self._follow(source["$ref"], scope)
            if siblings.keys() - {"allOf"} or len(siblings["allOf"]) > 1:
                node.clear()
                node.update(advisory=siblings, allOf=[target])
        return node

    def _read_keyword(self, node: Node, keyword: str, source: Json, scope: "Resolver[Any]") -> None:
        value = source[keyword]

        def read(child: Any) -> Node:
            return self._read(child, scope)

        def expect(what: str, holds: object) -> None:
            if not holds:
                raise SchemaError(f"{keyword} must be {what}, not {_show(value)}")

        def also(other: Node) -> None:
            node.setdefault("allOf", []).append(other)

        if value is None and keyword != "const":  # how some serialisers write an unset field
            return
        if keyword == "type":
            names = value if isinstance(value, list) else [value]
            expect("a JSON type or a list of them", all(str(name) in _TYPES for name in names))
            node["type"] = frozenset(kind for name in names for kind in _TYPES[name])
        elif keyword == "enum":
            expect("a list", isinstance(value, list))
            node.update(one_of_values(value))
        elif keyword == "const":
            also(one_of_values([value]))
        elif keyword == "$ref":
            also(self._follow(value, scope))
        elif keyword in ("allOf", "anyOf", "oneOf"):
            expect("a list", isinstance(value, list))
            children = [read(child) for child in value]
            node.setdefault(keyword, []).extend(children)
        elif keyword == "if" and source.keys() & {"then", "else"}:
            then, otherwise = (read(source.get(key, True)) for key in ("then", "else"))
            also(_conditional(read(value), then, otherwise))
        elif keyword in _DEPENDENCIES:
            expect("an object", isinstance(value, dict))
            for name, needs in value.items():
                then = Node(required=_names(needs)) if isinstance(needs, list) else read(needs)
                also(_conditional(of_kind("object", required=[name]), then, ANYTHING))
        elif keyword in _ONE_SCHEMA:
            node[keyword] = read(value)
        elif keyword in ("properties", "patternProperties"):
            expect("an object", isinstance(value, dict))
            spell = str if keyword == "properties" else in_rust_syntax
            node[keyword] = {spell(name): read(child) for name, child in value.items()}
            if keyword == "properties" and (marked := _marked_required(value)):
                also(Node(advisory=Node(required=marked)))
        elif keyword == "required" and not isinstance(value, bool):
            expect("a list", isinstance(value, list))
            node["required"] = _names(value)
        elif keyword in ("items", "prefixItems"):
            expect("a list", keyword == "items" or isinstance(value, list))
            _read_items(node, keyword, source, read)
        elif keyword in _COUNTS:
            expect("a count", _is_number(value) and value >= 0 and value == int(value))
            node[keyword] = int(value)
        elif keyword in _BOUNDS:
            if keyword.startswith("exclusive") and isinstance(value, bool):  # as in draft 4
                value = source.get(keyword.removeprefix("exclusive").lower()) if value else None
            expect("a number", value is None or _is_number(value))
            if value is not None:
                node[keyword] = value
        elif keyword == "multipleOf":
            expect("a positive number", _is_number(value) and value > 0)
            node[keyword] = value
        elif keyword in ("pattern", "format"):
            expect("a string", isinstance(value, str))
            node[keyword] = in_rust_syntax(value) if keyword == "pattern" else value
        elif keyword == "uniqueItems" and value:
            node[keyword] = True
        elif keyword in _UNENFORCEABLE and (keyword[0] == "$" or "draft-03" in self._draft.name):
            raise SchemaError(f"{keyword} cannot be enforced")

    def _follow(self, reference: Any, scope: "Resolver[Any]") -> Node:
        try:
            found = scope.lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):  # it trusts what it crawls
            raise SchemaError(
                f"$ref {_show(reference)} is not in this schema, and no other is fetched"
            ) from None
        return self._read(found.contents, found.resolver, True)

    def _check_cycles(self, node: Node, path: set[Node], sound: set[Node]) -> None:
        if node in path:
            self._reject("a $ref leads back to itself with no object or array in between")
            node.clear()
        elif node not in sound:
            path.add(node)
            for child in list(in_place(node)):
                self._check_cycles(child, path, sound)
            path.remove(node)
            sound.add(node)

    def _reject(self, problem: str) -> None:
        if not self._lenient:
            raise SchemaError(problem)


def _read_items(node: Node, keyword: str, source: Json, read: Callable[[Any], Node]) -> None:
    value = source[keyword]
    if not isinstance(value, list):
        node["items"] = read(value)
        return
    node["prefixItems"] = [read(child) for child in value]
    if keyword == "items" and "additionalItems" in source:  # a tuple before draft 2020-12
        node["items"] = read(source["additionalItems"])


def _conditional(condition: Node, then: Node, otherwise: Node) -> Node:
    return Node(anyOf=[Node(allOf=[condition, then]), Node(allOf=[condition.opposite, otherwise])])


def _marked_required(properties: Json) -> list[str]:
    """Draft 3 has `required: true` on the property itself, and so do many handwritten schemas."""
    return [
        name
        for name, child in properties.items()
        if isinstance(child, dict) and child.get("required") is True
    ]


def _drop_unreadable_patterns(node: Node) -> None:
    if "pattern" in node and pattern_problem(node["pattern"]):
        del node["pattern"]
    for pattern in list(node.get("patternProperties", ())):
        if pattern_problem(pattern):  # its names now count as additional ones
            child = node["patternProperties"].pop(pattern)
            others = node.get("additionalProperties", ANYTHING)
            node["additionalProperties"] = Node(anyOf=[others, child])


def _names(values: list[Any]) -> list[str]:
    if not all(isinstance(value, str) for value in values):
        raise SchemaError(f"the names of properties must be strings, not {_show(values)}")
    return values


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _show(value: Any) -> str:
    return f"{json.dumps(value, ensure_ascii=False):.80}"
