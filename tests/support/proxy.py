"""A connection that can be cut from outside, with no privileges and no change to the machine."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Iterator

from splitserve.core.tasks import first_to_end
from splitserve.rpc.network import split_address

_READ_BYTES = 1 << 16
_NO_LINGER = struct.pack("ii", 1, 0)  # closing then sends a reset


class Proxy:
    """Passes bytes between its callers and one server, except during a cut."""

    def __init__(self, target: str) -> None:
        self.address = ""
        self.target = target  # of new connections
        self._server: asyncio.Server | None = None
        self._callers: set[asyncio.Task[None]] = set()
        self._holds: set[asyncio.Event] = set()  # each event is set as its cut heals
        self._resets = 0

    @classmethod
    async def to_port(cls, address: str) -> "Proxy":
        proxy = cls(address)
        proxy._server = await asyncio.start_server(proxy._accept, "127.0.0.1", 0)
        proxy.address = f"127.0.0.1:{proxy._server.sockets[0].getsockname()[1]}"
        return proxy

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """As when packets are dropped: nothing passes either way, and all of it arrives later."""
        self._holds.add(healed := asyncio.Event())
        try:
            yield
        finally:
            self._holds.remove(healed)
            healed.set()

    @contextlib.contextmanager
    def resetting(self) -> Iterator[None]:
        """As when a firewall rejects: every connection breaks, and so does each new one."""
        self._resets += 1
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
        task = asyncio.create_task(self._carry(reader, writer))
        self._callers.add(task)
        task.add_done_callback(self._callers.remove)
        task.add_done_callback(lambda _: _reset(writer) if task.cancelled() else writer.close())

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            await self._pass()
            far_reader, far_writer = await asyncio.open_connection(*split_address(self.target))
            with contextlib.closing(far_writer):
                await first_to_end(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A cut hides the end of a connection too."""
        with contextlib.suppress(OSError):
            while data := await reader.read(_READ_BYTES):
                await self._pass()
                if writer.is_closing():
                    break
                writer.write(data)
                await writer.drain()
        await self._pass()

    async def _pass(self) -> None:
        while healed := next(iter(self._holds), None):
            await healed.wait()


def _reset(writer: asyncio.StreamWriter) -> None:
    if not writer.is_closing():
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
    writer.transport.abort()
