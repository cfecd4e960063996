"""Which node of a Redis Cluster serves a key.

redis-py's cluster client reloads this map inside the command that met a change, where one frozen
node makes the commands for all nodes late. Here no command waits for any map but the first.
"""

import asyncio
import bisect
import random
from collections.abc import Callable

from redis import ResponseError
from redis.asyncio.connection import AbstractConnection
from redis.crc import key_slot
from redis.exceptions import ClusterDownError

from splitserve.core.tasks import restart_on_error
from splitserve.kv_transfer.redis_client.hosts import Address
from splitserve.kv_transfer.redis_client.pipeline import Pipeline

_ANSWER_S = 1.0  # before the next node is asked
_LEAST_PAUSE_S, _MOST_PAUSE_S = 0.25, 2.0  # between two loads of the map


class Cluster:
    def __init__(
        self, seeds: list[Address], connection_to: Callable[[Address], AbstractConnection]
    ) -> None:
        self.first_load = asyncio.get_running_loop().create_future()
        self._seeds = seeds
        self._connection_to = connection_to
        self._failure: Exception = TimeoutError()  # why there is no map
        self._ranges: list[tuple[int, int, Address]] = []  # last slot, first slot, primary
        self._nodes: set[Address] = set()  # replicas too
        self._pipelines: dict[Address, Pipeline] = {}
        self._is_stale = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def primary_of(self, key: bytes) -> Pipeline | Exception:
        slot = key_slot(key)
        at = bisect.bisect_left(self._ranges, (slot,))
        if at < len(self._ranges) and self._ranges[at][1] <= slot:
            return self.node_at(self._ranges[at][2])
        if not self._ranges:
            return self._failure
        return ClusterDownError("some of the cluster's slots have no node")

    def node_at(self, address: Address) -> Pipeline:
        if address not in self._pipelines:
            self._pipelines[address] = Pipeline(self._connection_to(address))
        return self._pipelines[address]

    def reload_soon(self) -> None:
        self._is_stale.set()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self._ranges = []
        await self._drop_former_primaries()

    @restart_on_error
    async def _run(self) -> None:
        pause_s = _LEAST_PAUSE_S
        while True:
            self._is_stale.clear()
            await self._load()
            if not self.first_load.done():
                self.first_load.set_result(None)
            await self._drop_former_primaries()
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _MOST_PAUSE_S)
            if self._ranges and not (self._failed() or self._is_stale.is_set()):
                pause_s = _LEAST_PAUSE_S
                await self._is_stale.wait()

    def _failed(self) -> set[Address]:
        return {address for address, pipeline in self._pipelines.items() if pipeline.failure}

    async def _load(self) -> None:
        """The seeds stay among those asked, since all nodes may come back at new addresses."""
        failed, addresses = self._failed(), self._nodes.union(self._seeds)
        for address in sorted(addresses, key=lambda each: (each in failed, random.random())):
            try:
                await self._load_from(address)
            except Exception as error:  # whatever answers there may not speak Redis's protocol
                self._failure = error
            else:
                return

    async def _load_from(self, address: Address) -> None:
        connection = self._connection_to(address)
        try:
            async with asyncio.timeout(_ANSWER_S):
                await connection.connect()  # type: ignore[no-untyped-call]
                await connection.send_command("CLUSTER", "SLOTS")
                rows = await connection.read_response()
        finally:
            await connection.disconnect(nowait=True)
        if not rows:
            raise ResponseError("the cluster's slots have no nodes yet")
        ranges, nodes = [], set()
        for first, last, *servers in rows:
            # A node that does not know its own address leaves the host empty.
            places = [(host.decode() if host else address[0], port) for host, port, *_ in servers]
            ranges.append((last, first, places[0]))
            nodes.update(places)
        self._ranges, self._nodes = sorted(ranges), nodes
        for *_, primary in ranges:
            self.node_at(primary)

    async def _drop_former_primaries(self) -> None:
        """A node that is receiving its first slot has none yet, but has commands to answer."""
        primaries = {primary for *_, primary in self._ranges}
        for address in self._pipelines.keys() - primaries:
            if not (primaries and self._pipelines[address].is_awaited):
                await self._pipelines.pop(address).close()
