"""The store's own connections to Redis, so that a large record never delays a prefix look-up."""

import asyncio
import contextlib
from typing import Any

from redis import ConnectionError as RedisConnectionError
from redis.asyncio.connection import AbstractConnection

from splitserve.core.errors import UnavailableError
from splitserve.kv_transfer.directory.connection import Outages, connection_to

_DEADLINE_S = 2.0
_CONNECTIONS = 8


class Connections:
    """For commands that may be sent twice."""

    def __init__(self, url: str) -> None:
        self._all = [connection_to(url) for _ in range(_CONNECTIONS)]
        self._idle = asyncio.LifoQueue[AbstractConnection]()
        for connection in self._all:
            self._idle.put_nowait(connection)
        self._outages = Outages(self._all[0], "responses are neither stored nor read")
        self._probe: asyncio.Task[None] | None = None

    async def ask(self, *command: str | bytes | int) -> Any:
        """Once Redis has been late, calls fail at once until it answers again."""
        if not self._is_silent:
            try:
                return await self._ask(command)
            except Exception as error:  # whatever answers there may not speak Redis's protocol
                self._outages.note(error)
                if isinstance(error, TimeoutError) and not self._is_silent:
                    self._probe = asyncio.create_task(self._wait_out_silence())
        raise UnavailableError("the Redis that stores responses cannot be used now; try again")

    async def close(self) -> None:
        if self._probe:
            self._probe.cancel()
            await asyncio.wait([self._probe])
        for connection in self._all:
            await connection.disconnect(nowait=True)

    @property
    def _is_silent(self) -> bool:
        return bool(self._probe and not self._probe.done())

    async def _wait_out_silence(self) -> None:
        while True:
            try:
                await self._ask(("PING",))
            except TimeoutError:
                continue
            except Exception as error:
                self._outages.note(error)
            return

    async def _ask(self, command: tuple[str | bytes | int, ...]) -> Any:
        async with asyncio.timeout(_DEADLINE_S):
            connection = await self._idle.get()
            try:
                if connection.is_connected:  # Redis and proxies close idle connections
                    with contextlib.suppress(RedisConnectionError):
                        return await _exchange(connection, command)
                await connection.connect()  # type: ignore[no-untyped-call]
                return await _exchange(connection, command)
            except BaseException:
                await connection.disconnect(nowait=True)
                raise
            finally:
                self._idle.put_nowait(connection)


async def _exchange(connection: AbstractConnection, command: tuple[str | bytes | int, ...]) -> Any:
    await connection.send_command(*command)
    return await connection.read_response()
