"""A worker's part in `splitserve doctor` and `splitserve profile`."""

import asyncio
from typing import Any

import torch

from splitserve.config import Config
from splitserve.core.check import Check, Status
from splitserve.kv_transfer.directory.check import check_redis
from splitserve.kv_transfer.probe import Prober
from splitserve.kv_transfer.transport import TransferError
from splitserve.kv_transfer.ucx_log import STAGED
from splitserve.v1 import doctor_pb2 as pb
from splitserve.v1.doctor_pb2_grpc import DoctorServicer
from splitserve.worker.machine_checks import check_machine, rdma_ports
from splitserve.worker.open_pool import GPUDIRECT_ADVICE, check_lanes_known
from splitserve.worker.status import WorkerStatus

_NO_REDIS = Check("redis", "warn", "none, so routers go by what they remember: set --redis-url")


class DoctorService(DoctorServicer):
    def __init__(
        self, worker: WorkerStatus, config: Config, pool: torch.Tensor, prober: Prober
    ) -> None:
        self._worker = worker
        self._config = config
        self._pool = pool
        self._prober = prober

    async def Examine(self, request: pb.ExamineRequest, context: Any) -> pb.ExamineResponse:
        config, transport = self._config, self._worker.transfers.transport
        checks = [
            *await asyncio.to_thread(check_machine, config, self._pool),
            *check_lanes_known(transport, config.require_rdma),
            await check_redis(config.redis_url) if config.redis_url else _NO_REDIS,
        ]
        return pb.ExamineResponse(
            findings=[pb.Finding(**check._asdict()) for check in checks],
            pool=transport.endpoint,
            pool_blocks=len(self._pool),
        )

    async def Probe(self, request: pb.ProbeRequest, context: Any) -> pb.ProbeResponse:
        try:
            measured = await self._prober.measure(request.source, request.source_blocks)
        except TransferError as error:
            advice = "check that the two reach each other, with one --transport and the same UCX_*"
            return pb.ProbeResponse(finding=_pair("fail", f"{error}: {advice}"))
        bytes_per_s = measured.read_bytes / measured.read_s
        status: Status = "ok"
        detail = (
            f"{measured.transport} at {bytes_per_s / 1e9:.2f} GB/s, "
            f"reading {measured.read_bytes / 2**20:.3g} MiB"
        )
        if measured.lanes is None:
            detail += "; UCX's log does not reach the worker, so the lane is unknown"
        elif "tcp" in measured.lanes and (self._config.require_rdma or rdma_ports()):
            status = "fail" if self._config.require_rdma else "warn"
            detail += "; that is TCP, not RDMA: see both workers' rdma checks, then the fabric"
        elif self._pool.is_cuda and any(lane.endswith(STAGED) for lane in measured.lanes):
            status = "warn"
            detail += f"; that is through host memory, not GPUDirect RDMA: {GPUDIRECT_ADVICE}"
        return pb.ProbeResponse(
            finding=_pair(status, detail), transport=measured.transport, bytes_per_s=bytes_per_s
        )

    async def Recall(self, request: pb.RecallRequest, context: Any) -> pb.RecallResponse:
        worker, device = self._worker, self._pool.device
        threads = torch.get_num_threads() * len(worker.info.rank_pids)
        steps = [step for step in worker.engine.step_log.copy() if step.ended_s > request.after_s]
        cores = f"{threads} CPU {'core' if threads == 1 else 'cores'}"
        return pb.RecallResponse(
            steps=[pb.RecallResponse.Step(figures=step) for step in steps],
            device=device.type,
            device_name=torch.cuda.get_device_name(device) if device.type == "cuda" else cores,
            threads=threads,
            token_bytes=worker.transfers.block_bytes // worker.engine.block_size,
        )


def _pair(status: Status, detail: str) -> pb.Finding:
    return pb.Finding(name="pair", status=status, detail=detail)
