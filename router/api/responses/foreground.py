"""Answers a client that waits. The response is stored before the client has its end."""

import itertools

import orjson
from starlette.types import Send

from splitserve.core.errors import ResumedElsewhereError, SplitserveError, UnavailableError
from splitserve.router.api.http.replies import (
    EVENT_STREAM,
    EventIds,
    named_event,
    send_body,
    start_reply,
)
from splitserve.router.api.responses.archive import Archive, TooLargeError
from splitserve.router.api.responses.intake import Generation
from splitserve.router.api.responses.output_items import Event
from splitserve.router.api.responses.reply import last_event
from splitserve.router.api.responses.store.port import Progress, State
from splitserve.router.api.responses.store.records import write_record


async def send_events(archive: Archive, generation: Generation, ids: EventIds, send: Send) -> None:
    reply, cursor = generation.reply, generation.cursor

    def written(events: list[Event]) -> bytes:
        return b"".join(ids.next(_numbered(event, cursor.events)) for event in events)

    await start_reply(send, cursor.reply_id, EVENT_STREAM)
    await send_body(send, written(reply.begin()), more=True)
    try:
        async for chunk in generation.chunks:
            events = reply.add(chunk)
            if not reply.has_ended and (body := written(events)):
                await send_body(send, body, more=True)
    except SplitserveError as error:
        events = reply.fail(error)
        if not isinstance(error, ResumedElsewhereError):
            await _store(archive, generation)
        # A resume goes on from before these.
        failing = [*events, last_event(reply.response)]
        body = b"".join(map(ids.aside, map(_numbered, failing, itertools.count(cursor.events))))
    else:
        # The last item's end waits too, because some clients come back as soon as they have it.
        await _store(archive, generation)
        body = written([*events, last_event(reply.response)])
    await send_body(send, body, more=False)


async def send_whole(archive: Archive, generation: Generation, send: Send) -> None:
    async for chunk in generation.chunks:
        generation.reply.add(chunk)
    await _store(archive, generation)
    body = orjson.dumps(generation.reply.response)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await start_reply(send, generation.cursor.reply_id, headers)
    await send_body(send, body, more=False)


def _numbered(event: Event, number: int) -> bytes:
    return named_event(event | {"sequence_number": number})


async def _store(archive: Archive, generation: Generation) -> None:
    """An answer that cannot be stored is given all the same, and says so."""
    response, cursor = generation.reply.response, generation.cursor
    if not response["store"]:
        return
    try:
        if not (cursor.resumed and await _was_stored(archive, generation)):
            record = write_record(response, generation.input_items)
            await archive.save(generation.key, record, State.DONE, Progress(cursor.stream.attempt))
    except (UnavailableError, TooLargeError) as error:
        response |= {"store": False, "store_error": str(error)}


async def _was_stored(archive: Archive, generation: Generation) -> bool:
    """An earlier router may have come to the end. The client then gets the response that it stored.

    This answer replaces one that failed, or whose last tokens came out differently.
    """
    response, stored = generation.reply.response, await archive.find(generation.key)
    if not stored or stored["status"] == "failed":
        return False
    if response["status"] == "failed":
        return True
    if is_same := orjson.dumps(stored["output"]) == orjson.dumps(response["output"]):
        response |= stored
    return is_same
