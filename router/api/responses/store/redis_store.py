"""The store that all routers share."""

from collections.abc import Sequence
from typing import Any

from splitserve.router.api.responses.store import scripts
from splitserve.router.api.responses.store.connections import Connections
from splitserve.router.api.responses.store.port import Found, Key, Limits, Record, State


class RedisStore:
    def __init__(self, url: str, limits: Limits) -> None:
        self._connections = Connections(url)
        ttl_s, silence_s, *sizes = limits
        self._limits = (round(ttl_s * 1e3), round(silence_s * 1e3), *map(int, sizes))

    async def put(self, key: Key, record: Record, state: State) -> State:
        return State((await self._run(scripts.PUT, *key, state.value, *record)).decode())

    async def get(self, key: Key) -> Found:
        return _found(await self._run(scripts.GET, *key))

    async def chain(self, key: Key) -> list[Found]:
        return [*map(_found, await self._run(scripts.CHAIN, *key))]

    async def turns(
        self, tenant: str, response_ids: Sequence[str], with_input: bool
    ) -> list[Found]:
        rows = await self._run(scripts.TURNS, tenant, str(int(with_input)), *response_ids)
        return [*map(_found, rows)]

    async def cancel(self, key: Key) -> Found:
        return _found(await self._run(scripts.CANCEL, *key))

    async def delete(self, key: Key) -> bool:
        return bool(await self._run(scripts.DELETE, *key))

    async def renew(self, keys: Sequence[Key]) -> list[State]:
        states = await self._run(scripts.RENEW, *(part for key in keys for part in key))
        return [State(state.decode()) for state in states]

    async def close(self) -> None:
        await self._connections.close()

    async def _run(self, script: str, *arguments: str | bytes) -> Any:
        return await self._connections.ask("EVAL", script, 0, *self._limits, *arguments)


def _found(row: list[bytes]) -> Found:
    response_id, state, content = row
    return Found(response_id.decode(), State(state.decode()), content)
