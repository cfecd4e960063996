"""Maps a CPU pool's memory a little ahead of the blocks in use."""

import ctypes
import sys

import torch

from splitserve.backends.cpu.memory import HUGE_PAGE_BYTES

RESERVE_BYTES = 128 << 20
_MADV_POPULATE_WRITE = 23  # maps pages and leaves their contents alone; Linux 5.14 and newer


class PoolPages:
    """A fresh page can take a virtual machine milliseconds, and a hand-off writes many at once.

    Blocks are first used in the order of their ids, so the next pages are known.
    """

    def __init__(self, pool: torch.Tensor) -> None:
        self.resident_bytes = 0
        self._pool = pool
        self._block_bytes = 0 if pool.is_cuda else pool[0].nbytes
        self._can_map = sys.platform == "linux" and not pool.is_cuda
        self._map(RESERVE_BYTES)

    def advance(self, touched_blocks: int) -> None:
        """Call it after each step. It maps at most one page, so that no stream stalls."""
        touched_bytes = touched_blocks * self._block_bytes
        self.resident_bytes = max(self.resident_bytes, touched_bytes)
        if self.resident_bytes < touched_bytes + RESERVE_BYTES:
            self._map(HUGE_PAGE_BYTES)

    def _map(self, size_bytes: int) -> None:
        if not self._can_map or self.resident_bytes == self._pool.nbytes:
            return
        start = self.resident_bytes // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
        end = min(start + size_bytes, self._pool.nbytes)
        span = ctypes.c_void_p(self._pool.data_ptr() + start), ctypes.c_size_t(end - start)
        self._can_map = ctypes.CDLL(None).madvise(*span, _MADV_POPULATE_WRITE) == 0
        if self._can_map:
            self.resident_bytes = end
