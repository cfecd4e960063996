"""Gathers the workers' latest steps, and what else `splitserve profile` needs of them."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

import grpc

from splitserve.core.errors import UnavailableError
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.registry import WorkerRegistry
from splitserve.v1.doctor_pb2 import RecallRequest
from splitserve.v1.doctor_pb2_grpc import DoctorStub

_CALL_S = 10.0


async def gather_steps(
    registry: WorkerRegistry, after_s: Mapping[str, float]
) -> list[dict[str, Any]]:
    connections = [each for each in registry.connections.values() if each.takes_work]
    return await asyncio.gather(
        *(_recall(registry, x, after_s.get(x.info.boot_id, 0)) for x in connections)
    )


async def _recall(
    registry: WorkerRegistry, connection: WorkerConnection, after_s: float
) -> dict[str, Any]:
    info, worker = connection.info, connection.worker
    try:
        async with registry.channels.channel(connection.peer.address) as channel:
            stub: Any = DoctorStub(channel)
            recalled = await stub.Recall(
                RecallRequest(after_s=after_s), timeout=_CALL_S, metadata=registry.channels.metadata
            )
    except grpc.aio.AioRpcError as error:
        raise UnavailableError(f"{info.id} did not answer ({error.code().name.lower()})") from None
    quantization = info.fingerprint["quantization"]
    return {
        "boot_id": info.boot_id,
        "name": recalled.device_name,
        "device": recalled.device,
        "threads": recalled.threads,
        "dtype": info.fingerprint["dtype"],
        "ranks": len(info.rank_pids),
        "quantization": "none" if quantization == "none" else json.loads(quantization)["method"],
        "kv_cache_dtype": info.fingerprint["kv_dtype"],
        "token_bytes": recalled.token_bytes,
        "pool_tokens": worker.total_blocks * worker.block_size,
        "max_model_len": worker.max_model_len,
        "max_num_seqs": worker.max_num_seqs,
        "cost": worker.cost.arguments(),
        "pull_token_ms": worker.pull_block_ms / worker.block_size,
        "transfer_bytes": connection.report.counters.get("transfer_bytes", 0),
        "transfer_s": connection.report.counters.get("transfer_seconds", 0),
        "steps": [list(step.figures) for step in recalled.steps],
    }
