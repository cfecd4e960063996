"""Ends old client connections, so that a load balancer can spread them over new routers."""

import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_AGE_S = 300.0


class CloseOldConnections:
    """An HTTP connection that was in use in one period gets its last reply in the next."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._period_ends_s = 0.0
        self._young: set[object] = set()
        self._old: set[object] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_last(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            await send(message)

        if (now_s := time.monotonic()) >= self._period_ends_s:
            self._old, self._young, self._period_ends_s = self._young, set(), now_s + MAX_AGE_S
        is_old = (client := scope.get("client")) in self._old
        (self._old.remove if is_old else self._young.add)(client)
        await self._app(scope, receive, send_last if is_old else send)
