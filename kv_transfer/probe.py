"""Times reads of a peer's pool into scratch memory, and learns their lane.

A twin of the transport reads. It cannot write to the worker's pool, and it has no other peer, so
the lane that it reports is this peer's. The bytes are thrown away, so they need no lease.
"""

import asyncio
import time
from dataclasses import dataclass

import torch

from splitserve.core.cache_layout import CacheGroup
from splitserve.kv_transfer.transport import TransferError, Transport
from splitserve.v1.transfer_pb2 import PoolEndpoint

_READ_BYTES = 32 * 2**20
_READS = 2  # the first also maps the scratch memory's pages


@dataclass(frozen=True)
class Measured:
    transport: str
    lanes: set[str] | None
    read_bytes: int
    read_s: float


class Prober:
    def __init__(self, transport: Transport, pool: torch.Tensor, group: CacheGroup) -> None:
        self._transport, self._pool, self._group = transport, pool, group
        self._running: dict[str, asyncio.Task[Measured]] = {}

    def measure(self, source: PoolEndpoint, source_blocks: int) -> asyncio.Future[Measured]:
        """A caller may stop waiting. The read goes on, and later callers for that peer share it."""
        if source.boot_id not in self._running:
            blocks = max(1, min(source_blocks, _READ_BYTES // self._pool[0].nbytes))
            task = asyncio.create_task(self._measure(source, blocks))
            task.add_done_callback(lambda _: self._end(source.boot_id))
            self._running[source.boot_id] = task
        return asyncio.shield(self._running[source.boot_id])

    async def close(self) -> None:
        for task in self._running.values():
            task.cancel()  # safe here: the twin's agent ends before its memory is freed
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    def _end(self, boot_id: str) -> None:
        task = self._running.pop(boot_id)
        if not task.cancelled():
            task.exception()  # nobody may be left to look at it

    def _allocate(self, blocks: int) -> torch.Tensor:
        if self._pool.is_cuda:
            torch.cuda.set_device(self._pool.device)  # a new thread is on GPU 0
        scratch = self._pool.new_empty(blocks, *self._pool.shape[1:])
        if scratch.is_cuda:  # queued kernels may still use what torch hands out again
            torch.cuda.current_stream(scratch.device).synchronize()
        return scratch

    async def _measure(self, source: PoolEndpoint, count: int) -> Measured:
        blocks, times_s = range(count), []
        try:
            scratch = await asyncio.to_thread(self._allocate, count)
            async with self._transport.twin(scratch) as twin:
                await twin.read(self._group, source, [0], [0])  # connects
                for _ in range(_READS):
                    began_s = time.perf_counter()
                    await twin.read(self._group, source, blocks, blocks)
                    times_s.append(time.perf_counter() - began_s)
                read_bytes = count * self._group.rank_bytes(twin.endpoint.shards[0].ranks)
                return Measured(twin.describe(), twin.peer_lanes(), read_bytes, min(times_s))
        except TransferError:
            raise
        except Exception as error:  # NIXL's errors have no base class of their own
            raise TransferError(f"the probe cannot start: {error}") from error
