"""Writes the OpenAPI document, with the schemas of the very types that parse each body."""

import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from itertools import chain
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from splitserve.core.requests.chat import Message
from splitserve.core.requests.sampling import Tolerant
from splitserve.router.api.description.operations import (
    CHAT_MESSAGE,
    OPERATIONS,
    Operation,
    Schema,
)

Bodies = Mapping[str, Sequence[type[BaseModel]]]  # by path: the types that share its POST's body
_SCHEMAS = "#/components/schemas/"
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "An API key."},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    "admin": {"type": "http", "scheme": "bearer", "description": "The admin token."},
}
_SECURITY = {"anyone": (), "api_key": ("bearer", "header"), "admin_token": ("admin",)}
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
_CAUSE = {"type": {"type": "string"}, "message": {"type": "string"}}
_ERROR = {
    "type": "object",
    "properties": {"error": {"type": "object", "properties": _CAUSE, "required": [*_CAUSE]}},
    "required": ["error"],
}


class _ForClients(GenerateJsonSchema):
    """Without the titles and docstrings, which are for readers of the source."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate_inner(self, schema: Any) -> Schema:
        """pydantic gives a bound its own name if a validator comes before it, as in `Integer`."""
        written = super().generate_inner(schema)
        return {_BOUNDS.get(key, key): value for key, value in written.items()}

    def normalize_name(self, name: str) -> str:
        """Two types of one name go by their subjects: ChatTool and AnthropicTool."""
        *modules, own = name.split(".")
        return super().normalize_name("".join(modules[3:4]).title() + own)

    def model_schema(self, schema: Any) -> Schema:
        written = super().model_schema(schema)
        return {key: value for key, value in written.items() if key not in ("title", "description")}


def write_document(version: str, bodies: Bodies) -> dict[str, Any]:
    models: list[type[BaseModel]] = [Message, *dict.fromkeys(chain(*bodies.values()))]
    references, written = models_json_schema(
        [(model, "validation") for model in models],
        ref_template=_SCHEMAS + "{model}",
        schema_generator=_ForClients,
    )
    names = {model: each["$ref"].removeprefix(_SCHEMAS) for (model, _), each in references.items()}
    schemas = written["$defs"]
    schemas[names[Message]]["properties"] |= CHAT_MESSAGE
    parts = {model: schemas.pop(names[model]) for model in models if model is not Message}
    paths: dict[str, dict[str, Any]] = {}
    for tag, operations in OPERATIONS.items():
        for operation in operations:
            described = _describe(operation) | {"tags": [tag]}
            if operation.method == "POST" and (own := bodies.get(operation.path)):
                name = f"{operation.name[0].upper()}{operation.name[1:]}Request"
                schemas[name] = _body(operation, {model: parts[model] for model in own})
                content = {"application/json": {"schema": {"$ref": _SCHEMAS + name}}}
                described["requestBody"] = {"required": True, "content": content}
            paths.setdefault(operation.path, {})[operation.method.lower()] = described
    return {
        "openapi": "3.1.0",
        "info": {"title": "splitserve", "version": version},
        "paths": paths,
        "components": {
            "schemas": schemas | {"Error": _ERROR},
            "securitySchemes": _SECURITY_SCHEMES,
        },
    }


def _describe(operation: Operation) -> dict[str, Any]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)\}", operation.path)
    ]
    parameters += [
        {"name": name, "in": "query", "schema": schema} for name, schema in operation.query.items()
    ]
    if "text/event-stream" in operation.media_types:
        parameters.append({"name": "Last-Event-ID", "in": "header", "schema": {"type": "string"}})
    content = {
        kind: {"schema": {"type": "object" if kind == "application/json" else "string"}}
        for kind in operation.media_types
    }
    status = HTTPStatus(operation.status)
    responses = {str(status.value): {"description": status.phrase, "content": content}}
    if operation.access != "anyone":
        error = {"application/json": {"schema": {"$ref": _SCHEMAS + "Error"}}}
        responses["default"] = {"description": "What was wrong", "content": error}
    return {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": parameters,
        "responses": responses,
        "security": [{scheme: []} for scheme in _SECURITY[operation.access]],
    }


def _body(operation: Operation, parts: Mapping[type[BaseModel], Schema]) -> Schema:
    """Without the fields that a type inherits and refuses."""
    properties: dict[str, Schema] = {}
    required: list[str] = []
    for model, schema in parts.items():
        refused = model.unsupported if issubclass(model, Tolerant) else {}
        properties |= {k: field for k, field in schema["properties"].items() if k not in refused}
        required += schema.get("required", ())
    if operation.required is not None:
        required = [*operation.required]
    return {
        "type": "object",
        "properties": {**properties, **operation.fields},
        "required": required,
    }
