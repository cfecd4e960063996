"""Calls, in both directions, between a router process and its parent."""

import asyncio
import contextlib
import inspect
import itertools
import pickle
import socket
from collections.abc import Callable, Mapping
from typing import Any

Methods = Mapping[str, Callable[..., Any]]
_LENGTH_BYTES = 8


class LinkError(Exception):
    """The other end has gone, is late, or failed."""


class Link:
    """Only those two hold the pair of sockets, so each may unpickle what the other sends."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._ids = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Any]] = {}

    @classmethod
    async def over(cls, end: socket.socket) -> "Link":
        return cls(*await asyncio.open_unix_connection(sock=end))

    def tell(self, method: str, *arguments: object) -> None:
        """A call that has no reply. Such calls take effect in order."""
        self._send(0, method, arguments)

    async def call(self, method: str, timeout_s: float) -> Any:
        if self._writer.is_closing():
            raise LinkError("it has gone")
        call_id = next(self._ids)
        reply = self._replies[call_id] = asyncio.Future()
        self._send(call_id, method, ())
        try:
            result = await asyncio.wait_for(reply, timeout_s)
        except TimeoutError:
            raise LinkError(f"it did not answer in {timeout_s:g} s") from None
        finally:
            del self._replies[call_id]
        if isinstance(result, LinkError):
            raise result
        return result

    async def hear(self) -> Any:
        """The arguments of what the other end tells first, or None if it has gone."""
        message = await self._receive()
        return message and message[2]

    async def serve(self, methods: Methods) -> None:
        """Until the other end closes."""
        answering: set[asyncio.Task[None]] = set()
        try:
            while message := await self._receive():
                call_id, method, content = message
                if not method:
                    self._settle(call_id, content)
                elif call_id:
                    answering.add(
                        task := asyncio.create_task(self._answer(call_id, methods[method]))
                    )
                    task.add_done_callback(answering.discard)
                else:
                    methods[method](*content)
        finally:
            self._writer.close()
            for task in answering:
                task.cancel()
            for call_id in self._replies:
                self._settle(call_id, LinkError("it has gone"))

    async def _answer(self, call_id: int, method: Callable[[], Any]) -> None:
        result: object = LinkError("it failed")
        try:
            made = method()
            result = await made if inspect.isawaitable(made) else made
        finally:
            self._send(call_id, "", result)

    def _settle(self, call_id: int, result: object) -> None:
        if (reply := self._replies.get(call_id)) and not reply.done():
            reply.set_result(result)

    def _send(self, call_id: int, method: str, content: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps((call_id, method, content))
            self._writer.writelines([len(data).to_bytes(_LENGTH_BYTES), data])

    async def _receive(self) -> Any:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            return pickle.loads(await self._reader.readexactly(length))
        return None
