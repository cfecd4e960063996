"""Reads a schema of any draft into nodes. Annotations and vendors' keys are left out."""

import json
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT3, DRAFT202012, specification_with

from splitserve.text.schemas.node import (
    ALL_KINDS,
    ANYTHING,
    NOTHING,
    NUMBERS,
    SIZE_KEYWORDS,
    Json,
    Node,
    SchemaError,
    of_kind,
    one_of_values,
)
from splitserve.text.schemas.patterns import in_rust_syntax, is_readable

if TYPE_CHECKING:
    from referencing._core import Resolver

_TYPES = {kind: {kind} for kind in ALL_KINDS - {"fraction"}} | {"number": set(NUMBERS)}
_COUNTS = {"minContains", "maxContains"}.union(*SIZE_KEYWORDS.values())
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_ONE_SCHEMA = {"not", "contains", "propertyNames", "additionalProperties"}
_ONE_SCHEMA |= {"unevaluatedProperties", "unevaluatedItems"}
_DEPENDENCIES = {"dependencies", "dependentRequired", "dependentSchemas"}
_DYNAMIC_REFS = {"$dynamicRef", "$recursiveRef"}
_DRAFT_3_ONLY = {"extends", "disallow", "divisibleBy"}
_IGNORES_REF_SIBLINGS = re.compile(r"draft-0[3-7]")


def read_schema(schema: Json, lenient: bool) -> Node:
    """What is malformed raises SchemaError, or is left out if `lenient`."""
    return _SchemaReader(schema, lenient).read_root()


