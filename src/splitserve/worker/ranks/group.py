"""The other ranks, as the first holds them. It starts them, and the end of one ends all."""

import contextlib
import dataclasses
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from splitserve.core.errors import StartupError
from splitserve.engine.ranks import ALONE
from splitserve.worker.ranks.collectives import join
from splitserve.worker.ranks.link import RankLink, RankLostError
from splitserve.worker.slot import WorkerSlot

StartRank = Callable[[WorkerSlot], int]  # has a process on this machine `serve_rank`; gives its pid
_CONNECT_S = 300
_POLL_S = 0.1


def socket_path(assignment: WorkerSlot) -> str:
    return str(Path(assignment.rendezvous, str(assignment.rank)))


class RankGroup:
    def __init__(self) -> None:
        self.links: list[RankLink] = []
        self.ranks, self.device = ALONE, ""
        self._processes: list[psutil.Process] = []
        self._abort: Callable[[], object] = lambda: None
        self._error: RankLostError | None = None
        self._lock = threading.Lock()

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def start(self, first: WorkerSlot, start_rank: StartRank, device: str) -> None:
        """Returns once all can sum together. If it raises, `close` the group."""
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="splitserve-"))
            first = dataclasses.replace(first, rendezvous=folder)
            others = [dataclasses.replace(first, rank=rank) for rank in range(1, first.ranks)]
            listeners = [stack.enter_context(_listen(other)) for other in others]
            for other in others:
                try:
                    self._processes.append(psutil.Process(start_rank(other)))
                except (OSError, psutil.NoSuchProcess) as error:
                    raise StartupError(f"its rank {other.rank} did not start: {error}") from error
            for rank, listener in enumerate(listeners, 1):
                steps, calls = self._accept(rank, listener), self._accept(rank, listener)
                self.links.append(RankLink(rank, steps, calls, self._end))
            try:
                for link in self.links:
                    link.steps.send(device)
                self.ranks, self._abort = self._join(first, device)
            except (RuntimeError, OSError) as error:
                raise self._error or StartupError(f"its ranks cannot connect: {error}") from error
            self.device = device

    def close(self) -> None:
        """From any thread, any number of times."""
        self._end("its ranks were stopped")

    def _join(self, first: WorkerSlot, device: str) -> Any:
        """On a thread, because `join` cannot see that a rank has failed before it came."""
        joined: Future[Any] = Future()

        def run() -> None:
            try:
                joined.set_result(join(first, device))
            except Exception as error:
                joined.set_exception(error)

        threading.Thread(target=run, name="join", daemon=True).start()
        wait([joined, *(link.lost for link in self.links)], _CONNECT_S, FIRST_COMPLETED)
        if not joined.done():
            raise self._end(f"its ranks did not join within {_CONNECT_S} s")
        return joined.result()

    def _accept(self, rank: int, listener: socket.socket) -> Connection:
        deadline_s = time.monotonic() + _CONNECT_S
        while time.monotonic() < deadline_s:
            with contextlib.suppress(TimeoutError):
                return Connection(listener.accept()[0].detach())
            if not _is_alive(self._processes[rank - 1]):
                raise self._end(f"its rank {rank} ended as it started")
        raise StartupError(f"its rank {rank} did not connect within {_CONNECT_S} s")

    def _end(self, why: str) -> RankLostError:
        """Gives the first cause. The ranks hold nothing worth saving, and one may be frozen."""
        with self._lock:
            if error := self._error:
                return error
            error = self._error = RankLostError(why)
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        threading.Thread(target=self._abort, name="abort", daemon=True).start()  # it may hang
        return error


def _listen(assignment: WorkerSlot) -> socket.socket:
    try:
        listener = socket.create_server(socket_path(assignment), family=socket.AF_UNIX)
    except OSError as error:
        raise StartupError(f"no socket for its ranks ({error}): set a shorter TMPDIR") from error
    listener.settimeout(_POLL_S)
    return listener


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
