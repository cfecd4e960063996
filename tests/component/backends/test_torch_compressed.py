"""Compressed rows over the pool, against sums over whole sequences."""

import math

import pytest
import torch

from splitserve.backends.torch import compressed
from splitserve.models.cache_plan import AttentionCache, CompressedCache
from support.cache_steps import PagedSequences

HEADS, DIM, WINDOW, COUNT, SCALE = 2, 8, 6, 5, 0.4


def attend_whole(query, key, rows, ratio, sinks, is_picked=True):
    positions = torch.arange(len(key))
    distances = positions[:, None] - positions
    has_ended = torch.arange(len(rows)) < (positions[:, None] + 1) // ratio
    is_seen = torch.cat([(distances >= 0) & (distances < WINDOW), has_ended & is_picked], 1)
    keys = torch.cat([key, rows])
    scores = (query @ keys.T * SCALE).masked_fill(~is_seen[:, None], -math.inf)
    scores = torch.cat([scores, sinks.expand(len(key), -1)[..., None]], -1)
    return scores.softmax(-1)[..., :-1] @ keys


def pick_whole(query, rows, weights, ratio):
    scores = (weights[..., None] * (query @ rows.T).relu()).sum(1)
    has_ended = torch.arange(len(rows)) < (torch.arange(len(query))[:, None] + 1) // ratio
    order = scores.masked_fill(~has_ended, -math.inf).argsort(descending=True, stable=True)
    return order.argsort() < COUNT


@pytest.mark.parametrize(
    ("ratio", "is_sparse", "has_8_bit_kv"),
    [(2, True, False), (3, True, False), (16, False, False), (2, False, True)],
)
def test_one_softmax_spans_the_window_and_the_rows(monkeypatch, ratio, is_sparse, has_8_bit_kv):
    """Blocks have 4 tokens, so some hold several rows and some none. A row is its run's mean."""
    monkeypatch.setattr(compressed, "TILE_VALUES", 1000)
    torch.manual_seed(0)
    layers = {
        "window": AttentionCache(heads=1, key_dim=DIM, value_dim=0, window=WINDOW),
        "inputs": AttentionCache(heads=1, key_dim=DIM, value_dim=DIM, window=ratio),
        "rows": CompressedCache(width=DIM, ratio=ratio),
        "index": CompressedCache(width=DIM, ratio=ratio),
    }
    paged, sinks = PagedSequences(layers, has_8_bit_kv=has_8_bit_kv), torch.randn(HEADS)

    def operation(step, query, key, value, index_key, weights):
        _, values, index_keys = step.recall("inputs", value, index_key, ratio)
        selected = None
        if is_sparse:
            selected = step.select_compressed("index", query, index_keys.mean(1), weights, COUNT)
        earlier = "rows", values.mean(1)
        return step.attend_compressed("window", query, key, SCALE, sinks, earlier, selected)

    inputs = [paged.random(*shape) for shape in ([HEADS, DIM], [DIM], [DIM], [DIM], [HEADS])]
    outputs = paged.run(operation, *inputs)
    for output, query, key, value, index_key, weights in zip(outputs, *inputs, strict=True):
        runs = len(key) // ratio
        rows, index = (x[: runs * ratio].view(runs, ratio, DIM).mean(1) for x in (value, index_key))
        is_picked = pick_whole(query, index, weights, ratio) if is_sparse else True
        expected = attend_whole(query, key, rows, ratio, sinks, is_picked)
        torch.testing.assert_close(output, expected, rtol=0, atol=0.05 if has_8_bit_kv else 1e-5)
