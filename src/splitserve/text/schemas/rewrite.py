"""Rewrites one JSON schema of a grammar, strictly or leniently."""

import json
import re
from collections.abc import Iterator
from typing import Any

from splitserve.text.schemas.node import Json, SchemaError
from splitserve.text.schemas.reader import read_schema
from splitserve.text.schemas.writer import SchemaWriter, Trial

OPTIONS = "x-guidance"  # the key under which llguidance looks for its options
_STYLE = ("whitespace_flexible", "item_separator", "key_separator")
_CONTROL_CHARACTER = re.compile(
    r"\\(u00|x)([01][0-9a-f]|7f)|\\[ux]\{0*(1?[0-9a-f]|7f)\}", re.IGNORECASE
)
_ANNOTATIONS = {"title", "description", "markdownDescription", "$comment"}
_ANNOTATIONS |= {"default", "example", "examples"}
_DATA = {"const", "enum", "required", "dependentRequired"}
_BY_NAME = {"properties", "patternProperties", "dependencies", "dependentSchemas"}
_BY_NAME |= {"$defs", "definitions"}


def is_lenient(schema: Json) -> bool:
    return bool(_options(schema).get("lenient"))


def strict_schema(schema: Json, trial: Trial) -> Json:
    """Admits only documents that `schema` does. Raises SchemaError."""
    style = _style(schema)

    def write(closes_objects: bool) -> Json:
        writer = SchemaWriter(
            lambda part: trial({OPTIONS: style} | part),
            lenient=False,
            closes_objects=closes_objects,
        )
        try:
            return writer.write(read_schema(schema, lenient=False))
        except RecursionError:
            raise SchemaError("its references nest too deeply") from None

    written = write(closes_objects=False)
    # The model could spell a listed name as "\u0061", and then give it any value. So such escapes
    # are forbidden, unless the schema needs them for a control character.
    if _has_other_names(written):
        if _CONTROL_CHARACTER.search(json.dumps(written)):
            written = write(closes_objects=True)
        else:
            style["json_allowed_escapes"] = 'nrbtf\\"'
    return {OPTIONS: style} | written


def lenient_schemas(schema: Json, trial: Trial, deadline_s: float) -> Iterator[Json]:
    """Ever looser schemas for a tool's arguments. The last is any object."""
    options = {OPTIONS: _style(schema)}
    for source in (schema, _outline(schema)):
        writer = SchemaWriter(
            lambda part: trial(options | part), lenient=True, deadline_s=deadline_s
        )
        try:
            written = writer.write(read_schema(source | {"type": "object"}, lenient=True))
        except (ValueError, RecursionError):
            continue
        if written["allOf"] != [True]:
            yield options | written
    yield options | {"type": "object"}


def without_annotations(schema: Any) -> Any:
    """A schema without its prose. For measuring only: a `$ref` may point into what is left out."""
    if isinstance(schema, list):
        return list(map(without_annotations, schema))
    if not isinstance(schema, dict):
        return schema
    rules = {}
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            rules[keyword] = {name: without_annotations(child) for name, child in value.items()}
        elif keyword in _DATA:
            rules[keyword] = value
        elif keyword not in _ANNOTATIONS and not keyword.startswith("x-"):
            rules[keyword] = without_annotations(value)
    return rules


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
