"""Learns from UCX's log which transport it chose, since NIXL has no call that tells."""

import contextlib
import ctypes
import functools
import logging
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator

from splitserve.core.environment import temporary_environment

logger = logging.getLogger(__name__)
# "AGENT intra-node cfg#1 rma_am(tcp/lo) am(tcp/lo cma/memory)". An agent logs each such set of
# lanes once, however many peers share it, and whichever side connected.
_CONFIGURATION = re.compile(r"(\S+) (\S+) cfg#\d+(.*)")
_LANE = re.compile(r"[( ](\w+)/[\w:.-]+")
_NAME_LENGTH = 31  # UCX cuts an agent's name there
_RDMA = ("rc_mlx5", "dc_mlx5", "rc_verbs", "srd", "ud_mlx5", "ud_verbs")


class UcxLog:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._environment = {
            "UCX_LOG_LEVEL": "info",
            "UCX_LOG_FILE": f"/proc/self/fd/{self._file.fileno()}",
        }
        if self._environment.keys() & os.environ.keys():  # the operator wants the log
            self._environment = {}
        self._libc = ctypes.CDLL(None)
        self._seen: defaultdict[str, list[tuple[str, list[str]]]] = defaultdict(list)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Start each agent inside it. UCX reads the variables as it loads, for the first."""
        with temporary_environment(self._environment):
            yield
        self._environment = {}  # later agents start beside other threads, where setenv is unsafe

    def lanes(self, agent: str, on_gpu: bool) -> tuple[list[str], list[str]]:
        """The fastest lane of each set, oldest first: the agent's with itself, and with peers."""
        self._read()
        fastest_first = ("cuda_ipc", *_RDMA, "tcp") if on_gpu else (*_RDMA, "cma", "tcp")
        own: list[str] = []
        with_peers: list[str] = []
        for reach, lanes in self._seen[agent[:_NAME_LENGTH]]:
            if fastest := next((lane for lane in fastest_first if lane in lanes), None):
                (own if reach == "self" else with_peers).append(fastest)
        return own, with_peers

    def forget(self, agent: str) -> None:
        self._read()
        self._seen.pop(agent[:_NAME_LENGTH], None)

    def _read(self) -> None:
        """Also passes UCX's warnings on."""
        self._libc.fflush(None)  # UCX writes through a buffered C stream
        for line in self._file.read().decode(errors="replace").splitlines():
            if match := _CONFIGURATION.search(line):
                self._seen[match[1]].append((match[2], _LANE.findall(match[3])))
            elif re.search(r"UCX +(WARN|ERROR|FATAL)", line):
                logger.warning("%s", line)


@functools.cache
def process_log() -> UcxLog:
    return UcxLog()  # UCX opens its file once a process, and for good
