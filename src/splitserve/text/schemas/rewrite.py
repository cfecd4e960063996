"""Rewrites one JSON part of a grammar."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from splitserve.text.schemas.node import Json, SchemaError
from splitserve.text.schemas.reader import read_schema
from splitserve.text.schemas.writer import Writer

OPTIONS = "x-guidance"
_STYLE = ("whitespace_flexible", "item_separator", "key_separator")
_CONTROL_CHARACTER = re.compile(
    r"\\(u00|x)([01][0-9a-f]|7f)|\\[ux]\{0*(1?[0-9a-f]|7f)\}", re.IGNORECASE
)
Overload = Callable[[Json], str]


def is_lenient(schema: Json) -> bool:
    return bool(_options(schema).get("lenient"))


def strict_schema(schema: Json, overload: Overload) -> Json:
    """Admits only documents that `schema` does. Raises SchemaError."""
    style = _style(schema)

    def write(closes_objects: bool) -> Json:
        writer = Writer(
            False, lambda part: overload({OPTIONS: style} | part), closes_objects=closes_objects
        )
        try:
            return writer.write(read_schema(schema, False))
        except RecursionError:
            raise SchemaError("its references nest too deeply") from None

    written = write(closes_objects=False)
    if _has_other_names(written):  # the model could spell a listed one "\u0061", with any value
        if _CONTROL_CHARACTER.search(json.dumps(written)):  # which has no other spelling
            written = write(closes_objects=True)
        else:
            style["json_allowed_escapes"] = 'nrbtf\\"'
    return {OPTIONS: style} | written


def lenient_schemas(schema: Json, overload: Overload, deadline_s: float) -> Iterator[Json]:
    """Ever looser schemas for a tool's arguments. The last is any object."""
    options = {OPTIONS: _style(schema)}
    for source in (schema, _outline(schema)):
        writer = Writer(True, lambda part: overload(options | part), deadline_s)
        try:
            written = writer.write(read_schema(source | {"type": "object"}, True))
        except (ValueError, RecursionError):
            continue
        if written["allOf"] != [True]:
            yield options | written
    yield options | {"type": "object"}


def _options(schema: Json) -> Json:
    options = schema.get(OPTIONS)
    return options if isinstance(options, dict) else {}


def _style(schema: Json) -> Json:
    return {key: value for key, value in _options(schema).items() if key in _STYLE}


def _outline(schema: Json) -> Json:
    """The arguments' names and types alone."""
    listed = schema.get("properties")
    properties = {
        name: {"type": member.get("type")} if isinstance(member, dict) else True
        for name, member in (listed.items() if isinstance(listed, dict) else ())
    }
    return {"properties": properties, "required": schema.get("required")}


def _has_other_names(written: Any) -> bool:
    """Whether some object takes other names besides those that it lists."""
    if not isinstance(written, dict):
        return isinstance(written, list) and any(map(_has_other_names, written))
    named = written.get("properties") or written.get("patternProperties")
    if named and written.get("additionalProperties"):
        return True
    return any(map(_has_other_names, written.values()))
