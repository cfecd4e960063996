"""Sends a request's answers over HTTP, as events or as one body."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from splitserve.core.errors import SplitserveError
from splitserve.core.outputs import Chunk
from splitserve.router.api.http.errors import error_body
from splitserve.router.api.openai.replies import DONE, Reply, event
from splitserve.router.api.openai.unstreamed import WholeReply
from splitserve.router.streams.time_slice import TimeSlice

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_WRITE_BYTES = 256 * 1024


class GenerationResponse(Response):
    """Stops generating as soon as the client leaves, whether it streams or not."""

    def __init__(
        self, chunks: AsyncGenerator[Chunk, None], reply: Reply, holds: AsyncExitStack
    ) -> None:
        self._chunks, self._reply, self._holds = chunks, reply, holds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._holds:
            write = self._send_events if self._reply.options.stream else self._send_whole
            work = asyncio.create_task(write(send))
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
        await self._start(send, _STREAM_HEADERS)
        end = DONE
        try:
            async for chunk in self._chunks:
                body = self._reply.events(chunk)
                await send({"type": "http.response.body", "body": body, "more_body": True})
        except SplitserveError as error:
            end = event(error_body(error)) + DONE
        await send({"type": "http.response.body", "body": end})

    async def _send_whole(self, send: Send) -> None:
        whole = WholeReply(self._reply)
        async for chunk in self._chunks:
            whole.add(chunk)
        turn, pieces = TimeSlice(), []
        for piece in whole.pieces():
            pieces.append(piece)
            await turn.pass_if_over()
        length = b"%d" % sum(map(len, pieces))
        await self._start(
            send, [(b"content-type", b"application/json"), (b"content-length", length)]
        )
        body = bytearray()
        for piece in pieces:
            if len(body) >= _WRITE_BYTES:
                await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
                body.clear()
                await turn.pass_if_over()
            body += piece
        await send({"type": "http.response.body", "body": bytes(body)})

    async def _start(self, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        headers = [*headers, (b"x-request-id", self._reply.id.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
