"""One-sided reads from pool to pool over UCX, through NIXL."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch

from splitserve.core.cache_layout import CacheGroup
from splitserve.kv_transfer.connections import Connections
from splitserve.kv_transfer.shards import ONLY, Offsets, Place, ShardRead, plan_read
from splitserve.kv_transfer.transport import TransferError, all_ended
from splitserve.kv_transfer.ucx_log import process_log
from splitserve.kv_transfer.ucx_setup import default_settings, load_nixl
from splitserve.v1.transfer_pb2 import PoolEndpoint, UcxEndpoint

Result = TypeVar("Result")
# How long the progress thread sleeps when no event wakes it. NIXL's Python wrapper fixes this
# at 0, which spins a whole core, so the bindings under it are used instead.
_PROGRESS_DELAY_US = 100_000
_POLL_S = (0.001, 0.05)  # the shortest and longest wait between looks at a pending read


class UcxTransport:
    """Raises ImportError where NIXL is not installed."""

    def __init__(self, pool: torch.Tensor, boot_id: str, place: Place = ONLY) -> None:
        self.on_read: Callable[[PoolEndpoint], None] = lambda _: None
        self._log = process_log()
        self._pool, self._place = pool, place
        self._local = UcxEndpoint(base_address=pool.data_ptr(), gpu_index=pool.device.index)
        # The agent takes no lock, and a read on one host copies inside the call that posts it.
        self._thread = ThreadPoolExecutor(1, "ucx")
        self._peers: Connections[asyncio.Future[bytes]] = Connections(self._disconnect)
        with self._log.loading():
            self._thread.submit(self._start_agent, boot_id).result()
        self._shard = place.shard(boot_id, pool[0].nbytes, ucx=self._local)
        self.endpoint = PoolEndpoint(boot_id=boot_id, shards=[self._shard])

    def describe(self) -> str:
        own, with_peers = self._log.lanes(self.endpoint.boot_id)
        return "/".join(["ucx", *(own + with_peers)[-1:]])

    def peer_lanes(self) -> set[str] | None:
        own, with_peers = self._log.lanes(self.endpoint.boot_id)
        return set(with_peers) if own or with_peers else None

    @contextlib.asynccontextmanager
    async def twin(self, pool: torch.Tensor) -> AsyncIterator["UcxTransport"]:
        twin = await asyncio.to_thread(UcxTransport, pool, uuid.uuid4().hex, self._place)
        try:
            yield twin
        finally:
            await twin._peers.close()
            # Its threads, sockets and pinned memory must not wait for the garbage collector.
            await twin._call(twin._stop_agent)
            await twin.close()
            self._log.forget(twin.endpoint.boot_id)

    async def read(
        self,
        group: CacheGroup,
        source: PoolEndpoint,
        remote_blocks: Sequence[int],
        local_blocks: Sequence[int],
    ) -> None:
        pieces = plan_read(group, self._shard, source, remote_blocks, local_blocks)
        await all_ended(*map(self._read_piece, pieces))
        self.on_read(source)

    async def close(self) -> None:
        await self._peers.close()
        self._thread.shutdown(wait=False)

    async def _read_piece(self, piece: ShardRead) -> None:
        source = piece.source
        if not source.HasField("ucx"):
            raise TransferError("the peer's transport is grpc, and this worker's is ucx")

        def connect() -> asyncio.Future[bytes]:
            return self._call(self._agent.loadRemoteMD, source.ucx.agent_metadata)

        local = self._descriptors(self._local, piece.local, piece.lengths)
        remote = self._descriptors(source.ucx, piece.remote, piece.lengths)
        try:
            if source.boot_id == self.endpoint.boot_id:  # an agent knows itself by its name
                return await self._read(local, remote, source.boot_id.encode())
            async with self._peers.use(source.boot_id, connect) as peer:
                await self._read(local, remote, await peer)
        except Exception as error:  # NIXL's errors have no base class of their own
            raise TransferError(f"UCX read failed: {error}") from error

    async def _read(self, local: Any, remote: Any, peer: bytes) -> None:
        began_s = time.monotonic()

        def post() -> Any:  # on one host this is the whole read, for one change of thread
            read = self._agent.createXferReq(
                self._nixl.NIXL_READ, local, remote, peer, "", self._backends
            )
            return self._pending(read, lambda handle: self._agent.postXferReq(handle, ""))

        handle = await self._call(post)
        while handle is not None:
            waited_s = time.monotonic() - began_s
            await asyncio.sleep(min(max(waited_s / 20, _POLL_S[0]), _POLL_S[1]))
            handle = await self._call(self._pending, handle, self._agent.getXferStatus)

    def _pending(self, handle: Any, advance: Callable[[Any], Any]) -> Any:
        """The handle while its read goes on. Once that has ended, it is released."""
        status = None
        try:
            status = advance(handle)
        finally:
            if status != self._nixl.NIXL_IN_PROG:
                self._agent.releaseXferReq(handle)
        if status not in (self._nixl.NIXL_IN_PROG, self._nixl.NIXL_SUCCESS):
            raise TransferError(status.name)
        return handle if status == self._nixl.NIXL_IN_PROG else None

    async def _disconnect(self, peer: asyncio.Future[bytes]) -> None:
        with contextlib.suppress(Exception):  # NIXL forgets a dead peer by itself
            await self._call(self._agent.invalidateRemoteMD, await peer)

    def _start_agent(self, boot_id: str) -> None:
        self._nixl = load_nixl()
        if self._pool.is_cuda:
            torch.cuda.set_device(self._pool.device)  # UCX looks for the thread's context
        options = self._nixl.nixlAgentConfig()
        options.useProgThread = True
        options.pthrDelay = _PROGRESS_DELAY_US
        options.useListenThread = False
        self._agent = self._nixl.nixlAgent(boot_id, options)
        settings = default_settings(self._pool.is_cuda) | self._log.settings
        engine_config = ",".join(f"{name}={value}" for name, value in settings.items())
        self._backends = [self._agent.createBackend("UCX", {"engine_config": engine_config})]
        region = (self._local.base_address, self._pool.nbytes, self._local.gpu_index, "")
        regions = self._nixl.nixlRegDList(self._segment(self._local), [region])
        self._agent.registerMem(regions, self._backends)
        self._local.agent_metadata = self._agent.getLocalMD()

    def _stop_agent(self) -> None:
        del self._agent, self._pool  # in this order, since the agent may write to the pool

    def _descriptors(self, pool: UcxEndpoint, offsets: Offsets, lengths: Offsets) -> Any:
        rows = np.empty((len(offsets), 3), np.uint64)
        rows[:, 0], rows[:, 1], rows[:, 2] = offsets + pool.base_address, lengths, pool.gpu_index
        return self._nixl.nixlXferDList(self._segment(pool), rows)

    def _segment(self, pool: UcxEndpoint) -> Any:
        return self._nixl.VRAM_SEG if pool.HasField("gpu_index") else self._nixl.DRAM_SEG

    def _call(self, function: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
