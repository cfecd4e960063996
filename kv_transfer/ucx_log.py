"""Learns from UCX's log which transport it chose, since NIXL has no call that tells."""

import ctypes
import functools
import logging
import os
import re
import tempfile
from typing import BinaryIO

logger = logging.getLogger(__name__)
# An endpoint's lanes are logged as "cfg#1 rma_am(tcp/lo) am(tcp/lo cma/memory)".
_LANE = re.compile(r"[( ](\w+)/[\w:.-]+")
_RDMA = ("rc_mlx5", "dc_mlx5", "rc_verbs", "srd")


class UcxLog:
    def __init__(self, on_gpu: bool) -> None:
        self._file = _redirect_log()
        self._libc = ctypes.CDLL(None)
        self._fastest_first = ("cuda_ipc", *_RDMA, "tcp") if on_gpu else (*_RDMA, "cma", "tcp")
        self._transport: str | None = None

    def transport(self) -> str | None:
        """The fastest lane of the newest endpoint. Also passes UCX's warnings on."""
        if not self._file:
            return None
        self._libc.fflush(None)  # UCX writes through a buffered C stream
        for line in self._file.read().decode(errors="replace").splitlines():
            if " cfg#" in line:
                lanes = _LANE.findall(line)
                self._transport = next((t for t in self._fastest_first if t in lanes), None)
            elif re.search(r"UCX +(WARN|ERROR|FATAL)", line):
                logger.warning("%s", line)
        return self._transport


@functools.cache
def _redirect_log() -> BinaryIO | None:
    if "UCX_LOG_FILE" in os.environ or "UCX_LOG_LEVEL" in os.environ:
        return None  # the operator wants the log for themselves
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  # UCX holds it for good
    os.environ.update(UCX_LOG_LEVEL="info", UCX_LOG_FILE=f"/proc/self/fd/{file.fileno()}")
    return file
