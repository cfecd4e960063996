"""Bounds HTTP connections: their number, their age, and the time and bytes of a request's head."""

import asyncio
import re
import resource
import time
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

IDLE_S = 75  # longer than clients and load balancers keep theirs
MAX_HEAD_BYTES = 64 * 1024
_UPGRADE = re.compile(rb"\r\nupgrade:", re.IGNORECASE)
MAX_AGE_S = 300.0


def connection_limit(max_connections: int) -> int:
    """For each front. Raises the limit on open files, and keeps a third of them for the rest."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return min(max_connections, most_files // 3)


def limited_protocol(limit: int) -> type[asyncio.Protocol]:
    """uvicorn times only the silence after a reply, and reads a head of any size."""
    waiting: dict[HttpToolsProtocol, None] = {}  # for all of a request; the longest silent first

    class Limited(HttpToolsProtocol):
        _head_timer: asyncio.TimerHandle | None = None
        _head_bytes = 0

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._await_head()
            if len(self.connections) > limit:  # this one goes if all the others are being served
                stalest = next(iter(waiting))
                del waiting[stalest]
                stalest.transport.abort()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_head_timer()
            waiting.pop(self, None)
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            if self in waiting:
                waiting[self] = waiting.pop(self)
            self._head_bytes += len(data)
            super().data_received(_without_upgrade(data) if self._head_timer else data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are over {MAX_HEAD_BYTES:,} bytes.")

        def on_headers_complete(self) -> None:
            self._head_bytes = 0
            self._stop_head_timer()
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._head_bytes = 0
            super().on_body(body)

        def on_message_complete(self) -> None:
            if not self.cycle.response_complete:
                waiting.pop(self, None)
            super().on_message_complete()

        def on_response_complete(self) -> None:
            if not (self.pipeline or self.transport.is_closing()):
                self._await_head()
            super().on_response_complete()

        def _await_head(self) -> None:
            self._stop_head_timer()
            self._head_timer = self.loop.call_later(IDLE_S, self.transport.close)
            waiting[self] = None

        def _stop_head_timer(self) -> None:
            if self._head_timer:
                self._head_timer.cancel()
                self._head_timer = None

    return Limited


def _without_upgrade(data: bytes) -> bytes:
    """Java's client offers HTTP/2 with each request, and the parser would then skip the body.

    The header gets another name of the same length, so no count of bytes changes.
    """
    head, gap, rest = data.partition(b"\r\n\r\n")
    return _UPGRADE.sub(b"\r\nignored:", head) + gap + rest


class CloseOldConnections:
    """Ends old connections, so that a load balancer can spread their clients over new routers.

    A connection that was in use in one period gets its last reply in the next.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._period_ends_s = 0.0
        self._young: set[object] = set()
        self._old: set[object] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_last(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            await send(message)

        if (now_s := time.monotonic()) >= self._period_ends_s:
            self._old, self._young = self._young, set()
            self._period_ends_s = now_s + MAX_AGE_S
        client = scope.get("client")
        if client in self._old:
            self._old.remove(client)
            await self._app(scope, receive, send_last)
        else:
            self._young.add(client)
            await self._app(scope, receive, send)
