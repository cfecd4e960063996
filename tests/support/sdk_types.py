"""Checks what the router writes against an SDK's own types, which the SDKs themselves do not."""

import json

from pydantic import BaseModel, TypeAdapter

_OUR_KEYS = {"route", "reasoning_content"}  # that the manual adds to the protocols


def validated(kind, text):
    """No value is converted, and no key is unknown to the SDK."""
    value = TypeAdapter(kind).validate_json(text, strict=True)
    assert _unknown_keys(value) <= _OUR_KEYS, text
    return value


def events_of(response):
    """The data of each server-sent event. A named event has the name of its type."""
    assert response.headers["content-type"] == "text/event-stream", response.text
    assert response.text.endswith("\n\n")
    for text in response.text.removesuffix("\n\n").split("\n\n"):
        fields = dict(line.split(": ", 1) for line in text.split("\n"))
        assert "event" not in fields or fields["event"] == json.loads(fields["data"])["type"]
        yield fields["data"]


def _unknown_keys(value):
    if isinstance(value, list):
        return set().union(*map(_unknown_keys, value))
    if not isinstance(value, BaseModel):
        return set()
    return set(value.model_extra or ()) | _unknown_keys([field for _, field in value])
