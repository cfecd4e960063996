"""Reads an HTTP stream as a careful client would, going on at any router with `Last-Event-ID`."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from benchmarks.chaos.requests import Request
from splitserve.core.errors import OverloadedError, RouterUnavailableError, SplitserveError

_SILENCE_S = 2.0  # HTTP has no pings that the client could send, so silence is all it can go by
_CONNECT_S, _PAUSE_S = 1.0, 0.1
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
# Any other error is the cluster's verdict, and fails the request.
_ROUTERS_OWN = re.compile(r"router is shutting down|no worker (is|became) ready|another connection")


class HttpClient:
    def __init__(self, session: aiohttp.ClientSession, urls: list[str]) -> None:
        self._session, self._urls = session, urls

    @property
    def url(self) -> str:
        return self._urls[0]

    async def stream(self, request: Request) -> AsyncIterator[dict[str, Any]]:
        """It tries for as long as its caller waits."""
        last_id, silences = "", 0
        while True:
            try:
                async for event_id, data in self._events(request, last_id, silences):
                    if data == "[DONE]":
                        return
                    event = json.loads(data)
                    if event.get("error") or event.get("type") in ("error", "response.failed"):
                        raise _error(data)
                    if event_id == last_id:  # a ping, or an item that a failing response closes
                        continue
                    last_id, silences = event_id, 0
                    yield event
                    if event.get("type") in _LAST_EVENTS:
                        return
                raise SplitserveError("the stream ended in good order before its last event")
            except OverloadedError as error:
                if not last_id:
                    raise
                await asyncio.sleep(error.retry_after_s)
            except (aiohttp.ClientError, RouterUnavailableError) as error:
                silences += isinstance(error, aiohttp.SocketTimeoutError)
                self._urls.append(self._urls.pop(0))
                await asyncio.sleep(_PAUSE_S)

    async def _events(
        self, request: Request, last_id: str, silences: int
    ) -> AsyncIterator[tuple[str, str]]:
        headers = {"authorization": f"Bearer {request.tenant}"}
        headers |= {"last-event-id": last_id} if last_id else {}
        # Longer each time, or a request that has to queue would never be served.
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_S, sock_read=_SILENCE_S * 2**silences)
        url = f"{self.url}/v1/{request.protocol}"
        async with self._session.post(
            url, json=request.body, headers=headers, timeout=timeout
        ) as reply:
            if reply.status == 429:
                wait_s = float(reply.headers["retry-after-ms"]) / 1e3
                raise OverloadedError(await reply.text(), wait_s)
            if not reply.ok:
                raise _error(await reply.text())
            fields: dict[str, str] = {}
            async for line in reply.content:
                if line != b"\n":
                    name, _, value = line.decode().removesuffix("\n").partition(": ")
                    fields[name] = value
                    continue
                if "data" in fields:
                    if "id" not in fields:
                        raise SplitserveError(f"an event has no id: {fields}")
                    yield fields["id"], fields["data"]
                fields = {}


def _error(body: str) -> SplitserveError:
    return RouterUnavailableError(body) if _ROUTERS_OWN.search(body) else SplitserveError(body)
