"""Keeps one connection a peer, and drops those that break or fall out of use."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

Connection = TypeVar("Connection")
_IDLE_S = 600  # peers that were replaced are never asked for again


@dataclass
class _Entry(Generic[Connection]):
    connection: Connection
    users: int = 0
    expires_s: float = float("inf")
    broken: bool = False


class Connections(Generic[Connection]):
    def __init__(self, disconnect: Callable[[Connection], Awaitable[object]]) -> None:
        self._disconnect = disconnect
        self._entries: dict[str, _Entry[Connection]] = {}

    @asynccontextmanager
    async def use(
        self, boot_id: str, connect: Callable[[], Connection]
    ) -> AsyncIterator[Connection]:
        if boot_id not in self._entries:
            self._entries[boot_id] = _Entry(connect())
        entry = self._entries[boot_id]
        entry.users += 1
        try:
            yield entry.connection
        except Exception:
            entry.broken = True
            raise
        finally:
            entry.users -= 1
            now_s = time.monotonic()
            entry.expires_s = now_s + _IDLE_S
            await self._drop(lambda e: not e.users and (e.broken or e.expires_s < now_s))

    async def close(self) -> None:
        await self._drop(lambda _: True)

    async def _drop(self, condition: Callable[[_Entry[Connection]], bool]) -> None:
        stale = [key for key, entry in self._entries.items() if condition(entry)]
        for entry in [self._entries.pop(key) for key in stale]:
            await self._disconnect(entry.connection)
