"""Writes a reply: as JSON, or as a stream of server-sent events."""

from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Send

from splitserve.router.streams.cursor import Cursor

EVENT_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def event(content: object) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"


def named_event(content: dict[str, Any]) -> bytes:
    """An event that is named for its content's `type`."""
    return f"event: {content['type']}\n".encode() + event(content)


def with_id(event: bytes, event_id: str) -> bytes:
    return b"%sid: %s\n\n" % (event[:-1], event_id.encode())


class EventIds:
    """Ends each event with its id, and leaves out those that a resuming client has had.

    The id comes last, so a client that has all of an id has its event too.
    """

    def __init__(self, cursor: Cursor, are_shown: bool) -> None:
        self._cursor = cursor
        self._are_shown = are_shown

    def next(self, event: bytes) -> bytes:
        token = self._cursor.mark()
        return b"" if token is None else self.with_id(event, token)

    def aside(self, event: bytes) -> bytes:
        """For a ping or an error, which a resumed stream does not repeat."""
        return self.with_id(event, self._cursor.last)

    def with_id(self, event: bytes, token: str) -> bytes:
        return with_id(event, token) if self._are_shown else event


async def start_reply(send: Send, request_id: str, headers: list[tuple[bytes, bytes]]) -> None:
    headers = [*headers, (b"x-request-id", request_id.encode())]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


async def send_body(send: Send, body: bytes, *, more: bool) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": more})


def json_response(content: dict[str, Any]) -> Response:
    """Starlette's own writer would hold the loop much longer for a long list."""
    return Response(orjson.dumps(content), media_type="application/json")
