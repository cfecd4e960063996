"""What a stored record holds. Routers of two releases share records during an upgrade."""

from typing import Any, NamedTuple

import orjson

from splitserve.core.errors import UnavailableError
from splitserve.router.api.http.replies import named_event
from splitserve.router.api.responses.items import Item
from splitserve.router.api.responses.output_items import Event
from splitserve.router.api.responses.store.port import Record

VERSION = 1


class Turn(NamedTuple):
    input: list[Item]
    output: list[Item]


class StoredResponse(NamedTuple):
    response: dict[str, Any]
    is_streamed: bool  # in the background, so that its log has its events


class Checkpoint(NamedTuple):
    resume_token: str  # of the log's last event
    revision: tuple[str, ...]  # of the workers that made its tokens
    fence: int  # of the router that came so far


def write_record(
    response: dict[str, Any], input_items: list[Item], request: bytes = b"", streamed: bool = False
) -> Record:
    """Only a background response has a request, or counts as streamed."""
    return Record(
        response["previous_response_id"] or "",
        _line(response=response, streamed=streamed),
        _line(input=input_items),
        _output_line(response),
        request,
    )


def with_end(running: Record, response: dict[str, Any], streamed: bool) -> Record:
    line = _line(response=response, streamed=streamed)
    return running._replace(response=line, output=_output_line(response), request=b"")


def read_response(content: bytes) -> StoredResponse:
    document = _load(content)
    return StoredResponse(document["response"], document["streamed"])


def write_checkpoint(checkpoint: Checkpoint) -> bytes:
    return _line(**checkpoint._asdict())


def read_checkpoint(content: bytes) -> Checkpoint:
    document = _load(content)
    return Checkpoint(document["resume_token"], tuple(document["revision"]), document["fence"])


def write_entry(token_ids: list[int], event: Event | None) -> bytes:
    """A line of token ids, and then the event as a client gets it."""
    return b"%s\n%s" % (orjson.dumps(token_ids), named_event(event) if event else b"")


def read_token_ids(entry: bytes) -> list[int]:
    token_ids: list[int] = orjson.loads(entry[: entry.index(b"\n")])
    return token_ids


def read_event(entry: bytes) -> bytes:
    return entry.partition(b"\n")[2]


def read_turn(content: bytes) -> Turn:
    """From the line of its output, which that of its input may precede."""
    *before, last = map(_load, content.splitlines())
    return Turn(before[0]["input"] if before else [], last["output"])


def _line(**fields: object) -> bytes:
    return orjson.dumps({"version": VERSION, **fields}, option=orjson.OPT_APPEND_NEWLINE)


def _output_line(response: dict[str, Any]) -> bytes:
    return _line(output=[_for_later_turns(item) for item in response["output"]])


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
