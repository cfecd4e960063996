"""Shares a machine's cores among its workers."""

import contextlib
import math
import os
from pathlib import Path

import psutil


def usable_cores() -> list[int]:
    """One hardware thread of each core that this process may run on."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(psutil.cpu_count(logical=False) or 1))
    first_thread: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        first_thread.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(first_thread.values())


def cpu_limit() -> float | None:
    """The container's, in cores."""
    with contextlib.suppress(OSError, ValueError):  # no limit: no file, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return quota / period
    return None


def split_cores(cores: list[int], workers: int) -> list[tuple[int, ...]]:
    """Disjoint sets where there are enough; else none, and the kernel's scheduler decides."""
    if workers > len(cores):
        return [()] * workers
    bounds = [math.ceil(len(cores) * i / workers) for i in range(workers + 1)]
    return [tuple(cores[bounds[i] : bounds[i + 1]]) for i in range(workers)]


def pin_rank(cores: tuple[int, ...], ranks: int, rank: int) -> None:
    """To its share of its worker's cores, or to all of them if they are too few."""
    _pin(split_cores(list(cores), ranks)[rank] or cores)


def claim_cores(cores: tuple[int, ...], neighbours: int) -> int:
    """Pin the process, and return how many compute threads its worker should run."""
    _pin(cores)
    threads = len(cores) or len(usable_cores()) // neighbours
    if limit := cpu_limit():
        threads = min(threads, int(limit) // neighbours)
    return max(threads, 1)


def _pin(cores: tuple[int, ...]) -> None:
    if cores and hasattr(os, "sched_setaffinity"):
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)
