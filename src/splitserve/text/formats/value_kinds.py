"""Which JSON types a tool's schema gives an argument. Bare text means nothing without that."""

from collections.abc import Callable, Iterable
from typing import Any

Kinds = frozenset[str]
STRING = frozenset(["string"])
ANY = frozenset(["string", "number", "boolean", "null", "array", "object"])
_BY_CLASS = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_MAX_VISITS = 512  # a schema may refer to itself, and this runs on the event loop
_MAX_DEPTH = 32

_Reading = Callable[[dict[str, Any]], list[Kinds | None]]  # None where a schema does not say


def kind_of(value: object) -> str:
    return _BY_CLASS.get(type(value), "number")


def argument_kinds(parameters: object, key: str) -> Kinds:
    walk = _Walk(parameters)

    def of_argument(schema: dict[str, Any]) -> list[Kinds | None]:
        listed = schema.get("properties")
        if isinstance(listed, dict) and key in listed:
            return [walk.kinds(listed[key], _of_value) or ANY]
        if "patternProperties" in schema:
            return []
        return [walk.kinds(schema.get("additionalProperties"), _of_value)]

    return walk.kinds(parameters, of_argument) or ANY


def _of_value(schema: dict[str, Any]) -> list[Kinds | None]:
    found: list[Kinds | None] = []
    if named := schema.get("type"):
        names = {str(name) for name in (named if isinstance(named, list) else [named])}
        names |= {"number"} if "integer" in names else set()
        names |= {"null"} if schema.get("nullable") is True else set()
        found.append(ANY & names or None)
    if "const" in schema:
        found.append(frozenset([kind_of(schema["const"])]))
    if isinstance(values := schema.get("enum"), list):
        found.append(frozenset(map(kind_of, values)))
    return found


class _Walk:
    """Follows references and combinations, and asks each schema on the way what it says itself."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._visits = 0

    def kinds(self, schema: object, reading: _Reading, depth: int = 0) -> Kinds | None:
        self._visits += 1
        if not isinstance(schema, dict) or self._visits > _MAX_VISITS or depth > _MAX_DEPTH:
            return None

        def of_each(schemas: object) -> list[Kinds | None]:
            listed = schemas[:_MAX_VISITS] if isinstance(schemas, list) else []
            return [self.kinds(each, reading, depth + 1) for each in listed if each is not False]

        found = [*reading(schema), *of_each([self._target(schema.get("$ref"))])]
        found += of_each(schema.get("allOf"))
        for keyword in ("anyOf", "oneOf"):
            branches = of_each(schema.get(keyword))
            # A value's silent branch allows anything. An object's only lacks this argument.
            is_open = reading is _of_value and None in branches
            if not is_open and (stated := _known(branches)):
                found.append(frozenset().union(*stated))
        known = _known(found)
        return ANY.intersection(*known) if known else None

    def _target(self, reference: object) -> object:
        if not (isinstance(reference, str) and reference.startswith("#")):
            return None
        target = self._root
        for step in reference.split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            if isinstance(target, list) and name.isdecimal() and len(name) < 9:
                target = next(iter(target[int(name) : int(name) + 1]), None)
            else:
                target = target.get(name) if isinstance(target, dict) else None
        return target


def _known(found: Iterable[Kinds | None]) -> list[Kinds]:
    return [kinds for kinds in found if kinds is not None]
