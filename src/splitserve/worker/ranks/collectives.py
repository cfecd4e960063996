"""The sum over the ranks, through torch.distributed: NCCL on GPUs, gloo on CPUs."""

import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from splitserve.engine.ranks import Ranks
from splitserve.worker.slot import WorkerSlot

_TIMEOUT = timedelta(minutes=10)  # the last resort: a lost or frozen rank is noticed in seconds


def join(assignment: WorkerSlot, device: str) -> tuple[Ranks, Callable[[], object]]:
    """Returns once all have joined, with what aborts a sum that waits for a lost rank."""
    index, count = assignment.rank, assignment.ranks
    path = str(Path(assignment.rendezvous, "store"))  # a file, so that no port is open for it
    store = dist.FileStore(path, count)  # type: ignore[attr-defined]
    store.set_timeout(_TIMEOUT)
    if device == "cuda":
        ranks, abort = Ranks(index, count, dist.all_reduce), _join_nccl(store, index, count)
    else:  # gloo sees a lost rank's sockets close
        ranks, abort = Ranks(index, count, _join_gloo(store, index, count)), lambda: None
    ranks.all_reduce(probe := torch.ones(1, device=device))
    probe.item()  # waits for it; nobody needs the store after that
    return ranks, abort


def _join_nccl(store: Any, index: int, count: int) -> Callable[[], object]:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")  # it would keep polling the store
    torch.cuda.set_device(card := torch.device("cuda", index))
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
