"""Notices when a worker's reads fall from RDMA to TCP."""

import logging

from splitserve.core.errors import StartupError
from splitserve.v1.transfer_pb2 import PoolEndpoint
from splitserve.worker.machine_checks import rdma_ports
from splitserve.worker.status import WorkerStatus

logger = logging.getLogger(__name__)


class LaneWatch:
    def __init__(self, worker: WorkerStatus, require_rdma: bool) -> None:
        self._worker = worker
        self._require_rdma = require_rdma
        self._watching = require_rdma or bool(rdma_ports())

    def note_read(self, _: PoolEndpoint) -> None:
        worker = self._worker
        if not self._watching or "tcp" not in (worker.transfers.transport.peer_lanes() or ()):
            return
        self._watching = False
        worker.transfers.counters["transport_degraded"] = 1
        found = f"{worker.info.id} read KV blocks over TCP"
        advice = "`splitserve doctor` shows from which peers, and checks their machines"
        if not self._require_rdma:
            logger.warning("%s, although its machine has RDMA devices: %s", found, advice)
        elif not worker.fatal.done():
            worker.fatal.set_exception(StartupError(f"require_rdma is set, but {found}: {advice}"))
