"""Notices when a worker's reads fall from RDMA to TCP."""

import asyncio
import logging

from splitserve.core.errors import StartupError
from splitserve.kv_transfer.probe import Measured, Prober
from splitserve.v1.transfer_pb2 import PoolEndpoint
from splitserve.worker.machine_checks import rdma_ports
from splitserve.worker.status import WorkerStatus

logger = logging.getLogger(__name__)


class LaneWatch:
    def __init__(self, worker: WorkerStatus, prober: Prober, require_rdma: bool) -> None:
        self._worker = worker
        self._prober = prober
        self._require_rdma = require_rdma
        self._watching = require_rdma or bool(rdma_ports())
        self._probed: set[str] = set()

    def note_read(self, source: PoolEndpoint) -> None:
        if not self._watching:
            return
        lanes = self._worker.transfers.transport.peer_lanes() or set()
        if "tcp" not in lanes:
            return
        if lanes == {"tcp"}:
            self._note_tcp()
        elif source.boot_id not in self._probed:
            # The TCP lane may belong to another peer, even to one that only reads from here.
            self._probed.add(source.boot_id)
            probe = self._prober.measure(source, 1)
            probe.add_done_callback(lambda _: self._note_probe(source.boot_id, probe))

    def _note_probe(self, boot_id: str, probe: asyncio.Future[Measured]) -> None:
        if probe.cancelled():
            return
        if error := probe.exception():
            logger.warning("%s cannot tell a peer's lane: %s", self._worker.info.id, error)
            self._probed.remove(boot_id)
        elif self._watching and "tcp" in (probe.result().lanes or ()):  # on any rank
            self._note_tcp()

    def _note_tcp(self) -> None:
        worker = self._worker
        self._watching = False
        worker.transfers.counters["transport_degraded"] = 1
        found = f"{worker.info.id} read KV blocks over TCP"
        advice = "`splitserve doctor` shows from which peers, and checks their machines"
        if not self._require_rdma:
            logger.warning("%s, although its machine has RDMA devices: %s", found, advice)
        elif not worker.fatal.done():
            worker.fatal.set_exception(StartupError(f"require_rdma is set, but {found}: {advice}"))
