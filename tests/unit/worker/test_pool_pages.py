import ctypes
import mmap

import pytest

from splitserve.backends.cpu.memory import HUGE_PAGE_BYTES, map_zeros
from splitserve.worker.pool_pages import RESERVE_BYTES, PoolPages

BLOCK_BYTES = 368_640
BLOCKS = 500


def make_pool():
    return map_zeros(BLOCKS * BLOCK_BYTES).view(BLOCKS, BLOCK_BYTES)


def in_memory_bytes(pool):
    pages = ctypes.create_string_buffer(pool.nbytes // mmap.PAGESIZE)
    span = ctypes.c_void_p(pool.data_ptr()), ctypes.c_size_t(pool.nbytes)
    assert ctypes.CDLL(None).mincore(*span, pages) == 0
    return sum(flags & 1 for flags in pages.raw) * mmap.PAGESIZE


def test_it_keeps_a_reserve_one_page_a_step_and_leaves_the_blocks_alone():
    pool = make_pool()
    pages = PoolPages(pool)
    if not pages.resident_bytes:
        pytest.skip("this kernel cannot map pages ahead")
    pages.advance(0)
    assert pages.resident_bytes == in_memory_bytes(pool) == RESERVE_BYTES
    pages.advance(96)
    assert pages.resident_bytes == in_memory_bytes(pool) == RESERVE_BYTES + HUGE_PAGE_BYTES
    for _ in range(100):
        pages.advance(96)
    assert pages.resident_bytes == in_memory_bytes(pool)
    assert 0 <= pages.resident_bytes - RESERVE_BYTES - 96 * BLOCK_BYTES < HUGE_PAGE_BYTES

    pool[:490] = 7  # use outruns the reserve
    for _ in range(100):
        pages.advance(490)
    assert pages.resident_bytes == in_memory_bytes(pool) == pool.nbytes
    assert pool[:490].min() == pool[:490].max() == 7


def test_where_the_kernel_refuses_it_counts_the_blocks_that_were_used():
    pages = PoolPages(make_pool()[1:, 1:])  # not on a page boundary
    pages.advance(3)
    assert pages.resident_bytes == 3 * (BLOCK_BYTES - 1)
