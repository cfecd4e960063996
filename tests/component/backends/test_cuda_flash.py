"""Long chunks through flash attention, beside our kernel in Triton's interpreter."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from splitserve.backends.checks.comparisons import expect_close
from splitserve.backends.checks.synthetic import (
    RandomWeights,
    reference_step,
    scattered_batch,
    server_options,
    small_spec,
)
from splitserve.backends.cuda import choices, flash_prefill, padding
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.model import DeviceModel
from splitserve.backends.reference import ReferenceKernels
from splitserve.models.decoder import Decoder

CARD = Card(device=torch.device("cpu"), capability=80, processors=4, shared_bytes=101_376)
DTYPE = torch.float16
MIXED = [(1, 20), (11, 37), (5, 5), (9, 9)]


def flash(query, keys, values, is_causal):
    """The CPU lacks the operator. This asserts the layout that CUDA's asks for."""
    assert is_causal and all(x.stride(-1) == 1 for x in (query, keys, values))
    queries, context = query.shape[2], keys.shape[2]
    seen = torch.ones(queries, context, dtype=torch.bool).tril(context - queries)
    return (F.scaled_dot_product_attention(query, keys, values, seen, enable_gqa=True),)


def masked_from_the_first_key(query, keys, values, is_causal):
    return (F.scaled_dot_product_attention(query, keys, values, is_causal=True, enable_gqa=True),)


def library_calls(sequences, library=flash, library_ms=1, window=None, has_8_bit_kv=False):
    """At the start and in a step, whose logits are checked."""
    spec = small_spec(heads=4, kv_heads=2, head_dim=16, intermediate_size=32, sliding_window=window)
    sizes = {"max_model_len": 40, "max_num_seqs": 4, "max_num_batched_tokens": 32}
    options = server_options(DTYPE, 8, has_8_bit_kv=has_8_bit_kv, **sizes)
    weights = RandomWeights(CARD.device, DTYPE, None)
    name = "_scaled_dot_product_flash_attention"
    with (
        mock.patch.multiple(padding, GRAPH_TOKENS=16, LONG_CHUNK_TOKENS=8, FLASH_CONTEXT_TOKENS=39),
        mock.patch.multiple(flash_prefill, LONG_CHUNK_TOKENS=8, FLASH_CONTEXT_TOKENS=39),
        mock.patch.object(choices, "do_bench", side_effect=[2, library_ms]),
        mock.patch.object(choices, "get_cache_manager") as manager,
        mock.patch.object(torch.ops.aten, name, mock.Mock(side_effect=library)) as called,
    ):
        manager.return_value.get_file.return_value = None
        model = DeviceModel(spec, weights, options, CARD, tries_flash=True)
        at_start = called.call_count
        if sequences:
            batch = scattered_batch(sequences, options.block_size)
            expected = reference_step(spec, batch, options.block_size, DTYPE, CARD.device)
            _, inputs = model.padding.pad(batch)
            model.stage(inputs)
            model.forward(inputs, expected.pool.clone())
            wanted = Decoder(spec, weights, ReferenceKernels(spec)).forward(expected)
            expect_close("the logits", model.logits[: len(sequences)], wanted, DTYPE)
    return at_start, called.call_count - at_start


def test_long_chunks_take_flash_attention_and_the_rest_of_their_step_does_not(interpreted):
    assert interpreted(library_calls, MIXED) == (2, 2 * 2)  # two chunks in two layers


def test_a_context_beyond_the_room_for_its_copy_does_not(interpreted):
    assert interpreted(library_calls, [(10, 40), (10, 39)]) == (2, 2)


def test_a_step_that_runs_in_a_graph_does_not(interpreted):
    assert interpreted(library_calls, [(11, 37)]) == (2, 0)


@pytest.mark.parametrize(
    "library",
    [{"library": masked_from_the_first_key}, {"library": NotImplementedError}, {"library_ms": 3}],
)
def test_a_kernel_that_is_wrong_missing_or_slower_is_not_used(interpreted, library):
    assert interpreted(library_calls, MIXED, **library)[1] == 0


@pytest.mark.parametrize("cache", [{"window": 16}, {"has_8_bit_kv": True}])
def test_it_is_not_tried_on_a_cache_that_it_cannot_read(interpreted, cache):
    assert interpreted(library_calls, [], **cache) == (0, 0)
