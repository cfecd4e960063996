"""The store that all routers share."""

from collections.abc import Mapping, Sequence
from typing import Any

from splitserve.core.errors import RouterUnavailableError
from splitserve.kv_transfer.redis_client.client import RedisClient, RedisUnavailableError, Script
from splitserve.router.api.responses.store import scripts
from splitserve.router.api.responses.store.layout import PREFIX
from splitserve.router.api.responses.store.port import (
    Found,
    Key,
    Limits,
    Orphan,
    Page,
    Progress,
    Record,
    State,
)

_Argument = str | bytes | int


class RedisStore:
    """It has its own connection, so that a large record never delays a prefix look-up."""

    is_shared = True

    def __init__(self, url: str, limits: Limits, cluster_id: str) -> None:
        self._redis = RedisClient(url, "responses are neither stored nor read", deadline_s=2.0)
        ttl_s, lease_s, *sizes = limits
        self._settings: tuple[_Argument, ...] = (
            round(ttl_s * 1e3),
            round(lease_s * 1e3),
            *map(int, sizes),
            cluster_id,
        )

    async def put(self, key: Key, record: Record, state: State, progress: Progress) -> State:
        after = await self._run(scripts.PUT, *key, state.value, *record, *_flat(progress))
        return State(after.decode())

    async def get(self, key: Key) -> Found:
        return _found(await self._run(scripts.GET, *key))

    async def chain(self, key: Key) -> list[Found]:
        return [*map(_found, await self._run(scripts.CHAIN, *key))]

    async def turns(
        self, tenant: str, response_ids: Sequence[str], with_input: bool
    ) -> list[Found]:
        rows = await self._run(scripts.TURNS, tenant, int(with_input), *response_ids)
        return [*map(_found, rows)]

    async def cancel(self, key: Key) -> Found:
        return _found(await self._run(scripts.CANCEL, *key))

    async def delete(self, key: Key) -> bool:
        return bool(await self._run(scripts.DELETE, *key))

    async def renew(self, running: Mapping[Key, Progress]) -> list[State]:
        parts = (part for key, progress in running.items() for part in (*key, *_flat(progress)))
        return [State(state.decode()) for state in await self._run(scripts.RENEW, *parts)]

    async def read_logs(self, places: Sequence[tuple[Key, int]]) -> list[Page]:
        parts = (part for key, start in places for part in (*key, start))
        rows = await self._run(scripts.READ_LOGS, *parts)
        return [Page(State(state.decode()), length, entries) for state, length, entries in rows]

    async def release(self, key: Key, fence: int) -> None:
        await self._run(scripts.RELEASE, *key, fence)

    async def adopt(self, most: int, *, only_released: bool) -> list[Orphan]:
        return [*map(_orphan, await self._run(scripts.ADOPT, most, int(only_released)))]

    async def close(self) -> None:
        await self._redis.close()

    async def _run(self, script: Script, *arguments: _Argument) -> Any:
        try:
            return await self._redis.run(script, [PREFIX], *self._settings, *arguments)
        except RedisUnavailableError:  # whose words are for the operator
            problem = "the Redis that stores responses cannot be used now; try again"
            raise RouterUnavailableError(problem) from None


def _flat(progress: Progress) -> tuple[_Argument, ...]:
    fence, checkpoint, start, entries = progress
    return (fence, checkpoint, start, len(entries), *entries)


def _found(row: list[bytes]) -> Found:
    response_id, state, content = row
    return Found(response_id.decode(), State(state.decode()), content)


def _orphan(row: list[Any]) -> Orphan:
    tenant, response_id, (parent_id, *content), fence, checkpoint, entries = row
    return Orphan(
        Key(tenant.decode(), response_id.decode()),
        Record(parent_id.decode(), *content),
        Progress(fence, checkpoint, 0, entries),
    )
