"""The HTTP application around the protocols' routes, and what those routes call."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, AsyncExitStack

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from splitserve.core.errors import SplitserveError
from splitserve.router.admission.gate import Parsed, Parser
from splitserve.router.admission.quotas import RequestContext
from splitserve.router.api.http.bodies import Uploads
from splitserve.router.api.http.errors import (
    REFUSALS,
    ErrorBody,
    UnknownModelError,
    error_body,
    error_response,
)
from splitserve.router.api.http.replies import EventIds
from splitserve.router.core import Router
from splitserve.router.streams.cursor import Cursor
from splitserve.router.telemetry.reporter import Call, client_request_id


def authorization_of(request: Request) -> str:
    """Anthropic's clients send their key as `x-api-key`. A bearer token comes first."""
    authorization, key = request.headers.get("authorization", ""), request.headers.get("x-api-key")
    return (
        f"Bearer {key}"
        if key and not authorization.lower().startswith("bearer ")
        else authorization
    )


def resume_token_of(request: Request) -> str:
    return request.headers.get("last-event-id", "").strip()


class HeaderRoute(Route):
    """On a path that two protocols share, it takes the requests that have a certain header."""

    def __init__(
        self, path: str, endpoint: Callable[[Request], Awaitable[Response]], header: str
    ) -> None:
        super().__init__(path, endpoint)
        self._header = header

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, found = super().matches(scope)
        if match is Match.NONE or self._header in Headers(scope=scope):
            return match, found
        return Match.NONE, {}


class HttpFront:
    def __init__(self, router: Router) -> None:
        self.router = router
        self._uploads = Uploads(
            router.config.max_request_bytes, router.config.api_server_count or 1
        )
        self._error_shapes: list[tuple[Callable[[Request], bool], ErrorBody]] = []

    def add_error_shape(self, applies: Callable[[Request], bool], body_of: ErrorBody) -> None:
        """For a protocol whose errors do not have OpenAI's shape."""
        self._error_shapes.append((applies, body_of))

    def admit(
        self, request: Request, id_prefix: str = ""
    ) -> AbstractContextManager[RequestContext]:
        """A request that generates gives an `id_prefix`, and gets an id, a log line and a span."""
        call = None
        if id_prefix:
            call = Call.mint(id_prefix, request.headers)
            request.state.request_id = call.id
        return self.router.admit(authorization_of(request), call=call)

    async def read(
        self, request: Request, context: RequestContext, parse: Parser[Parsed]
    ) -> Parsed:
        body = await self._uploads.read(request, context.tenancy.name)
        return await self.router.read(context, body, parse)

    def event_ids(self, cursor: Cursor) -> EventIds:
        return EventIds(cursor, self.router.config.event_ids)

    def check_model(self, name: str | None) -> None:
        served = self.router.config.model_names
        if name not in (None, *served):
            message = f"model {name!r:.80} is not served here; use {served[0]!r}"
            raise UnknownModelError(message, "model")

    def app(self, routes: list[Route]) -> ASGIApp:
        """Serves the routes, the probes and the metrics."""
        own_routes = [
            Route("/healthz", self._healthz),
            Route("/readyz", self._readyz),
            Route("/health", self._readyz),  # vLLM's name, which load generators probe
            Route("/metrics", self._metrics),
        ]
        routes = sorted(routes, key=lambda route: not isinstance(route, HeaderRoute))
        handlers = dict.fromkeys((*REFUSALS, SplitserveError, Exception), self._answer_error)
        app: ASGIApp = Starlette(routes=routes + own_routes, exception_handlers=handlers)
        if origins := self.router.config.allowed_origins:
            app = CORSMiddleware(
                app,
                allow_origins=origins,
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                expose_headers=["x-request-id", "request-id", "retry-after", "retry-after-ms"],
            )
        return _EchoRequestId(app)

    async def _healthz(self, _: Request) -> Response:
        return PlainTextResponse("ok")

    async def _readyz(self, _: Request) -> Response:
        if self.router.ready:
            return PlainTextResponse("ready")
        return PlainTextResponse("not ready", 503)

    async def _metrics(self, _: Request) -> Response:
        return Response(await self.router.scrape(), media_type=CONTENT_TYPE_LATEST)

    async def _answer_error(self, request: Request, error: Exception) -> Response:
        shapes = (body_of for applies, body_of in self._error_shapes if applies(request))
        router, response = self.router, error_response(error, next(shapes, error_body))
        if request_id := getattr(request.state, "request_id", None):
            response.headers["x-request-id"] = response.headers["request-id"] = request_id
        status = response.status_code
        if status < 500 and status != 429 and not isinstance(error, ClientDisconnect):
            # With no keys every caller is one tenant, and so would a scanner of paths be.
            is_stray = "endpoint" not in request.scope and not router.config.keyed_tenants
            tenant = "" if is_stray else router.keys.tenant(authorization_of(request))
            given_id = client_request_id(request.headers)
            router.client_faults.reject(tenant, status, request.scope["path"], error, given_id)
        return response


class GenerationResponse(Response):
    """Runs `write` until it ends or the client leaves, and then closes what the request `holds`."""

    def __init__(
        self, write: Callable[[Send], Coroutine[None, None, None]], holds: AsyncExitStack
    ) -> None:
        self._write = write
        self._holds = holds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._holds:
            work = asyncio.create_task(self._write(send))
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


class _EchoRequestId:
    """Gives a caller's `X-Request-Id` back on every reply."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = given
            await send(message)

        given = client_request_id(Headers(scope=scope))
        await self._app(scope, receive, send_with_id if given else send)