class _SchemaReader:
    def __init__(self, schema: Json, lenient: bool) -> None:
        self._schema = schema
        self._lenient = lenient
        dialect = str(schema.get("$schema"))
        self._draft = specification_with(dialect, default=DRAFT202012)
        self._ignores_ref_siblings = bool(_IGNORES_REF_SIBLINGS.search(dialect))
        self._nodes: dict[int, Node] = {}  # by the id of the dict that each was read from

    def read_root(self) -> Node:
        # The registry has no way to retrieve a document, so a remote $ref is never fetched.
        resource = self._draft.create_resource(self._schema)
        uri = self._id(self._schema) or ""
        scope = Registry().with_resource(uri, resource).resolver(uri)
        root = self._read(self._schema, scope, entered=True)
        checked: set[Node] = set()
        for node in self._nodes.values():
            self._check_cycles(node, set(), checked)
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
        if id(source) in self._nodes:
            return self._nodes[id(source)]
        node = self._nodes[id(source)] = Node()
        if not entered and self._id(source):
            scope = scope.in_subresource(self._draft.create_resource(source))
        for keyword, value in source.items():
            if value is None and keyword != "const":  # how some serialisers write an unset field
                continue
            try:
                self._read_applicator(node, keyword, source, scope)
                self._read_assertion(node, keyword, source)
            except SchemaError as error:
                self._reject(str(error))
        if self._lenient:
            _drop_unreadable_patterns(node)
        elif self._ignores_ref_siblings and source.get("$ref") is not None:
            target = self._follow(source["$ref"], scope)
            if node.keys() - {"allOf"} or len(node["allOf"]) > 1:
                siblings = Node(node)
                node.clear()
                node.update(advisory=siblings, allOf=[target])
        return node

    def _read_applicator(
        self, node: Node, keyword: str, source: Json, scope: "Resolver[Any]"
    ) -> None:
        """Reads the keyword, if it is one that holds other schemas."""
        value = source[keyword]

        def read(child: Any) -> Node:
            return self._read(child, scope)

        if keyword == "$ref":
            _also(node, self._follow(value, scope))
        elif keyword in ("allOf", "anyOf", "oneOf"):
            _expect(isinstance(value, list), keyword, value, "a list")
            children = [read(child) for child in value]
            node.setdefault(keyword, []).extend(children)
        elif keyword == "if" and source.keys() & {"then", "else"}:
            then, otherwise = (read(source.get(key, True)) for key in ("then", "else"))
            _also(node, _conditional(read(value), then, otherwise))
        elif keyword in _DEPENDENCIES:
            _expect(isinstance(value, dict), keyword, value, "an object")
            for name, needs in value.items():
                then = Node(required=_names(needs)) if isinstance(needs, list) else read(needs)
                _also(node, _conditional(of_kind("object", required=[name]), then, ANYTHING))
        elif keyword in _ONE_SCHEMA:
            node[keyword] = read(value)
        elif keyword in ("properties", "patternProperties"):
            _expect(isinstance(value, dict), keyword, value, "an object")
            spell = str if keyword == "properties" else in_rust_syntax
            node[keyword] = {spell(name): read(child) for name, child in value.items()}
            if keyword == "properties" and (marked := _marked_required(value)):
                _also(node, Node(advisory=Node(required=marked)))
        elif keyword in ("items", "prefixItems"):
            _expect(keyword == "items" or isinstance(value, list), keyword, value, "a list")
            _read_items(node, keyword, source, read)

    def _read_assertion(self, node: Node, keyword: str, source: Json) -> None:
        """Reads the keyword, if it is one that tests the value itself."""
        value = source[keyword]
        if keyword == "type":
            names = value if isinstance(value, list) else [value]
            are_types = all(str(name) in _TYPES for name in names)
            _expect(are_types, keyword, value, "a JSON type or a list of them")
            node["type"] = frozenset(kind for name in names for kind in _TYPES[name])
        elif keyword == "enum":
            _expect(isinstance(value, list), keyword, value, "a list")
            node.update(one_of_values(value))
        elif keyword == "const":
            _also(node, one_of_values([value]))
        elif keyword == "required" and not isinstance(value, bool):
            _expect(isinstance(value, list), keyword, value, "a list")
            node["required"] = _names(value)
        elif keyword in _COUNTS:
            is_count = _is_number(value) and value >= 0 and value == int(value)
            _expect(is_count, keyword, value, "a count")
            node[keyword] = int(value)
        elif keyword in _BOUNDS:
            bound = value
            if keyword.startswith("exclusive") and isinstance(value, bool):  # as in draft 4
                bound = source.get(keyword.removeprefix("exclusive").lower()) if value else None
            if bound is not None:
                _expect(_is_number(bound), keyword, bound, "a number")
                node[keyword] = bound
        elif keyword == "multipleOf":
            _expect(_is_number(value) and value > 0, keyword, value, "a positive number")
            node[keyword] = value
        elif keyword in ("pattern", "format"):
            _expect(isinstance(value, str), keyword, value, "a string")
            node[keyword] = in_rust_syntax(value) if keyword == "pattern" else value
        elif keyword == "uniqueItems" and value:
            node[keyword] = True
        elif keyword in _DYNAMIC_REFS or (keyword in _DRAFT_3_ONLY and self._draft is DRAFT3):
            raise SchemaError(f"{keyword} cannot be enforced")

    def _follow(self, reference: Any, scope: "Resolver[Any]") -> Node:
        try:
            found = scope.lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):  # it trusts what it crawls
            raise SchemaError(
                f"$ref {_show(reference)} is not in this schema, and no other is fetched"
            ) from None
        return self._read(found.contents, found.resolver, entered=True)

    def _check_cycles(self, node: Node, path: set[Node], checked: set[Node]) -> None:
        if node in path:
            self._reject("a $ref leads back to itself with no object or array in between")
            node.clear()
        elif node not in checked:
            path.add(node)
            children = [child for key in ("allOf", "anyOf", "oneOf") for child in node.get(key, ())]
            children += [node[key] for key in ("not", "advisory") if key in node]
            for child in children:
                self._check_cycles(child, path, checked)
            path.remove(node)
            checked.add(node)

    def _reject(self, problem: str) -> None:
        if not self._lenient:
            raise SchemaError(problem)


def _expect(holds: bool, keyword: str, value: Any, expected: str) -> None:
    if not holds:
        raise SchemaError(f"{keyword} must be {expected}, not {_show(value)}")


def _also(node: Node, other: Node) -> None:
    node.setdefault("allOf", []).append(other)


def _read_items(node: Node, keyword: str, source: Json, read: Callable[[Any], Node]) -> None:
    value = source[keyword]
    if not isinstance(value, list):
        node["items"] = read(value)
        return
    node["prefixItems"] = [read(child) for child in value]
    if keyword == "items" and "additionalItems" in source:  # a tuple before draft 2020-12
        node["items"] = read(source["additionalItems"])


def _conditional(condition: Node, then: Node, otherwise: Node) -> Node:
    return Node(anyOf=[Node(allOf=[condition, then]), Node(allOf=[condition.negated, otherwise])])


def _marked_required(properties: Json) -> list[str]:
    """Draft 3 has `required: true` on the property itself, and so do many handwritten schemas."""
    return [
        name
        for name, child in properties.items()
        if isinstance(child, dict) and child.get("required") is True
    ]


def _drop_unreadable_patterns(node: Node) -> None:
    if "pattern" in node and not is_readable(node["pattern"]):
        del node["pattern"]
    for pattern in list(node.get("patternProperties", ())):
        if not is_readable(pattern):  # its names now count as additional ones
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
