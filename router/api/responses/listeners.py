"""Streams background responses from their logs, whichever router runs them."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from splitserve.core.errors import InvalidRequestError, UnavailableError
from splitserve.core.tasks import restart_on_error
from splitserve.router.api.http.front import GenerationResponse, resume_token_of
from splitserve.router.api.http.replies import (
    EVENT_STREAM,
    named_event,
    send_body,
    start_reply,
    with_id,
)
from splitserve.router.api.responses.archive import Archive
from splitserve.router.api.responses.reply import failure, last_event
from splitserve.router.api.responses.store.port import BEAT_S, Key, Page, State
from splitserve.router.api.responses.store.records import read_event
from splitserve.router.core import Router

_NUMBER = r"[0-9]{1,9}"
_EVENT_ID = re.compile(rf"(resp_[0-9a-f]{{32}})\.({_NUMBER})")
_LOST = "the store has lost it, and its router is gone; send the request again"


def resumed_response(request: Request) -> str:
    """The background response whose event `Last-Event-ID` names. Empty if it names none."""
    found = _EVENT_ID.fullmatch(resume_token_of(request))
    return found[1] if found else ""


def first_wanted(request: Request, response_id: str) -> int:
    """The header comes first, since a client that reconnects repeats its first URL."""
    if given := resume_token_of(request):
        found = _EVENT_ID.fullmatch(given)
        if not found or found[1] != response_id:
            problem = "Last-Event-ID is not the id of one of this response's events"
            raise InvalidRequestError(problem, "resume_token")
        return int(found[2]) + 1
    after = request.query_params.get("starting_after", "-1")
    if not re.fullmatch(f"-1|{_NUMBER}", after):
        problem = "starting_after: must be an event's sequence_number"
        raise InvalidRequestError(problem, "starting_after")
    return int(after) + 1


class Listeners:
    """Those that have had a whole log share one read of the store."""

    def __init__(self, router: Router, archive: Archive) -> None:
        self._router = router
        self._archive = archive
        self._store = archive.store
        self._waiting: dict[asyncio.Future[Page], tuple[Key, int]] = {}
        self._polling: asyncio.Task[None] | None = None

    def stream(self, key: Key, response: dict[str, Any], first: int) -> Response:
        """The request's body must have been read. The response goes on if the client leaves."""
        response = response | {"output": []}

        async def write(send: Send) -> None:
            await start_reply(send, key.response_id.replace("_", "-"), EVENT_STREAM)
            number = first
            async for events in self._events(key, response, first):
                if self._router.config.event_ids:
                    ids = (f"{key.response_id}.{number + at}" for at in range(len(events)))
                    events = [*map(with_id, events, ids)]
                number += len(events)
                await send_body(send, b"".join(events), more=True)
            await send_body(send, b"", more=False)

        return GenerationResponse(write, AsyncExitStack())

    async def _events(
        self, key: Key, response: dict[str, Any], number: int
    ) -> AsyncIterator[list[bytes]]:
        page = await self._read(key, number)
        while True:
            if page.state == State.MISSING:
                page = await self._wait_for_return(key, number)
            if page.entries:
                yield [*map(read_event, page.entries)]
                number += len(page.entries)
            if number < page.length:
                page = await self._read(key, number)
            elif page.state == State.RUNNING:
                page = await self._wait(key, number)
            else:
                break
        if page.state == State.DONE or (page.state == State.CANCELLED and number > page.length):
            return
        # Its router may be gone, so each listener writes this last event for itself.
        end = failure(_LOST) if page.state == State.MISSING else {"status": "cancelled"}
        yield [named_event(last_event(response | end) | {"sequence_number": number})]

    async def _read(self, key: Key, number: int) -> Page:
        try:
            async with self._archive.reads[key.tenant]:
                return (await self._store.read_logs([(key, number)]))[0]
        except UnavailableError:
            return await self._wait(key, number)

    async def _wait_for_return(self, key: Key, number: int) -> Page:
        """If Redis has lost a response, its router soon stores it again."""
        ends_s = time.monotonic() + self._archive.limits.lease_s
        while True:
            is_last_try = time.monotonic() > ends_s
            page = await self._wait(key, number)
            if page.state != State.MISSING or is_last_try:
                return page

    async def _wait(self, key: Key, number: int) -> Page:
        """For the next read that succeeds."""
        page = asyncio.Future[Page]()
        self._waiting[page] = key, number
        if not self._polling or self._polling.done():
            self._polling = self._router.detach(self._poll())
        try:
            return await page
        finally:
            del self._waiting[page]

    @restart_on_error
    async def _poll(self) -> None:
        while self._waiting:
            waiting = dict(self._waiting)
            places = list(set(waiting.values()))
            with contextlib.suppress(UnavailableError):
                pages = dict(zip(places, await self._store.read_logs(places), strict=True))
                for page, place in waiting.items():
                    if not page.done():
                        page.set_result(pages[place])
            await asyncio.sleep(BEAT_S / 2)
