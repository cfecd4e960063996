"""How a batch is cut into attention items, padded to a graph's shape and laid out in memory."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from splitserve.backends.checks.synthetic import scattered_batch, server_options, small_spec
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.padding import Padding, blank_inputs, token_buckets
from splitserve.backends.cuda.tiling import SPLITS, HeadShape, Tiling
from splitserve.backends.cuda.upload import upload, views

H100 = Card(device=torch.device("cpu"), capability=90, processors=132, shared_bytes=232_448)
OPTIONS = server_options(torch.bfloat16)

new_tokens = st.just(1) | st.integers(1, 20) | st.integers(1, 300)
earlier_tokens = st.integers(0, 300) | st.integers(0, 20_000)
batches = st.lists(st.tuples(new_tokens, earlier_tokens), min_size=1, max_size=24).map(
    lambda pairs: scattered_batch([(new, new + earlier) for new, earlier in pairs], 16)
)
tilings = st.sampled_from([(32, 8), (9, 3), (4, 4), (71, 1)]).map(
    lambda heads: Tiling.choose(HeadShape(*heads, 128, 128), 2, H100)
)
seeded = settings(derandomize=True, deadline=None, max_examples=60)


def llama_padding(**changes):
    return Padding(
        Tiling.choose(HeadShape.of(small_spec()), 2, H100), dataclasses.replace(OPTIONS, **changes)
    )


@seeded
@given(tilings, batches)
def test_items_show_every_row_each_of_its_keys_once(tiling, batch):
    positions = np.repeat(batch.positions, tiling.group)
    seen = np.zeros_like(positions)
    for first_row, end_row, _, _, first_key, end_key, _, _ in np.concatenate(tiling.plan(batch)):
        rows = slice(first_row, end_row)
        visible = positions[rows] + 1
        assert (seen[rows] == np.minimum(first_key, visible)).all()
        seen[rows] = np.minimum(end_key, visible)
    assert (seen == positions + 1).all()


@seeded
@given(tilings, batches)
def test_split_items_stay_within_the_scratch_space(tiling, batch):
    for items, tile in zip(tiling.plan(batch), (tiling.narrow, tiling.wide), strict=True):
        assert (items[tile.full_items :, SPLITS] == 1).all()


def test_one_long_context_is_spread_over_the_card_and_many_are_not_split():
    tiling = Tiling.choose(HeadShape.of(small_spec()), 2, H100)
    alone, _ = tiling.plan(scattered_batch([(1, 131_072)], 16))
    many, _ = tiling.plan(scattered_batch([(1, 1024)] * 256, 16))
    assert len(alone) == tiling.narrow.full_items
    assert len(many) == 256


@seeded
@given(tilings, batches)
def test_a_small_batch_lands_on_the_addresses_of_a_captured_graph(tiling, batch):
    padding = Padding(tiling, OPTIONS)
    shape, inputs = padding.pad(batch)
    assert (shape in padding.graph_shapes()) == (len(batch.token_ids) <= padding.buckets[-1])
    assert all(np.less_equal(shape, padding.largest_shape()))
    target = torch.empty(1 << 20, dtype=torch.uint8)
    captured = views(blank_inputs(shape), target)
    for name, staged in views(inputs, target).items():
        assert staged.storage_offset() == captured[name].storage_offset()


def test_a_hand_off_tail_beside_a_full_batch_of_decodes_runs_in_a_graph():
    padding = llama_padding(max_num_seqs=600)
    shape, _ = padding.pad(scattered_batch([(1, 50)] * 599 + [(16, 2048)], 16))
    assert shape in padding.graph_shapes()


def test_padding_tokens_name_no_block():
    batch = scattered_batch([(1, 50), (10, 10)], 16)
    shape, inputs = llama_padding().pad(batch)
    assert shape.tokens == 16
    assert inputs["blocks"].tolist() == [*batch.slots // 16, *[-1] * 5]


@pytest.mark.parametrize("limit", [1, 3, 48, 100, 512, 777])
def test_buckets_end_at_the_limit_and_pad_little(limit):
    buckets = token_buckets(limit)
    assert buckets[0] == 1
    assert buckets[-1] == limit
    assert all(np.diff(buckets) <= np.maximum(8, np.array(buckets[:-1]) // 4))


def test_uploaded_arrays_keep_their_values_and_are_aligned():
    arrays = {
        "odd": np.arange(3, dtype=np.int32),
        "none": np.zeros((0, 8), np.int32),
        "keys": np.array([-(2**62), 5]),
        "strided": np.arange(10, dtype=np.float32)[::2],
    }
    target = torch.empty(256, dtype=torch.uint8)
    upload(arrays, target)
    for name, staged in views(arrays, target).items():
        assert staged.tolist() == arrays[name].tolist()
        assert staged.data_ptr() % 16 == 0
