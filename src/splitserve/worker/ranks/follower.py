"""A rank other than the first: it loads its shard, and runs the steps that it is told."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import threading
import uuid
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Client, Connection
from pathlib import Path

import psutil
import torch

from splitserve.config import Config
from splitserve.core.cache_layout import CacheGroup
from splitserve.core.errors import SplitserveError, WorkerError
from splitserve.core.garbage import collect_seldom
from splitserve.engine.batch import Batch, greedy_sampling
from splitserve.engine.runner import RunnerOptions
from splitserve.kv_transfer.pool_bytes import PoolBytes, Span
from splitserve.kv_transfer.probe import Measured, Prober
from splitserve.kv_transfer.transport import TransferError
from splitserve.models.description import describe
from splitserve.rpc.channels import Channels
from splitserve.rpc.network import join_address
from splitserve.v1.transfer_pb2 import PoolEndpoint, PoolShard
from splitserve.worker.cores import pin_rank
from splitserve.worker.devices import load_runner, memory_explained
from splitserve.worker.open_pool import open_pool
from splitserve.worker.pool_pages import PoolPages
from splitserve.worker.ranks.connection import RankStatus
from splitserve.worker.ranks.group import join, socket_path
from splitserve.worker.slot import WorkerSlot

logger = logging.getLogger(__name__)
_PROCESS = psutil.Process()


def serve_rank(config: Config, slot: WorkerSlot) -> None:
    """Until the first rank has gone, or this one fails. The process must end when it does."""
    collect_seldom()
    pin_rank(slot.cores, slot.ranks, slot.rank)
    steps, calls = (Client(socket_path(slot), "AF_UNIX") for _ in range(2))
    follower = _Follower(config.for_pool(slot.pool), slot, steps, calls)
    try:
        with memory_explained():
            follower.run()
    except (EOFError, ConnectionError):
        pass
    except SplitserveError as error:
        follower.reply((None, str(error)))
    except Exception as error:
        if _has_peer_gone(steps):  # and took a sum with it
            return
        follower.reply((None, f"{type(error).__name__}: {error}"))
        raise


def _has_peer_gone(steps: Connection) -> bool:
    """If any rank was lost, the first ends this one within the wait, and names the right one."""
    try:
        while steps.poll(0.5):
            steps.recv_bytes()
    except (EOFError, OSError):
        return True
    return False


class _Follower:
    """`RankedRunner` names the methods to call, and hears from all but `launch`."""

    def __init__(
        self, config: Config, slot: WorkerSlot, steps: Connection, calls: Connection
    ) -> None:
        self._config = config
        self._slot = slot
        self._steps = steps
        self._calls = calls
        self._launched: deque[tuple[Callable[[], object], int]] = deque()
        self._replying = threading.Lock()

    def run(self) -> None:
        self._device = self._steps.recv()
        self._ranks, self._abort = join(self._slot, self._device)
        while True:
            method, arguments = self._steps.recv()
            getattr(self, method)(*arguments)

    def reply(self, message: object) -> None:
        with self._replying, contextlib.suppress(OSError):
            self._calls.send(message)

    def load(self, folder: Path, options: RunnerOptions) -> None:
        torch.set_num_threads(options.threads)
        spec = describe(folder, self._config.quantization, self._config.model_impl)
        options = dataclasses.replace(options, ranks=self._ranks)
        self._runner, _ = load_runner(folder, spec, options, self._device)
        self._steps.send(None)

    def spare_bytes(self) -> None:
        self._steps.send(self._runner.spare_bytes())

    def allocate_pool(self, blocks: int) -> None:
        pool = self._runner.allocate_pool(blocks)
        self._service = PoolService(self._config, self._slot, pool)
        self._service.start(self._calls, self.reply, self._abort)
        gc.freeze()  # or each full collection walks all that was imported, stalling every rank
        self._steps.send(None)

    def launch(self, batch: Batch) -> None:
        self._runner.launch(batch)
        touched_blocks = int(batch.block_tables.max(initial=0)) + 1
        self._launched.append((self._runner.sample(greedy_sampling(0)), touched_blocks))

    def finish(self) -> None:
        wait, touched_blocks = self._launched.popleft()
        wait()
        self._steps.send(None)
        self._service.pages.advance(touched_blocks)


class PoolService:
    """What this rank does with its pool for the first. It lasts as long as the process."""

    def __init__(self, config: Config, slot: WorkerSlot, pool: torch.Tensor) -> None:
        self.pages = PoolPages(pool)
        self._config = config
        self._slot = slot
        self._pool = pool
        self._bytes = PoolBytes(pool)

    def start(
        self, calls: Connection, reply: Callable[[object], None], on_hang_up: Callable[[], object]
    ) -> None:
        """Answers a `RankConnection`'s calls, in whatever order they end."""
        loop = asyncio.new_event_loop()

        async def answer(number: int, method: str, arguments: tuple[object, ...]) -> None:
            try:
                outcome = await getattr(self, method)(*arguments)
            except (SplitserveError, TransferError) as error:
                outcome = error
            except Exception as error:  # it may not survive a pickle
                logger.exception("rank %d of %s", self._slot.rank, self._slot.id)
                outcome = WorkerError(f"its rank {self._slot.rank} failed: {error!r}")
            reply((number, outcome))

        def receive() -> None:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    asyncio.run_coroutine_threadsafe(answer(*calls.recv()), loop)
            on_hang_up()

        for job in (loop.run_forever, receive):
            threading.Thread(target=job, name="pool", daemon=True).start()

    async def open(self, probed: CacheGroup) -> tuple[PoolShard, RankStatus]:
        config, host, channels = self._config, self._slot.host, Channels(self._config)
        self._server, port = channels.server(host, 0, "--host")
        boot_id, address = uuid.uuid4().hex, join_address(host, port)
        self._opened = open_pool(
            config, self._slot, self._pool, boot_id, self._server, address, channels
        )
        self._transport = await self._opened.__aenter__()
        self._prober = Prober(self._transport, self._pool, probed)
        await self._server.start()
        return self._transport.endpoint.shards[0], await self.status()

    async def status(self) -> RankStatus:
        transport, resident_bytes = self._transport, _PROCESS.memory_info().rss
        lanes = transport.peer_lanes()
        return RankStatus(transport.describe(), lanes, resident_bytes, self.pages.resident_bytes)

    async def read(
        self, group: CacheGroup, source: PoolEndpoint, remote: list[int], local: list[int]
    ) -> RankStatus:
        await self._transport.read(group, source, remote, local)
        return await self.status()

    async def probe(self, source: PoolEndpoint, blocks: int) -> Measured:
        return await self._prober.measure(source, blocks)

    async def get(self, spans: list[Span]) -> bytes:
        return bytes(await asyncio.to_thread(self._bytes.get, spans))

    async def put(self, spans: list[Span], data: bytes) -> None:
        await asyncio.to_thread(self._bytes.put, spans, data)
