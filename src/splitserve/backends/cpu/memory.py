"""Memory for the kernels, and how much of it is left."""

import contextlib
import ctypes
import gc
import math
import mmap
from pathlib import Path

import psutil
import torch

HUGE_PAGE_BYTES = 2 << 20
_CHUNK_BYTES = 256 << 20
_OVERREAD_BYTES = 4096  # a vector that starts inside a tensor may end after it


def map_zeros(size_bytes: int) -> torch.Tensor:
    """Bytes that start on a huge page, and take no memory until they are touched."""
    mapped_bytes = size_bytes + HUGE_PAGE_BYTES + _OVERREAD_BYTES
    pages = mmap.mmap(-1, mapped_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(pages, dtype=torch.uint8)
    start = -whole.data_ptr() % HUGE_PAGE_BYTES
    return whole[start : start + size_bytes]


class Arena:
    """Lays tensors end to end on shared huge pages. Their addresses hold while it lives."""

    def __init__(self) -> None:
        self._chunks: list[torch.Tensor] = []
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes > len(self._free):
            self._free = map_zeros(max(size_bytes, _CHUNK_BYTES))
            self._chunks.append(self._free)
        tensor = self._free[:size_bytes].view(dtype).view(shape)
        self._free = self._free[size_bytes + -size_bytes % 128 :]
        return tensor

    def keep(self, tensor: torch.Tensor) -> int:
        """The address of a contiguous copy."""
        return self.zeros(*tensor.shape, dtype=tensor.dtype).copy_(tensor).data_ptr()


def trim_heap() -> None:
    """Give back what packing and compiling left behind, which glibc would keep resident."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def free_bytes(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The machine's available memory, or less where a cgroup above this process limits it."""
    free = [psutil.virtual_memory().available]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers == "":
            root, files = cgroups, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            root = cgroups / "memory"
            files = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                free.append(_cgroup_free_bytes(root / folder, *files))
    return max(0, min(free))


def _cgroup_free_bytes(folder: Path, limit: str, usage: str, reclaimable: str) -> int:
    free = int((folder / limit).read_text()) - int((folder / usage).read_text())
    stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return free + int(stats.get(reclaimable, 0))
