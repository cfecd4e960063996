"""Gives a caller's `X-Request-Id` back on every reply."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from splitserve.router.telemetry.call import client_request_id


class EchoRequestId:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = given
            await send(message)

        given = client_request_id(Headers(scope=scope))
        await self._app(scope, receive, send_with_id if given else send)
