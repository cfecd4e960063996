"""What a worker checks before it is ready."""

import asyncio
import copy
import logging
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import torch

from splitserve.config import Config
from splitserve.core.check import Check
from splitserve.core.errors import StartupError
from splitserve.kv_transfer.grpc_transport import GrpcTransport
from splitserve.kv_transfer.pool_bytes import PoolBytes
from splitserve.kv_transfer.transport import TransferError, Transport
from splitserve.rpc.channels import Channels
from splitserve.rpc.network import is_loopback, join_address
from splitserve.v1.transfer_pb2 import PoolEndpoint
from splitserve.v1.transfer_pb2_grpc import add_BlockSourceServicer_to_server
from splitserve.worker.machine_checks import rdma_ports, ucx_allows
from splitserve.worker.slot import WorkerSlot

logger = logging.getLogger(__name__)
_READ_TIMEOUT_S = 30  # not peer_timeout_s: other workers may be warming up on the same cores


def heed(worker_id: str, checks: Iterable[Check]) -> None:
    """Logs the warnings, and raises with every failure. A loaded worker can fail only on RDMA."""
    failures = []
    for name, status, detail in checks:
        if status == "warn":
            logger.warning("%s: %s: %s", worker_id, name, detail)
        elif status == "fail":
            failures.append(f"{name}: {detail}")
    if failures:
        raise StartupError(f"require_rdma cannot be met. {'; '.join(failures)}")


async def check_transport(
    config: Config, assignment: WorkerSlot, transport: Transport, pool: torch.Tensor, wire: Channels
) -> None:
    """Moves a block of noise within the pool, which nothing else may be using yet."""
    blocks = PoolBytes(pool)
    source = min(1, blocks.blocks - 1)
    before = {block: blocks.get(block) for block in (0, source)}
    noise = memoryview(os.urandom(blocks.block_bytes))
    blocks.put(source, noise)
    try:
        async with _own_pool(transport, assignment.host, wire) as endpoint:
            await asyncio.wait_for(transport.read(endpoint, [source], [0]), _READ_TIMEOUT_S)
        if blocks.get(0) != noise:
            raise TransferError("other bytes arrived")
    except (TransferError, TimeoutError) as error:
        raise StartupError(
            f"{transport.describe()} cannot read this worker's own pool "
            f"({str(error) or 'timed out'}): check --host, --transport and the UCX_* variables"
        ) from error
    for block, content in before.items():
        blocks.put(block, content)
    if not is_loopback(assignment.host):  # `up` keeps its progress lines clean
        logger.info("%s: read its own pool over %s", assignment.id, transport.describe())
    heed(assignment.id, check_lanes_known(transport, config.require_rdma))


def check_lanes_known(transport: Transport, require_rdma: bool) -> list[Check]:
    """Empty unless a fall from RDMA to TCP could pass unseen."""
    matters = (require_rdma or rdma_ports()) and ucx_allows("UCX_TLS", {"tcp"})
    if not matters or transport.peer_lanes() is not None:
        return []
    problem = (
        "UCX's log does not reach the worker, so a fall to TCP would pass unseen: "
        "unset UCX_LOG_LEVEL and UCX_LOG_FILE, or set UCX_TLS=^tcp"
    )
    return [Check("lanes", "fail" if require_rdma else "warn", problem)]


@asynccontextmanager
async def _own_pool(transport: Transport, host: str, wire: Channels) -> AsyncIterator[PoolEndpoint]:
    if not isinstance(transport, GrpcTransport):
        yield transport.endpoint
        return
    server, port = wire.server(host, 0, "--port")  # the worker's own would let requests in
    add_BlockSourceServicer_to_server(transport, server)
    await server.start()
    try:
        endpoint = copy.deepcopy(transport.endpoint)
        endpoint.shards[0].grpc_address = join_address(host, port)
        yield endpoint
    finally:
        await transport.close()  # drops the channel, and leaves the transport usable
        await server.stop(None)
