"""Copies between a pool and host memory. A GPU's stream is mocked."""

from unittest import mock

import pytest
import torch

from splitserve.kv_transfer.pool_bytes import PoolBytes


@pytest.mark.parametrize("has_stream", [False, True])
def test_bytes_go_to_their_spans_and_come_back_with_one_wait_each_way(monkeypatch, has_stream):
    pool = torch.zeros(4, 5, dtype=torch.uint8)
    memory, stream = PoolBytes(pool), mock.Mock()
    if has_stream:
        monkeypatch.setattr(torch, "cuda", mock.MagicMock())
        memory._stream = stream
    spans, data = memory.spans([3, 1], 7), bytes(range(1, 8))
    memory.put(spans, data)
    assert pool.tolist() == [[0] * 5, [6, 7, 0, 0, 0], [0] * 5, [1, 2, 3, 4, 5]]
    assert memory.get(spans) == data
    assert stream.synchronize.call_count == 2 * has_stream
