"""What a stored record holds. Routers of two releases share records during an upgrade."""

from typing import Any, NamedTuple

import orjson

from splitserve.core.errors import UnavailableError
from splitserve.router.api.responses.items import Item
from splitserve.router.api.responses.store.port import Record

VERSION = 1


class Turn(NamedTuple):
    input: list[Item]
    output: list[Item]


def write_record(response: dict[str, Any], input_items: list[Item]) -> Record:
    output = [_for_later_turns(item) for item in response["output"]]
    return Record(
        response["previous_response_id"] or "",
        _line(response=response),
        _line(input=input_items),
        _line(output=output),
    )


def read_response(content: bytes) -> dict[str, Any]:
    response: dict[str, Any] = _load(content)["response"]
    return response


def read_turn(content: bytes) -> Turn:
    """From the line of its output, which that of its input may precede."""
    *before, last = map(_load, content.splitlines())
    return Turn(before[0]["input"] if before else [], last["output"])


def _line(**fields: object) -> bytes:
    return orjson.dumps({"version": VERSION, **fields}, option=orjson.OPT_APPEND_NEWLINE)


def _for_later_turns(item: Item) -> Item:
    if item["type"] == "message":
        return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
    return {name: value for name, value in item.items() if name != "encrypted_content"}


def _load(content: bytes) -> dict[str, Any]:
    document: dict[str, Any] = orjson.loads(content)
    if document["version"] > VERSION:
        raise UnavailableError(
            f"the response was stored in format {document['version']}, and this router reads up "
            f"to {VERSION}; try again when its upgrade is done"
        )
    return document
