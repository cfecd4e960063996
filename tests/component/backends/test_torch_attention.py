"""The torch back end's attention, against dense attention over each whole sequence."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from splitserve.backends.made_up import Chunk, made_up_batch
from splitserve.backends.reference import round_kv
from splitserve.backends.torch import latent, tiles
from splitserve.backends.torch.planes import to_8_bits
from splitserve.models.cache_plan import AttentionCache, LatentCache
from support.cache_steps import PagedSequences

FULL = AttentionCache(heads=2, key_dim=8, value_dim=8)
LATENT = LatentCache(latent_dim=16, rope_dim=4, index_dim=6)
HEADS, SCALE = 4, 0.3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["whole", "tiled"])
def tiling(request, monkeypatch):
    if request.param == "tiled":
        monkeypatch.setattr(tiles, "TILE_VALUES", 3000)
        monkeypatch.setattr(latent, "TILE_VALUES", 3000)
        monkeypatch.setitem(tiles._BUCKET_KEYS, "cpu", 256)
        monkeypatch.setattr(tiles, "_KEPT_MASK_VALUES", 100)


def visible(tokens, window=0, is_chunked=False):
    query, key = torch.arange(tokens)[:, None], torch.arange(tokens)
    if is_chunked:
        return (key <= query) & (key // window == query // window)
    return (key <= query) & (query - key < (window or tokens))


def dense(query, key, value, seen, sinks=None, softcap=None):
    key, value = (x.double().repeat_interleave(HEADS // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * SCALE
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~seen, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[:, :, : len(key)], value)


def assert_close(outputs, expected, tolerance=2e-5):
    for output, wanted in zip(outputs, expected, strict=True):
        torch.testing.assert_close(output.double(), wanted, atol=tolerance, rtol=tolerance)


def attention_inputs(paged, cache, kv_heads=2):
    shapes = (HEADS, cache.key_dim), (kv_heads, cache.key_dim), (kv_heads, cache.value_dim)
    return [paged.random(*shape) for shape in shapes]


@pytest.mark.usefixtures("tiling")
@pytest.mark.parametrize(
    ("changes", "has_sinks", "softcap"),
    [
        ({}, False, None),
        ({"window": 10}, False, None),
        ({"window": 1}, False, None),
        ({"window": 12, "is_chunked": True}, False, None),
        ({"window": 10}, True, None),
        ({}, False, 1.5),
        ({"value_dim": 6}, True, 1.5),
        ({"value_dim": 12}, False, None),
    ],
)
def test_attention_equals_dense(changes, has_sinks, softcap):
    cache = dataclasses.replace(FULL, **changes)
    paged = PagedSequences({"a": FULL, "b": FULL, "c": FULL, "before": cache, "layer": cache})
    sinks = torch.randn(HEADS) * 3 if has_sinks else None
    inputs = attention_inputs(paged, cache)

    def attend(step, query, key, value):
        step.attend("before", query, key + 1, value + 1, SCALE)
        return step.attend("layer", query, key, value, SCALE, sinks, softcap)

    expected = [
        dense(q, k, v, visible(len(q), cache.window, cache.is_chunked), sinks, softcap)
        for q, k, v in zip(*inputs, strict=True)
    ]
    assert_close(paged.run(attend, *inputs), expected)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"ranks": 2}, 2e-5),
        ({"ranks": 4}, 2e-5),
        ({"block_size": 1, "has_8_bit_kv": True}, 2e-5),
        ({"block_size": 16, "has_8_bit_kv": True}, 2e-5),
        ({"dtype": torch.bfloat16}, 2e-2),
        ({"dtype": torch.float16, "has_8_bit_kv": True}, 4e-3),
    ],
)
def test_attention_in_every_form_of_pool(settings, tolerance):
    cache = AttentionCache(heads=2, key_dim=6, value_dim=6, window=7)
    paged = PagedSequences({"a": FULL, "b": FULL, "before": cache, "layer": cache}, **settings)
    inputs = attention_inputs(paged, cache, 1 if "ranks" in settings else 2)

    def attend(step, query, key, value):
        step.attend("layer", query, key, value, SCALE)
        step.attend("before", query, -key, -value, SCALE)
        return step.attend("layer", query, None, None, SCALE)

    def stored(x):
        return round_kv(x.float(), torch.int8) if paged.options.has_8_bit_kv else x

    expected = [
        dense(q, stored(k), stored(v), visible(len(q), 7)) for q, k, v in zip(*inputs, strict=True)
    ]
    assert_close(paged.run(attend, *inputs), expected, tolerance)


def test_fp8_rounds_as_the_reference_does():
    vectors = torch.randn(50, 2, 16) * torch.logspace(-6, 6, 50)[:, None, None]
    rounded, scales = to_8_bits(vectors, torch.float8_e4m3fn)
    assert torch.equal(rounded.float() * scales, round_kv(vectors, torch.float8_e4m3fn))


def test_a_block_holds_each_head_with_its_layers_keys_and_then_values():
    paged = PagedSequences({"before": FULL, "layer": FULL}, [[4]])
    inputs = attention_inputs(paged, FULL)
    paged.run(lambda step, *x: step.attend("layer", *x, SCALE), *inputs)
    block = paged.pool[0].view(torch.float32).view(2, 2, 2, 4, 8)
    assert torch.equal(block[:, 1], torch.stack([inputs[1][0], inputs[2][0]]).permute(2, 0, 1, 3))
    assert block[:, 0].isnan().all()


def test_blocks_are_copied_before_they_are_read():
    paged = PagedSequences({"layer": FULL}, [[3]], spare_blocks=1)
    query, key, value = torch.randn(4, HEADS, 8), torch.randn(4, 2, 8), torch.randn(4, 2, 8)
    paged.run(lambda step, *x: step.attend("layer", *x, SCALE), [query], [key], [value])
    fork = made_up_batch(paged.plan.layout, [Chunk([0], 3, paged.free)])
    step = paged.step(dataclasses.replace(fork, copies=((paged.blocks[0][0], paged.free[0]),)))
    output = step.attend("layer", query[3:], key[3:], value[3:], SCALE)
    assert_close([output], [dense(query, key, value, visible(4))[3:]])


def test_a_nan_stays_in_its_sequence():
    paged = PagedSequences({"layer": FULL})
    inputs = attention_inputs(paged, FULL)
    for tensors in inputs:
        tensors[1][0] = math.nan
    outputs = paged.run(lambda step, *x: step.attend("layer", *x, SCALE), *inputs)
    assert [bool(output.isnan().any()) for output in outputs] == [False, True, False, False, False]


def dense_selection(query, key, weights, count):
    scores = torch.einsum("qh,qhk->qk", weights, torch.einsum("qhd,kd->qhk", query, key).relu())
    seen = visible(len(query))
    best = scores.masked_fill(~seen, -math.inf).sort(descending=True, stable=True).indices
    return torch.zeros_like(seen).scatter_(1, best[:, :count], True) & seen


def index_inputs(paged):
    """Small whole numbers: their scores are exact, and many are tied."""
    return [[x.round() for x in paged.random(*shape)] for shape in ((3, 6), (6,), (3,))]


@pytest.mark.usefixtures("tiling")
@pytest.mark.parametrize("count", [5, 40, 1000])
def test_the_indexer_selects_the_best_and_of_equals_the_earliest(count):
    paged = PagedSequences({"before": LATENT, "layer": LATENT})
    inputs = index_inputs(paged)

    def select(step, *x):
        selected = step.select("layer", *x, count)
        assert selected.dtype == torch.int32 and selected.shape[1] <= count
        return F.pad(selected, (0, count - selected.shape[1]), value=-1)

    for selected, *own in zip(paged.run(select, *inputs), *inputs, strict=True):
        expected = [row.nonzero()[:, 0].tolist() for row in dense_selection(*own, count)]
        assert [sorted(p for p in row if p != -1) for row in selected.tolist()] == expected


@pytest.mark.usefixtures("tiling")
@pytest.mark.parametrize("count", [None, 5, 40])
@pytest.mark.parametrize(("value_dim", "has_8_bit_kv"), [(5, False), (12, True)])
def test_latent_attention_equals_dense_over_expanded_keys(count, value_dim, has_8_bit_kv):
    paged = PagedSequences({"before": LATENT, "layer": LATENT}, has_8_bit_kv=has_8_bit_kv)
    key_up, value_up = torch.randn(HEADS, 6, 16) / 4, torch.randn(HEADS, value_dim, 16) / 4
    inputs = [paged.random(HEADS, 10), paged.random(20), *index_inputs(paged)]
    for keys in inputs[3]:
        keys[:, 0] = 127  # a scale of 1, so that 8 bits hold them exactly

    def attend(step, query, latents, *index):
        selected = step.select("layer", *index, count) if count else None
        return step.attend_latent("layer", query, latents, key_up, value_up, SCALE, selected)

    expected = []
    for query, latents, *index in zip(*inputs, strict=True):
        stored = round_kv(latents, torch.int8) if has_8_bit_kv else latents
        key, value = (torch.einsum("kl,hdl->khd", stored[:, :16], w) for w in (key_up, value_up))
        key = torch.cat([key, stored[:, None, 16:].expand(-1, HEADS, -1)], dim=2)
        seen = dense_selection(*index, count) if count else visible(len(query))
        expected.append(dense(query, key, value, seen))
    assert_close(paged.run(attend, *inputs), expected)


def test_deepseek_expands_its_keys_for_long_chunks_only():
    weights = [torch.empty(1, 128, 512)] * 2
    assert latent.is_expanding_cheaper(2048, 32768, *weights)
    assert not latent.is_expanding_cheaper(4, 32768, *weights)
    assert not latent.is_expanding_cheaper(1, 100, *weights)
