"""Tells a schema's rules from its prose, which never reaches a grammar."""

from typing import Any

_ANNOTATIONS = {"title", "description", "markdownDescription", "$comment"}
_ANNOTATIONS |= {"default", "example", "examples"}
_DATA = {"const", "enum", "required", "dependentRequired"}
_BY_NAME = {"properties", "patternProperties", "dependencies", "dependentSchemas"}
_BY_NAME |= {"$defs", "definitions"}


def without_annotations(schema: Any) -> Any:
    """For measuring only, since a `$ref` may point into what is left out."""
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
