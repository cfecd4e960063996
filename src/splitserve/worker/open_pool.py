"""Opens one rank's pool to peers, once real bytes have moved."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
import torch

from splitserve.config import Config
from splitserve.core.errors import StartupError
from splitserve.kv_transfer.grpc_transport import GrpcTransport
from splitserve.kv_transfer.shards import FIRST, Place
from splitserve.kv_transfer.transport import Transport
from splitserve.kv_transfer.ucx import UcxTransport
from splitserve.rpc.channels import Channels
from splitserve.rpc.network import is_loopback
from splitserve.v1.transfer_pb2_grpc import add_BlockSourceServicer_to_server
from splitserve.worker.preflight import check_transport
from splitserve.worker.slot import WorkerSlot

logger = logging.getLogger(__name__)


@asynccontextmanager
async def open_pool(
    config: Config,
    assignment: WorkerSlot,
    pool: torch.Tensor,
    boot_id: str,
    server: grpc.aio.Server,
    address: str,
    wire: Channels,
    place: Place = FIRST,
) -> AsyncIterator[Transport]:
    """The gRPC transport joins `server`, which is at `address` and has not started."""
    if is_loopback(assignment.host):
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
    transport = _transport(config, pool, boot_id, server, address, wire, place)
    try:
        await check_transport(config, assignment, transport, pool, wire)
        yield transport
    finally:
        await transport.close()


def _transport(
    config: Config,
    pool: torch.Tensor,
    boot_id: str,
    server: grpc.aio.Server,
    address: str,
    wire: Channels,
    place: Place,
) -> Transport:
    if config.transport != "grpc":
        try:
            return UcxTransport(pool, boot_id, place)
        except ImportError as error:
            if config.transport == "ucx" or config.require_rdma:
                need = "require_rdma is set" if config.require_rdma else "transport is ucx"
                raise StartupError(f"{need}, but NIXL does not load: {error}") from error
            logger.warning("NIXL does not load (%s), so KV blocks move over gRPC", error)
        except Exception as error:
            raise StartupError(
                f"UCX cannot start ({error}): check the UCX_* variables, or set --transport grpc"
            ) from error
    transport = GrpcTransport(pool, boot_id, address, wire, config.peer_timeout_s, place)
    add_BlockSourceServicer_to_server(transport, server)
    return transport
