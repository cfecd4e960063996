"""The OpenAI routes, and vLLM's routes for the tokenizer."""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Send

from splitserve.core.errors import SplitserveError
from splitserve.core.outputs import Chunk
from splitserve.core.requests.sampling import TokenIds
from splitserve.core.tasks import TimeSlice
from splitserve.router.api.http.errors import error_body
from splitserve.router.api.http.front import (
    GenerationResponse,
    HttpFront,
    authorization_of,
    resume_token_of,
)
from splitserve.router.api.http.replies import (
    EVENT_STREAM,
    EventIds,
    event,
    json_response,
    send_body,
    start_reply,
)
from splitserve.router.api.openai.replies import DONE, Reply, WholeReply
from splitserve.router.api.openai.requests import read_detokenize, read_request, read_tokenize

_WRITE_BYTES = 256 * 1024


def openai_routes(front: HttpFront) -> list[Route]:
    router = front.router
    model_name = router.config.model_name
    special_ids = router.tokenizer.special_ids
    started_s = int(time.time())

    async def complete(request: Request) -> Response:
        chat = request.scope["path"].endswith("/chat/completions")
        async with AsyncExitStack() as holds:
            context = holds.enter_context(front.admit(request, "chatcmpl" if chat else "cmpl"))
            prompts, options = await front.read(request, context, partial(read_request, chat=chat))
            front.check_model(options.model)
            chunks, prompt_tokens, cursor = await router.accept(
                prompts, options, context, resume_token_of(request)
            )
            holds.push_async_callback(chunks.aclose)
            reply = Reply(cursor, model_name, chat, options, prompt_tokens, special_ids)
            write = partial(_send_whole, chunks, reply)
            if options.stream:
                write = partial(_send_events, chunks, reply, front.event_ids(cursor))
            return GenerationResponse(write, holds.pop_all())

    async def tokenize(request: Request) -> Response:
        with front.admit(request) as context:
            prompt, options = await front.read(request, context, read_tokenize)
            front.check_model(options.model)
            ids = await router.tokenize(prompt, context, options.add_special_tokens)
        limit = router.registry.max_model_len
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": limit})

    async def detokenize(request: Request) -> Response:
        with front.admit(request) as context:
            asked = await front.read(request, context, read_detokenize)
            front.check_model(asked.model)
            ids = TokenIds.model_construct(ids=asked.tokens, field="tokens")
            return json_response({"prompt": await router.detokenize(ids, context)})

    async def models(request: Request) -> Response:
        router.keys.quota(authorization_of(request))
        model: dict[str, object] = {"object": "model", "created": started_s}
        model |= {"owned_by": "splitserve", "max_model_len": router.registry.max_model_len or None}
        if name := request.path_params.get("name"):
            front.check_model(name)
            return JSONResponse({"id": name} | model)
        listed = [{"id": name} | model for name in router.config.model_names]
        return JSONResponse({"object": "list", "data": listed})

    return [
        Route("/v1/completions", complete, methods=["POST"]),
        Route("/v1/chat/completions", complete, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/detokenize", detokenize, methods=["POST"]),
    ]


async def _send_events(
    chunks: AsyncIterator[Chunk], reply: Reply, ids: EventIds, send: Send
) -> None:
    await start_reply(send, reply.id, EVENT_STREAM)
    try:
        async for chunk in chunks:
            if events := b"".join(map(ids.next, reply.events(chunk))):
                await send_body(send, events, more=True)
        end = ids.next(DONE)
    except SplitserveError as error:
        end = ids.aside(event(error_body(error))) + ids.aside(DONE)
    await send_body(send, end, more=False)


async def _send_whole(chunks: AsyncIterator[Chunk], reply: Reply, send: Send) -> None:
    whole = WholeReply(reply)
    async for chunk in chunks:
        whole.add(chunk)
    turn = TimeSlice()
    pieces = []
    for piece in whole.pieces():
        pieces.append(piece)
        await turn.pass_if_over()
    length = b"%d" % sum(map(len, pieces))
    headers = [(b"content-type", b"application/json"), (b"content-length", length)]
    await start_reply(send, reply.id, headers)
    body = bytearray()
    for piece in pieces:
        if len(body) >= _WRITE_BYTES:
            await send_body(send, bytes(body), more=True)
            body.clear()
            await turn.pass_if_over()
        body += piece
    await send_body(send, bytes(body), more=False)
