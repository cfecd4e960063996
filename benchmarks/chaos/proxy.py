"""A connection that can be cut from outside, with no privileges and no change to the machine."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from splitserve.core.tasks import first_to_end
from splitserve.rpc.network import split_address

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Callers = Callable[[int], bool]  # given the port that a connection comes from
_READ_BYTES = 1 << 16
_NO_LINGER = struct.pack("ii", 1, 0)  # closing then sends a reset


class Proxy:
    """Passes bytes between its callers and one server, except during a cut."""

    def __init__(self, connect: Callable[[], Awaitable[Streams]]) -> None:
        self.address = ""
        self.cut_connections = 0  # how often a cut has held bytes back, or reset a connection
        self._connect = connect
        self._server: asyncio.Server | None = None
        self._callers: dict[asyncio.Task[None], int] = {}
        self._holds: dict[asyncio.Event, Callers] = {}  # each event is set as its cut heals
        self._resets = 0

    @classmethod
    async def to_port(cls, address: str) -> "Proxy":
        proxy = cls(lambda: asyncio.open_connection(*split_address(address)))
        proxy._server = await asyncio.start_server(proxy._accept, "127.0.0.1", 0)
        proxy.address = f"127.0.0.1:{proxy._server.sockets[0].getsockname()[1]}"
        return proxy

    @classmethod
    async def to_socket(cls, target: Path, own: Path) -> "Proxy":
        proxy = cls(lambda: asyncio.open_unix_connection(target))
        proxy._server = await asyncio.start_unix_server(proxy._accept, own)
        proxy.address = str(own)
        return proxy

    @contextlib.contextmanager
    def holding(self, callers: Callers = lambda _: True) -> Iterator[None]:
        """As when packets are dropped: nothing passes either way, and all of it arrives later."""
        self._holds[healed := asyncio.Event()] = callers
        try:
            yield
        finally:
            del self._holds[healed]
            healed.set()

    @contextlib.contextmanager
    def resetting(self) -> Iterator[None]:
        """As when a firewall rejects: every connection breaks, and so does each new one."""
        self._resets += 1
        self.cut_connections += len(self._callers)
        for task in self._callers:
            task.cancel()
        try:
            yield
        finally:
            self._resets -= 1

    async def close(self) -> None:
        assert self._server
        self._server.close()
        with self.resetting():
            await asyncio.gather(*self._callers, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._resets:
            return _reset(writer)
        peer = writer.get_extra_info("peername")
        port = peer[1] if isinstance(peer, tuple) else 0
        task = asyncio.create_task(self._carry(reader, writer, port))
        self._callers[task] = port
        task.add_done_callback(self._callers.pop)
        task.add_done_callback(lambda _: _reset(writer) if task.cancelled() else writer.close())

    async def _carry(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, port: int
    ) -> None:
        with contextlib.suppress(OSError):
            await self._pass(port)
            far_reader, far_writer = await self._connect()
            with contextlib.closing(far_writer):
                await first_to_end(
                    self._copy(reader, far_writer, port), self._copy(far_reader, writer, port)
                )

    async def _copy(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, port: int
    ) -> None:
        """A cut hides the end of a connection too."""
        with contextlib.suppress(OSError):
            while data := await reader.read(_READ_BYTES):
                await self._pass(port)
                if writer.is_closing():
                    break
                writer.write(data)
                await writer.drain()
        await self._pass(port)

    async def _pass(self, port: int) -> None:
        while healed := next((e for e, callers in self._holds.items() if callers(port)), None):
            self.cut_connections += 1
            await healed.wait()


def _reset(writer: asyncio.StreamWriter) -> None:
    if not writer.is_closing():
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
    writer.transport.abort()
