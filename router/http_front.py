"""The OpenAI routes, the probes, the metrics and the status."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from splitserve.errors import InvalidRequestError, UnavailableError
from splitserve.network import is_loopback
from splitserve.outputs import Chunk, join_chunks
from splitserve.router.core import Router
from splitserve.router.doctor import examine
from splitserve.router.inputs import TokenIds, parse
from splitserve.router.openai_replies import DONE, Reply, error_body, event
from splitserve.router.openai_requests import (
    Addressed,
    DetokenizeRequest,
    TokenizeOptions,
    read_body,
    read_request,
    take_prompts,
)

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class _UnknownModelError(InvalidRequestError):
    pass


_STATUSES: dict[type[Exception], int] = {UnavailableError: 503, _UnknownModelError: 404}


def http_app(router: Router) -> Starlette:
    config, started_s = router.config, int(time.time())

    def check_model(asked: Addressed) -> None:
        if asked.model not in (None, config.model_name):
            message = f"model {asked.model!r:.80} is not served here; use {config.model_name!r}"
            raise _UnknownModelError(message, "model")

    async def complete(request: Request) -> Response:
        chat = request.scope["path"].endswith("/chat/completions")
        asked = read_request(read_body(await _body(request, config.max_request_bytes)), chat)
        check_model(options := asked.options)
        chunks, prompt_tokens = await router.accept(asked.prompts, options)
        reply = Reply(config.model_name, chat, options, prompt_tokens, router.special_ids)
        return _Generation(chunks, reply, options.stream)

    async def tokenize(request: Request) -> Response:
        values = read_body(await _body(request, config.max_request_bytes))
        prompt, *others = take_prompts(values, chat="messages" in values)
        check_model(options := parse(TokenizeOptions, values))
        if others or isinstance(prompt, TokenIds):
            raise InvalidRequestError("prompt must be one text", "prompt")
        ids = await router.tokenize(prompt, options.add_special_tokens)
        limit = router.fleet.max_model_len
        return JSONResponse({"tokens": ids, "count": len(ids), "max_model_len": limit})

    async def detokenize(request: Request) -> Response:
        check_model(
            asked := parse(
                DetokenizeRequest, read_body(await _body(request, config.max_request_bytes))
            )
        )
        text = await router.detokenize(TokenIds(ids=asked.tokens, field="tokens"))
        return JSONResponse({"prompt": text})

    async def models(_: Request) -> Response:
        model = {"id": config.model_name, "object": "model", "created": started_s}
        model |= {"owned_by": "splitserve", "max_model_len": router.fleet.max_model_len or None}
        return JSONResponse({"object": "list", "data": [model]})

    async def healthz(_: Request) -> Response:
        return PlainTextResponse("ok")

    async def readyz(_: Request) -> Response:
        return PlainTextResponse(*(("ready", 200) if router.fleet.ready else ("not ready", 503)))

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(router.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def status(request: Request) -> Response:
        if not is_loopback(config.host):
            _check_admin(request, config.admin_token)
        return JSONResponse({"model": config.model_name, "workers": router.fleet.status()})

    async def doctor(request: Request) -> Response:
        if not is_loopback(config.host):
            _check_admin(request, config.admin_token)
        return JSONResponse(await examine(router.fleet))

    routes = [
        Route("/v1/completions", complete, methods=["POST"]),
        Route("/v1/chat/completions", complete, methods=["POST"]),
        Route("/v1/models", models),
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/detokenize", detokenize, methods=["POST"]),
        Route("/healthz", healthz),
        Route("/readyz", readyz),
        Route("/health", readyz),  # vLLM's name, which load generators probe
        Route("/metrics", metrics),
        Route("/admin/status", status),
        Route("/admin/doctor", doctor, methods=["POST"]),
    ]
    refusals = (InvalidRequestError, UnavailableError, HTTPException, ClientDisconnect)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(refusals, _refuse))


class _Generation(Response):
    """Stops generating as soon as the client leaves, whether it streams or not."""

    def __init__(self, chunks: AsyncGenerator[Chunk, None], reply: Reply, stream: bool) -> None:
        self._chunks, self._reply, self._stream = chunks, reply, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def whole() -> None:
            completion, write = join_chunks([c async for c in self._chunks]), self._reply.whole
            large = self._reply.options.logprobs
            body = await asyncio.to_thread(write, completion) if large else write(completion)
            await Response(body, media_type="application/json")(scope, receive, send)

        async with aclosing(self._chunks):
            work = asyncio.create_task(self._send_events(send) if self._stream else whole())
            # With the body read, the next message is the client's leaving or the reply's end.
            left = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
            finally:
                left.cancel()
                work.cancel()
                await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _send_events(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        end = DONE
        try:
            async for chunk in self._chunks:
                body = self._reply.events(chunk)
                await send({"type": "http.response.body", "body": body, "more_body": True})
        except (InvalidRequestError, UnavailableError) as error:
            end = event(error_body(str(error), _STATUSES.get(type(error), 400))) + DONE
        await send({"type": "http.response.body", "body": end})


async def _body(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise HTTPException(413, f"the body is over the limit of {limit:,} bytes")
    return bytes(body)


def _check_admin(request: Request, token: str | None) -> None:
    if not token:
        raise HTTPException(403, "the router listens beyond loopback and has no admin_token")
    given = request.headers.get("authorization", "")
    if not secrets.compare_digest(given.encode("latin-1"), f"Bearer {token}".encode()):
        raise HTTPException(401, "send the admin token as `Authorization: Bearer TOKEN`")


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status = error.status_code
        return JSONResponse(error_body(error.detail, status), status, error.headers)
    status = _STATUSES.get(type(error), 400)
    return JSONResponse(error_body(str(error), status, getattr(error, "field", None)), status)
