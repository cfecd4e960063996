"""Learns from UCX's log which transport it chose, since NIXL has no call that tells."""

import ctypes
import functools
import logging
import os
import re
import tempfile

logger = logging.getLogger(__name__)
# An endpoint's lanes are logged as "cfg#1 rma_am(tcp/lo) am(tcp/lo cma/memory)".
_LANE = re.compile(r"[( ](\w+)/[\w:.-]+")
_RDMA = ("rc_mlx5", "dc_mlx5", "rc_verbs", "srd")


class UcxLog:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.environment = {  # for UCX to find as it loads
            "UCX_LOG_LEVEL": "info",
            "UCX_LOG_FILE": f"/proc/self/fd/{self._file.fileno()}",
        }
        if self.environment.keys() & os.environ.keys():  # the operator wants the log
            self.environment = {}
        self._libc = ctypes.CDLL(None)
        self._lanes: list[str] = []

    def transport(self, on_gpu: bool) -> str | None:
        """The fastest lane of the newest endpoint. Also passes UCX's warnings on."""
        self._libc.fflush(None)  # UCX writes through a buffered C stream
        for line in self._file.read().decode(errors="replace").splitlines():
            if " cfg#" in line:
                self._lanes = _LANE.findall(line)
            elif re.search(r"UCX +(WARN|ERROR|FATAL)", line):
                logger.warning("%s", line)
        fastest_first = ("cuda_ipc", *_RDMA, "tcp") if on_gpu else (*_RDMA, "cma", "tcp")
        return next((lane for lane in fastest_first if lane in self._lanes), None)


@functools.cache
def process_log() -> UcxLog:
    return UcxLog()  # UCX opens its file once a process, and for good
