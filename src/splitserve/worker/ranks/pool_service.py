"""What another rank does with its pool for the first, beside its steps."""

import asyncio
import contextlib
import logging
import threading
import uuid
from collections.abc import Callable
from multiprocessing.connection import Connection

import psutil
import torch

from splitserve.config import Config
from splitserve.core.errors import SplitserveError, WorkerError
from splitserve.kv_transfer.pool_bytes import PoolBytes
from splitserve.kv_transfer.probe import Measured, Prober
from splitserve.kv_transfer.shards import Place
from splitserve.kv_transfer.transport import TransferError
from splitserve.rpc.channels import Channels
from splitserve.rpc.network import join_address
from splitserve.v1.transfer_pb2 import PoolEndpoint, PoolShard
from splitserve.worker.open_pool import open_pool
from splitserve.worker.pool_pages import PoolPages
from splitserve.worker.ranks.link import Status
from splitserve.worker.slot import WorkerSlot

logger = logging.getLogger(__name__)
_PROCESS = psutil.Process()


class PoolService:
    """It lasts as long as the process, which the first rank ends."""

    def __init__(
        self, config: Config, assignment: WorkerSlot, pool: torch.Tensor, place: Place
    ) -> None:
        self.pages = PoolPages(pool)
        self._config, self._assignment, self._pool, self._place = config, assignment, pool, place
        self._bytes = PoolBytes(pool)

    def start(
        self, calls: Connection, reply: Callable[[object], None], on_hang_up: Callable[[], object]
    ) -> None:
        """Answers a `RankLink`'s calls, in whatever order they end."""
        loop = asyncio.new_event_loop()

        async def answer(number: int, method: str, arguments: tuple[object, ...]) -> None:
            try:
                outcome = await getattr(self, method)(*arguments)
            except (SplitserveError, TransferError) as error:
                outcome = error
            except Exception as error:  # it may not survive a pickle
                logger.exception("rank %d of %s", self._place.rank, self._assignment.id)
                outcome = WorkerError(f"its rank {self._place.rank} failed: {error!r}")
            reply((number, outcome))

        def receive() -> None:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    asyncio.run_coroutine_threadsafe(answer(*calls.recv()), loop)
            on_hang_up()

        for job in (loop.run_forever, receive):
            threading.Thread(target=job, name="pool", daemon=True).start()

    async def open(self) -> tuple[PoolShard, Status]:
        config, host, wire = self._config, self._assignment.host, Channels(self._config)
        self._server, port = wire.server(host, 0, "--host")
        where = uuid.uuid4().hex, self._server, join_address(host, port), wire, self._place
        self._opened = open_pool(config, self._assignment, self._pool, *where)
        self._transport = await self._opened.__aenter__()
        self._prober = Prober(self._transport, self._pool)
        await self._server.start()
        return self._transport.endpoint.shards[0], await self.status()

    async def status(self) -> Status:
        transport, resident_bytes = self._transport, _PROCESS.memory_info().rss
        lanes = transport.peer_lanes()
        return Status(transport.describe(), lanes, resident_bytes, self.pages.resident_bytes)

    async def read(self, source: PoolEndpoint, remote: list[int], local: list[int]) -> Status:
        await self._transport.read(source, remote, local)
        return await self.status()

    async def probe(self, source: PoolEndpoint, blocks: int) -> Measured:
        return await self._prober.measure(source, blocks)

    async def get(self, block: int) -> bytes:
        return bytes(await asyncio.to_thread(self._bytes.get, block))

    async def put(self, block: int, data: bytes) -> None:
        await asyncio.to_thread(self._bytes.put, block, memoryview(data))
