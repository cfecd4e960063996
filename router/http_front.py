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
from splitserve.network import MAX_REQUEST_BYTES, is_loopback
from splitserve.outputs import Chunk, join_chunks
from splitserve.router.core import Router
from splitserve.router.openai_replies import DONE, Reply, error_body, event
from splitserve.router.openai_requests import read_request

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def http_app(router: Router) -> Starlette:
    config, started_s = router.config, int(time.time())

    async def complete(request: Request) -> Response:
        chat = request.scope["path"].endswith("/chat/completions")
        asked = read_request(await _body(request), chat)
        options = asked.options
        if options.model not in (None, config.model_name):
            message = f"model {options.model!r:.80} is not served here; use {config.model_name!r}"
            return JSONResponse(error_body(message, 404, "model"), 404)
        chunks = await router.accept(asked.prompt, options)
        return _Generation(chunks, Reply(config.model_name, chat, options), options.stream)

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

    routes = [
        Route("/v1/completions", complete, methods=["POST"]),
        Route("/v1/chat/completions", complete, methods=["POST"]),
        Route("/v1/models", models),
        Route("/healthz", healthz),
        Route("/readyz", readyz),
        Route("/metrics", metrics),
        Route("/admin/status", status),
    ]
    refusals = (InvalidRequestError, UnavailableError, HTTPException, ClientDisconnect)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(refusals, _refuse))


class _Generation(Response):
    """Stops generating as soon as the client leaves, whether it streams or not."""

    def __init__(self, chunks: AsyncGenerator[Chunk, None], reply: Reply, stream: bool) -> None:
        self._chunks, self._reply, self._stream = chunks, reply, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def whole() -> None:
            body = self._reply.whole(join_chunks([chunk async for chunk in self._chunks]))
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
        except UnavailableError as error:
            end = event(error_body(str(error), 503)) + DONE
        await send({"type": "http.response.body", "body": end})


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_REQUEST_BYTES:
            raise HTTPException(413, f"the body is over the limit of {MAX_REQUEST_BYTES:,} bytes")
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
    status = 503 if isinstance(error, UnavailableError) else 400
    return JSONResponse(error_body(str(error), status, getattr(error, "field", None)), status)
