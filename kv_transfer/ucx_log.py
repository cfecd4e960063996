"""Learns from UCX's log which lane carries an agent's reads, since NIXL has no call that tells."""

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
STAGED = "-staged"  # ends the name of a lane whose bytes stop in buffers on their way
# The first read over each set of lanes logs a table, however many peers share that set:
#   | AGENT inter-node cfg#1                                           |
#   | remote memory read by ucp_get*(multi) into host memory from host |
#   | 0..inf | software emulation | tcp/eth0                           |
# A connection's own list of lanes is no guide: it has some that cannot read this memory.
_THREAD = re.compile(r"\[\S+:\d+:\d+\]")
_TITLE = re.compile(r"\| *(\S+) (\S+) cfg#\d+")
_READ = "ucp_get"
_LARGEST_READS = re.compile(r"\.\.inf *\|([^|]*)\|([^|]*)\|")
_LANE = re.compile(r"(\w+)/")
_NAME_LENGTH = 31  # UCX cuts an agent's name there


class UcxLog:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._environment = {"UCX_LOG_FILE": f"/proc/self/fd/{self._file.fileno()}"}
        self.settings = {"PROTO_INFO": f"*{_READ}*"}  # for each agent
        if {"UCX_LOG_LEVEL", "UCX_LOG_FILE"} & os.environ.keys():  # the operator wants the log
            self._environment, self.settings = {}, {}
        self._libc = ctypes.CDLL(None)
        self._unfinished = b""
        self._tables = ReadTables()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Start each agent inside it. UCX reads the variable as it loads, for the first."""
        with temporary_environment(self._environment):
            yield
        self._environment = {}  # later agents start beside other threads, where setenv is unsafe

    def lanes(self, agent: str) -> tuple[list[str], list[str]]:
        """Those of the agent's reads, oldest first: from itself, and from peers."""
        self._read()
        seen = self._tables.lanes[agent[:_NAME_LENGTH]]
        own = [lane for reach, lane in seen if reach == "self"]
        return own, [lane for reach, lane in seen if reach != "self"]

    def forget(self, agent: str) -> None:
        self._read()
        self._tables.lanes.pop(agent[:_NAME_LENGTH], None)

    def _read(self) -> None:
        """Also passes UCX's warnings on."""
        self._libc.fflush(None)  # UCX writes through a buffered C stream
        whole, _, self._unfinished = (self._unfinished + self._file.read()).rpartition(b"\n")
        for line in whole.decode(errors="replace").splitlines():
            if re.search(r"UCX +(WARN|ERROR|FATAL)", line):
                logger.warning("%s", line)
            else:
                self._tables.feed(line)


class ReadTables:
    def __init__(self) -> None:
        self.lanes: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)  # with the reach
        # By thread, since two may write their tables at once.
        self._titles: dict[str, tuple[str, str]] = {}
        self._of_reads: dict[str, tuple[str, str]] = {}

    def feed(self, line: str) -> None:
        thread = match[0] if (match := _THREAD.search(line)) else ""
        if title := _TITLE.search(line):
            self._titles[thread] = title[1], title[2]
            self._of_reads.pop(thread, None)
        if _READ in line and thread in self._titles:
            self._of_reads[thread] = self._titles.pop(thread)
        elif (row := _LARGEST_READS.search(line)) and thread in self._of_reads:
            agent, reach = self._of_reads.pop(thread)
            if names := _LANE.findall(row[2]):
                self.lanes[agent].append((reach, _slowest(names, protocol=row[1])))


def _slowest(names: list[str], protocol: str) -> str:
    if "tcp" in names:  # which always stages
        return "tcp"
    is_direct = "zero-copy" in protocol and "frag" not in protocol
    return names[0] if is_direct else names[0] + STAGED


@functools.cache
def process_log() -> UcxLog:
    return UcxLog()  # UCX opens its file once a process, and for good
