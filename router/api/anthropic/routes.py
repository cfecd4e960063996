"""The routes of Anthropic's Messages API."""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Send

from splitserve.core.errors import SplitserveError
from splitserve.core.outputs import Chunk
from splitserve.core.tasks import in_thread
from splitserve.router.api.anthropic.errors import error_body
from splitserve.router.api.anthropic.options import MessageOptions
from splitserve.router.api.anthropic.replies import EventWriter, Reply, whole_message
from splitserve.router.api.anthropic.requests import read_request
from splitserve.router.api.http.front import (
    GenerationResponse,
    HeaderRoute,
    HttpFront,
    authorization_of,
    resume_token_of,
)
from splitserve.router.api.http.replies import (
    EVENT_STREAM,
    EventIds,
    json_response,
    named_event,
    send_body,
    start_reply,
)
from splitserve.router.core import Router

_VERSION_HEADER = "anthropic-version"  # every client of this API sends it
_PING_S = 10.0  # a hidden thought gives no event, and a proxy may end a silent stream
_INLINE_CHUNKS = 1024  # more than this are joined in a thread


def anthropic_routes(front: HttpFront) -> list[Route]:
    router = front.router
    started = datetime.now(UTC).replace(microsecond=0)
    front.add_error_shape(_is_anthropic, error_body)

    async def create(request: Request) -> Response:
        async with AsyncExitStack() as holds:
            context = holds.enter_context(front.admit(request, "msg"))
            asked = await front.read(request, context, partial(read_request, generates=True))
            options = asked.options
            front.check_model(options.model)
            chunks, prompt_tokens, cursor = await router.accept(
                [asked.chat], _runnable(options, router), context, resume_token_of(request)
            )
            holds.push_async_callback(chunks.aclose)
            reply = Reply(
                id=cursor.reply_id,
                model=options.model or router.config.model_name,
                prompt_tokens=prompt_tokens,
                max_tokens=options.max_tokens or 0,
                max_model_len=router.registry.max_model_len,
                hides_thoughts=options.hides_thoughts,
            )
            shown = chunks if reply.max_tokens else _without_output(chunks)
            write = partial(_send_whole, shown, reply)
            if options.stream:
                write = partial(_send_events, shown, reply, front.event_ids(cursor))
            return GenerationResponse(write, holds.pop_all())

    async def count_tokens(request: Request) -> Response:
        with front.admit(request) as context:
            asked = await front.read(request, context, partial(read_request, generates=False))
            front.check_model(asked.options.model)
            ids = await router.tokenize(asked.chat, context, asked.options.add_special_tokens)
        return json_response({"input_tokens": len(ids)})

    def describe(name: str) -> dict[str, object]:
        longest = router.registry.max_model_len or None
        model = {"type": "model", "id": name, "display_name": name, "lifecycle": "active"}
        return model | {"created_at": started, "max_input_tokens": longest, "max_tokens": longest}

    async def models(request: Request) -> Response:
        router.keys.quota(authorization_of(request))
        if name := request.path_params.get("name"):
            front.check_model(name)
            return json_response(describe(name))
        names = router.config.model_names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response({"data": [describe(name) for name in names], **page})

    return [
        Route("/v1/messages", create, methods=["POST"]),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
        HeaderRoute("/v1/models", models, _VERSION_HEADER),
        HeaderRoute("/v1/models/{name:path}", models, _VERSION_HEADER),
    ]


def _is_anthropic(request: Request) -> bool:
    path = request.scope["path"]
    if path.startswith("/v1/models"):
        return _VERSION_HEADER in request.headers
    return path == "/v1/messages" or bool(path.startswith("/v1/messages/"))


def _runnable(options: MessageOptions, router: Router) -> MessageOptions:
    """A job ends in a token, and no answer is longer than the context."""
    max_tokens = min(options.max_tokens or 1, router.registry.max_model_len or 1)
    return options.model_copy(update={"max_tokens": max_tokens})


async def _without_output(chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
    """With a `max_tokens` of 0, a request only fills the cache. A job ends in a token even so."""
    async for chunk in chunks:
        if chunk.usage:
            usage = replace(chunk.usage, completion_tokens=0, reasoning_tokens=0)
            empty = Chunk(text="", token_ids=[], finish_reason="length", usage=usage)
            yield replace(empty, route=chunk.route, cached_tokens=chunk.cached_tokens)


async def _send_events(
    chunks: AsyncIterator[Chunk], reply: Reply, ids: EventIds, send: Send
) -> None:
    await start_reply(send, reply.id, [*EVENT_STREAM, (b"request-id", reply.id.encode())])
    writer, end, sent_s = EventWriter(reply), b"", time.monotonic()
    try:
        async for chunk in chunks:
            events = b"".join(ids.next(named_event(each)) for each in writer.events(chunk))
            if not events and time.monotonic() - sent_s >= _PING_S:
                events = ids.aside(named_event({"type": "ping"}))
            if events:
                sent_s = time.monotonic()
                await send_body(send, events, more=True)
    except SplitserveError as error:
        end = ids.aside(named_event(error_body(error)))
    await send_body(send, end, more=False)


async def _send_whole(chunks: AsyncIterator[Chunk], reply: Reply, send: Send) -> None:
    parts = [chunk async for chunk in chunks]

    def write() -> bytes:
        return orjson.dumps(whole_message(reply, parts))

    body = write() if len(parts) <= _INLINE_CHUNKS else await in_thread(write)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await start_reply(send, reply.id, [*headers, (b"request-id", reply.id.encode())])
    await send_body(send, body, more=False)
