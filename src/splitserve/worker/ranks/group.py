"""The other ranks, as the first holds them. It starts them, and the end of one ends all.

They sum their results through torch.distributed: NCCL on GPUs, gloo on CPUs.
"""

import contextlib
import dataclasses
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

from splitserve.core.errors import StartupError
from splitserve.engine.ranks import ALONE, Ranks
from splitserve.worker.ranks.connection import RankConnection, RankLostError
from splitserve.worker.slot import WorkerSlot

StartRank = Callable[[WorkerSlot], int]  # has a process on this machine `serve_rank`; gives its pid
_CONNECT_S = 300
_POLL_S = 0.1
_TIMEOUT = timedelta(minutes=10)  # the last resort: a lost or frozen rank is noticed in seconds


def socket_path(slot: WorkerSlot) -> str:
    return str(Path(slot.rendezvous, str(slot.rank)))


class RankGroup:
    def __init__(self) -> None:
        self.others: list[RankConnection] = []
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
            slots = [dataclasses.replace(first, rank=rank) for rank in range(1, first.ranks)]
            listeners = [stack.enter_context(_listen(slot)) for slot in slots]
            for slot in slots:
                try:
                    self._processes.append(psutil.Process(start_rank(slot)))
                except (OSError, psutil.NoSuchProcess) as error:
                    raise StartupError(f"its rank {slot.rank} did not start: {error}") from error
            for rank, listener in enumerate(listeners, 1):
                steps, calls = self._accept(rank, listener), self._accept(rank, listener)
                self.others.append(RankConnection(rank, steps, calls, self._end))
            try:
                for other in self.others:
                    other.steps.send(device)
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
        wait([joined, *(other.lost for other in self.others)], _CONNECT_S, FIRST_COMPLETED)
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


def _listen(slot: WorkerSlot) -> socket.socket:
    try:
        listener = socket.create_server(socket_path(slot), family=socket.AF_UNIX)
    except OSError as error:
        raise StartupError(f"no socket for its ranks ({error}): set a shorter TMPDIR") from error
    listener.settimeout(_POLL_S)
    return listener


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def join(slot: WorkerSlot, device: str) -> tuple[Ranks, Callable[[], object]]:
    """Returns once all have joined, with what aborts a sum that waits for a lost rank."""
    index, count = slot.rank, slot.ranks
    path = str(Path(slot.rendezvous, "store"))  # a file, so that no port is open for it
    store = dist.FileStore(path, count)  # type: ignore[attr-defined]
    store.set_timeout(_TIMEOUT)
    if device == "cuda":
        abort = _join_nccl(store, index, count)
        ranks = Ranks(index, count, dist.all_reduce)
    else:
        abort = lambda: None  # noqa: E731  (gloo sees a lost rank's sockets close)
        ranks = Ranks(index, count, _join_gloo(store, index, count))
    probe = torch.ones(1, device=device)
    ranks.all_reduce(probe)
    probe.item()  # waits for it; nobody needs the store after that
    return ranks, abort


def _join_nccl(store: Any, index: int, count: int) -> Callable[[], object]:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")  # it would keep polling the store
    card = torch.device("cuda", index)
    torch.cuda.set_device(card)
    dist.init_process_group(
        "nccl", store=store, rank=index, world_size=count, timeout=_TIMEOUT, device_id=card
    )
    assert dist.group.WORLD
    return dist.group.WORLD.abort


def _join_gloo(store: Any, index: int, count: int) -> Callable[[torch.Tensor], None]:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]  # by default, the host's name
    options._timeout, options._threads = _TIMEOUT, 1
    group = gloo(store, index, count, options)

    def all_reduce(tensor: torch.Tensor) -> None:
        """Adds in rank order. In gloo's own sum, the order depends on a token's row."""
        parts = tensor.new_empty(count, *tensor.shape)
        group.allgather([list(parts)], [tensor]).wait()
        (first, second, *rest), total = parts.numpy(), tensor.numpy()
        np.add(first, second, out=total)  # torch would start threads of its own
        for part in rest:
            total += part

    return all_reduce
