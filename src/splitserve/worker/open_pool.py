"""Opens one rank's pool to peers, once real bytes have moved."""

import asyncio
import copy
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
import torch

from splitserve.config import Config
from splitserve.core.cache_layout import CacheGroup
from splitserve.core.check import Check
from splitserve.core.errors import StartupError
from splitserve.kv_transfer.grpc_transport import GrpcTransport
from splitserve.kv_transfer.pool_bytes import PoolBytes
from splitserve.kv_transfer.shards import Place
from splitserve.kv_transfer.transport import TransferError, Transport
from splitserve.kv_transfer.ucx import UcxTransport
from splitserve.kv_transfer.ucx_log import STAGED
from splitserve.kv_transfer.ucx_setup import RDMA_LANES, require_gpudirect
from splitserve.rpc.channels import Channels
from splitserve.rpc.network import is_loopback, join_address
from splitserve.v1.transfer_pb2 import PoolEndpoint
from splitserve.v1.transfer_pb2_grpc import add_BlockSourceServicer_to_server
from splitserve.worker.machine_checks import enforce, rdma_ports, ucx_allows
from splitserve.worker.slot import WorkerSlot

logger = logging.getLogger(__name__)
_READ_TIMEOUT_S = 30  # not peer_timeout_s: other workers may be warming up on the same cores
GPUDIRECT_ADVICE = "load nvidia-peermem, or use NVIDIA's open kernel modules on Linux 5.12+"


@asynccontextmanager
async def open_pool(
    config: Config,
    slot: WorkerSlot,
    pool: torch.Tensor,
    boot_id: str,
    server: grpc.aio.Server,
    address: str,
    channels: Channels,
) -> AsyncIterator[Transport]:
    """The gRPC transport joins `server`, which is at `address` and has not started."""
    if is_loopback(slot.host):
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
    if _needs_gpudirect(config, pool):
        require_gpudirect()
    place = Place(slot.rank, slot.ranks)
    transport = _start_ucx(config, pool, boot_id, place)
    if not transport:
        transport = GrpcTransport(pool, boot_id, address, channels, config.peer_timeout_s, place)
        add_BlockSourceServicer_to_server(transport, server)
    try:
        await _check_transport(config, slot, transport, pool, channels)
        yield transport
    finally:
        await transport.close()


def _needs_gpudirect(config: Config, pool: torch.Tensor) -> bool:
    return config.require_rdma and pool.is_cuda


def _start_ucx(config: Config, pool: torch.Tensor, boot_id: str, place: Place) -> Transport | None:
    """None where gRPC is to be used instead."""
    if config.transport == "grpc":
        return None
    try:
        return UcxTransport(pool, boot_id, place)
    except ImportError as error:
        if config.transport == "ucx" or config.require_rdma:
            need = "require_rdma is set" if config.require_rdma else "transport is ucx"
            raise StartupError(f"{need}, but NIXL does not load: {error}") from error
        logger.warning("NIXL does not load (%s), so KV blocks move over gRPC", error)
        return None
    except Exception as error:
        raise StartupError(
            f"UCX cannot start ({error}): check the UCX_* variables, or set --transport grpc"
        ) from error


async def _check_transport(
    config: Config, slot: WorkerSlot, transport: Transport, pool: torch.Tensor, channels: Channels
) -> None:
    """Moves a block of noise within the pool, which nothing else may be using yet."""
    blocks = PoolBytes(pool)
    source = min(1, blocks.blocks - 1)
    whole = CacheGroup(part_bytes=blocks.block_bytes)
    spans = blocks.spans([0, source], 2 * blocks.block_bytes)
    before = blocks.get(spans)
    noise = memoryview(os.urandom(blocks.block_bytes))
    blocks.put(spans[1:], noise)
    try:
        async with _own_pool(transport, slot.host, channels) as endpoint:
            await asyncio.wait_for(transport.read(whole, endpoint, [source], [0]), _READ_TIMEOUT_S)
        if blocks.get(spans[:1]) != noise:
            raise TransferError("other bytes arrived")
    except (TransferError, TimeoutError) as error:
        advice = "check --host, --transport and the UCX_* variables"
        if _needs_gpudirect(config, pool):
            advice = f"require_rdma on a GPU needs GPUDirect RDMA: {GPUDIRECT_ADVICE}; {advice}"
        raise StartupError(
            f"{transport.describe()} cannot read this worker's own pool "
            f"({str(error) or 'timed out'}): {advice}"
        ) from error
    blocks.put(spans, before)
    if not is_loopback(slot.host):  # `up` keeps its progress lines clean
        logger.info("%s: read its own pool over %s", slot.id, transport.describe())
    checks = check_lanes_known(transport, config.require_rdma)
    if pool.is_cuda:
        checks += check_gpudirect(transport.describe(), config.require_rdma)
    enforce(slot.id, checks)


def check_gpudirect(own_read: str, require_rdma: bool) -> list[Check]:
    """Judges how a pool on a GPU was read by its own worker. Empty if all is well, or unknown."""
    lane = own_read.partition("/")[2]
    if not lane or lane in RDMA_LANES or not (require_rdma or lane.endswith(STAGED)):
        return []
    problem = f"the GPU's memory is read over {own_read}, not by GPUDirect RDMA: {GPUDIRECT_ADVICE}"
    return [Check("gpudirect", "fail" if require_rdma else "warn", problem)]


def check_lanes_known(transport: Transport, require_rdma: bool) -> list[Check]:
    """Empty unless a fall from RDMA to TCP could pass unseen."""
    matters = (require_rdma or rdma_ports()) and ucx_allows("UCX_TLS", {"tcp"})
    if not matters or transport.peer_lanes() is not None:
        return []
    problem = (
        "UCX's log does not reach the worker, so a fall to TCP would pass unseen: "
        "unset UCX_LOG_LEVEL, UCX_LOG_FILE and UCX_PROTO_INFO, or set UCX_TLS=^tcp"
    )
    return [Check("lanes", "fail" if require_rdma else "warn", problem)]


@asynccontextmanager
async def _own_pool(
    transport: Transport, host: str, channels: Channels
) -> AsyncIterator[PoolEndpoint]:
    if not isinstance(transport, GrpcTransport):
        yield transport.endpoint
        return
    server, port = channels.server(host, 0, "--port")  # the worker's own would let requests in
    add_BlockSourceServicer_to_server(transport, server)
    await server.start()
    try:
        endpoint = copy.deepcopy(transport.endpoint)
        endpoint.shards[0].grpc_address = join_address(host, port)
        yield endpoint
    finally:
        await transport.close()  # drops the channel, and leaves the transport usable
        await server.stop(None)
