"""Answers a client that waits. The response is stored before the client has its end."""

from collections.abc import AsyncGenerator
from typing import NamedTuple

import orjson
from starlette.types import Send

from splitserve.core.errors import SplitserveError, UnavailableError
from splitserve.core.outputs import Chunk
from splitserve.router.api.http.replies import EVENT_STREAM, send_body, start_reply
from splitserve.router.api.responses.archive import Archive, TooLargeError
from splitserve.router.api.responses.items import Item
from splitserve.router.api.responses.reply import Reply


class Generation(NamedTuple):
    """A request that the router has accepted."""

    request_id: str
    tenant: str
    input_items: list[Item]
    chunks: AsyncGenerator[Chunk, None]
    reply: Reply


async def send_events(archive: Archive, generation: Generation, send: Send) -> None:
    reply = generation.reply
    await start_reply(send, generation.request_id, EVENT_STREAM)
    await send_body(send, reply.begin(), more=True)
    try:
        async for chunk in generation.chunks:
            events = reply.add(chunk)
            if events and not reply.has_ended:
                await send_body(send, events, more=True)
    except SplitserveError as error:
        events = reply.fail(error)
    # The last item's end waits too, because some clients come back as soon as they have it.
    await _store(archive, generation)
    await send_body(send, events + reply.last_event(), more=False)


async def send_whole(archive: Archive, generation: Generation, send: Send) -> None:
    async for chunk in generation.chunks:
        generation.reply.add(chunk)
    await _store(archive, generation)
    body = orjson.dumps(generation.reply.response)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await start_reply(send, generation.request_id, headers)
    await send_body(send, body, more=False)


async def _store(archive: Archive, generation: Generation) -> None:
    """An answer that cannot be stored is given all the same, and says so."""
    response = generation.reply.response
    if response["store"]:
        try:
            await archive.save(generation.tenant, response, generation.input_items)
        except (UnavailableError, TooLargeError) as error:
            response |= {"store": False, "store_error": str(error)}
