"""The OpenAI routes, the probes and the metrics."""

import functools
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, TypeVar

import orjson
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from splitserve.core.errors import SplitserveError
from splitserve.core.requests.sampling import TokenIds
from splitserve.router.admission.quotas import RequestContext
from splitserve.router.api.admin.routes import admin_routes
from splitserve.router.api.http.bodies import Uploads
from splitserve.router.api.http.errors import REFUSALS, UnknownModelError, error_response
from splitserve.router.api.http.request_ids import EchoRequestId
from splitserve.router.api.openai.generation import GenerationResponse
from splitserve.router.api.openai.replies import Reply
from splitserve.router.api.openai.requests import read_detokenize, read_request, read_tokenize
from splitserve.router.core import Router
from splitserve.router.telemetry.call import Call, client_request_id

Asked = TypeVar("Asked")


def http_app(router: Router) -> ASGIApp:
    config, started_s = router.config, int(time.time())
    uploads = Uploads(config.max_request_bytes)

    def check_model(name: str | None) -> None:
        if name not in (None, config.model_name):
            message = f"model {name!r:.80} is not served here; use {config.model_name!r}"
            raise UnknownModelError(message, "model")

    async def read(
        request: Request, ticket: RequestContext, parse: Callable[[bytes, set[str]], Asked]
    ) -> Asked:
        return await router.read(ticket, await uploads.read(request, ticket.tenancy.name), parse)

    async def complete(request: Request) -> Response:
        chat = request.scope["path"].endswith("/chat/completions")
        call = Call.mint("chatcmpl" if chat else "cmpl", request.headers)
        request.state.request_id = call.id
        async with AsyncExitStack() as holds:
            ticket = holds.enter_context(router.admit(_authorization(request), call=call))
            asked = await read(request, ticket, functools.partial(read_request, chat=chat))
            check_model(asked.options.model)
            chunks, prompt_tokens = await router.accept(asked.prompts, asked.options, ticket)
            holds.push_async_callback(chunks.aclose)
            reply = Reply(
                call.id, config.model_name, chat, asked.options, prompt_tokens, router.special_ids
            )
            return GenerationResponse(chunks, reply, holds.pop_all())

    async def tokenize(request: Request) -> Response:
        with router.admit(_authorization(request)) as ticket:
            prompt, options = await read(request, ticket, read_tokenize)
            check_model(options.model)
            ids = await router.tokenize(prompt, ticket, options.add_special_tokens)
        limit = router.fleet.max_model_len
        return _json({"tokens": ids, "count": len(ids), "max_model_len": limit})

    async def detokenize(request: Request) -> Response:
        with router.admit(_authorization(request)) as ticket:
            asked = await read(request, ticket, read_detokenize)
            check_model(asked.model)
            ids = TokenIds.model_construct(ids=asked.tokens, field="tokens")
            return _json({"prompt": await router.detokenize(ids, ticket)})

    async def models(request: Request) -> Response:
        router.keys.quota(_authorization(request))
        model = {"id": config.model_name, "object": "model", "created": started_s}
        model |= {"owned_by": "splitserve", "max_model_len": router.fleet.max_model_len or None}
        if name := request.path_params.get("name"):
            check_model(name)
            return JSONResponse(model)
        return JSONResponse({"object": "list", "data": [model]})

    async def healthz(_: Request) -> Response:
        return PlainTextResponse("ok")

    async def readyz(_: Request) -> Response:
        return PlainTextResponse(*(("ready", 200) if router.fleet.ready else ("not ready", 503)))

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(router.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def answer_error(request: Request, error: Exception) -> Response:
        response = error_response(error)
        if request_id := getattr(request.state, "request_id", None):
            response.headers["x-request-id"] = request_id
        status = response.status_code
        if status < 500 and status != 429 and not isinstance(error, ClientDisconnect):
            # With no keys every caller is one tenant, and so would a scanner of paths be.
            is_stray = "endpoint" not in request.scope and not config.keyed_tenants
            tenant = "" if is_stray else router.keys.tenant(_authorization(request))
            route, given_id = request.scope["path"], client_request_id(request.headers)
            router.client_faults.reject(tenant, status, route, error, given_id)
        return response

    routes = [
        Route("/v1/completions", complete, methods=["POST"]),
        Route("/v1/chat/completions", complete, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/detokenize", detokenize, methods=["POST"]),
        Route("/healthz", healthz),
        Route("/readyz", readyz),
        Route("/health", readyz),  # vLLM's name, which load generators probe
        Route("/metrics", metrics),
        *admin_routes(router),
    ]
    handlers = dict.fromkeys((*REFUSALS, SplitserveError, Exception), answer_error)
    app: ASGIApp = Starlette(routes=routes, exception_handlers=handlers)
    if config.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=config.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after", "retry-after-ms"],
        )
    return EchoRequestId(app)


def _authorization(request: Request) -> str:
    return request.headers.get("authorization", "")


def _json(content: dict[str, Any]) -> Response:
    """Starlette's own writer would hold the loop much longer for a long list."""
    return Response(orjson.dumps(content), media_type="application/json")
