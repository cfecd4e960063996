"""The CPU kernels' logits against the reference's, and against their own in other batches."""

import contextlib
import dataclasses
import functools
import itertools
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from splitserve.backends.checks.synthetic import without_freed_blocks
from splitserve.backends.cpu.runner import CpuRunner
from splitserve.backends.reference import ReferenceKernels, ReferenceStep
from splitserve.engine.batch import NO_BLOCK, Batch, greedy_sampling
from splitserve.engine.ranks import Ranks
from splitserve.engine.runner import RunnerOptions
from splitserve.models.decoder import Decoder
from splitserve.models.quantised import Quantised, to_int8
from splitserve.models.rope import rope_table
from splitserve.models.spec import ModelSpec, MoeConfig

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.08, torch.float16: 5e-3}
LENGTHS = (531, 35, 2)  # the first crosses two of attention's spans
SHAPES = {
    "odd-sizes": {"hidden_size": 71, "intermediate_size": 45, "head_dim": 24, "qk_norm": True},
    "narrow-heads": {"head_dim": 16, "heads": 7, "kv_heads": 1, "qkv_bias": True},
    "wide-heads": {"head_dim": 256, "heads": 2, "kv_heads": 2, "tied_embeddings": True},
    "uneven-heads": {"head_dim": 80, "heads": 5, "kv_heads": 5, "out_bias": True},
    "huge-group": {"head_dim": 16, "heads": 100, "kv_heads": 1, "layers": 1},
    "deep-matrices": {"hidden_size": 1100, "intermediate_size": 1300, "layers": 1},
    "window": {"sliding_window": 37, "full_layers": frozenset([0])},
    "wide-window": {"sliding_window": 270},
}
# Rounding flips a close pick now and then, so these are held to the reference in float32 alone.
MIXTURES = {
    "top-2": MoeConfig(experts=4, per_token=2, width=72),  # an expert gets more than a task's rows
    "top-3": MoeConfig(
        experts=20, per_token=3, width=40, is_normalised=False, dense_layers=frozenset([0])
    ),
}
CODINGS = ["int8", "int8-by-16", "int8-by-row", "fp8", "int4", "int4-reordered"]


def make_spec(**overrides):
    sizes = {"vocab_size": 131, "hidden_size": 96, "intermediate_size": 136, "layers": 2}
    sizes |= {"heads": 6, "kv_heads": 2, "head_dim": 64, "max_positions": 1024}
    rope = {"rope_type": "default", "rope_theta": 1e4}
    return ModelSpec(norm_eps=1e-5, rope=rope, **(sizes | overrides))


@functools.cache
def random_weights(name, *shape):
    values = torch.from_numpy(np.random.default_rng(list(name.encode())).normal(size=shape))
    return (values / shape[1] ** 0.5 if len(shape) == 2 else 1 + values / 5).bfloat16()


@functools.cache
def quantised_weights(coding, name, *shape):
    weight, rng = random_weights(name, *shape), np.random.default_rng(shape[-1])
    if len(shape) == 1 or name.endswith(".gate.weight"):
        return weight
    int8 = to_int8(weight, {"int8-by-16": 16, "int8-by-row": shape[1]}.get(coding, 64))
    if coding == "fp8":  # times 3.5 it reaches the largest value, and the rest are subnormal
        factors = torch.from_numpy(rng.choice(np.float32([3.5, 2**-11]), shape[1], p=[0.9, 0.1]))
        return Quantised((int8.values * factors).to(torch.float8_e4m3fn), int8.scales / 3.5, 64)
    if "int4" in coding:
        zeros = torch.from_numpy(rng.integers(6, 10, int8.scales.shape, np.uint8))
        levels = (int8.values / 16).round() + zeros.repeat_interleave(64, 1)[:, : shape[1]]
        order = torch.from_numpy(np.random.default_rng(0).permutation(shape[1])).int()
        order = order if "reordered" in coding and "embed" not in name else None
        return Quantised(
            levels.clamp(0, 15).byte(), (int8.scales * 16).half().float(), 64, zeros, order
        )
    return int8


def make_batch(chunks, tables, block_size, vocab_size):
    """`chunks` are (sequence, start, end), and every token is sampled."""
    rows = [(s, position) for s, start, end in chunks for position in range(start, end)]
    return Batch(
        token_ids=np.int32([(7 * s + p * p) % vocab_size for s, p in rows]),
        positions=np.int32([p for _, p in rows]),
        slots=np.int64([tables[s][p // block_size] * block_size + p % block_size for s, p in rows]),
        query_starts=np.int32(np.cumsum([0] + [end - start for _, start, end in chunks])),
        context_lens=np.int32([end for _, _, end in chunks]),
        table_starts=np.int32(np.cumsum([0] + [len(tables[s]) for s, _, _ in chunks])),
        block_tables=np.int32(np.concatenate([tables[s] for s, _, _ in chunks])),
        sample_rows=np.arange(len(rows), dtype=np.int32),
    )


def shuffled_tables(block_size):
    counts = [length // block_size + 1 for length in LENGTHS]
    return np.split(np.random.default_rng(0).permutation(sum(counts)), np.cumsum(counts)[:-1])


def cpu_logits(
    spec,
    dtype,
    block_size=16,
    chunk_sizes=(1000,),
    threads=1,
    first_block=0,
    weights=random_weights,
    frees_blocks=False,
    **options,
):
    """Every token's logits, with each step taking the next chunk size from each sequence."""
    options = RunnerOptions(
        dtype=dtype,
        block_size=block_size,
        max_model_len=spec.max_positions,
        max_num_seqs=sum(LENGTHS),
        max_num_batched_tokens=sum(LENGTHS),
        threads=threads,
        **options,
    )
    tables = [table + first_block for table in shuffled_tables(block_size)]
    logits, start = [[] for _ in LENGTHS], 0
    with contextlib.closing(CpuRunner(spec, weights, options)) as runner:
        pool = runner.allocate_pool(first_block + sum(map(len, tables)))
        assert pool.data_ptr() % mmap.PAGESIZE == 0
        pool[first_block:].view(torch.uint8).fill_(255)  # NaN in every format
        sizes = itertools.cycle(chunk_sizes)
        while start < max(LENGTHS):
            end = start + next(sizes)
            chunks = [(s, start, min(end, n)) for s, n in enumerate(LENGTHS) if start < n]
            batch = make_batch(chunks, tables, block_size, spec.vocab_size)
            if frees_blocks:
                held = batch.block_tables
                batch = without_freed_blocks(batch, block_size, spec.sliding_window)
                freed = batch.block_tables == NO_BLOCK
                pool.view(torch.uint8)[held[freed].tolist()] = 255
                batch.block_tables[freed] = -(2**31)  # so far from the pool that a read faults
            runner.launch(batch)
            samples = 0 if options.ranks.index else len(batch.sample_rows)
            runner.sample(greedy_sampling(samples))()
            rows = runner.logits(samples) if samples else torch.empty(0)
            for (s, _, _), span in zip(chunks, itertools.pairwise(batch.query_starts), strict=True):
                logits[s].append(rows[slice(*span)])
            start = end
    return torch.cat([rows for sequence in logits for rows in sequence])


_references = {}


def reference_logits(spec, dtype, weights=random_weights, kv_dtype=None):
    """Many tests share one, so each is computed once. A spec cannot be hashed, but its text can."""
    key = repr((spec, dtype, weights, kv_dtype))
    if key not in _references:
        _references[key] = run_reference(spec, dtype, weights, kv_dtype)
    return _references[key]


def run_reference(spec, dtype, weights, kv_dtype):
    tables = shuffled_tables(16)
    batch = make_batch([(s, 0, n) for s, n in enumerate(LENGTHS)], tables, 16, spec.vocab_size)
    shape = (sum(map(len, tables)), spec.kv_heads, spec.layers, 2, 16, spec.head_dim)
    step = ReferenceStep(batch, torch.zeros(shape, dtype=dtype), rope_table(spec, max(LENGTHS)))
    return Decoder(spec, weights, ReferenceKernels(spec, kv_dtype=kv_dtype)).forward(step)


def assert_matches_reference(spec, dtype, weights=random_weights, **options):
    expected = reference_logits(spec, dtype, weights)
    actual = cpu_logits(spec, dtype, weights=weights, **options)
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_any_shape_matches_the_reference(shape, dtype):
    assert_matches_reference(make_spec(**SHAPES[shape]), dtype, chunk_sizes=(1, 200, 3), threads=2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block_size", [1, 2, 4, 8, 32, 256])
def test_any_block_size_matches_the_reference(block_size, dtype):
    spec = make_spec(head_dim=24)
    assert_matches_reference(spec, dtype, block_size=block_size, chunk_sizes=(1, 200, 3))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", ["odd-sizes", "uneven-heads", "deep-matrices", "window"])
def test_logits_do_not_depend_on_batch_chunks_or_threads(shape, dtype):
    assert_invariant(make_spec(**SHAPES[shape]), dtype)


@pytest.mark.parametrize(
    ("dtype", "block_size", "window", "has_8_bit_kv"),
    [
        (torch.float32, 16, 3, False),
        (torch.float32, 1, 270, False),
        (torch.bfloat16, 2, 37, False),
        (torch.bfloat16, 64, 20, False),
        (torch.float16, 4, 1, True),
        (torch.float32, 32, 5, True),
    ],
    ids=str,
)
def test_freeing_the_blocks_before_a_window_changes_no_bit(dtype, block_size, window, has_8_bit_kv):
    spec = make_spec(head_dim=24, sliding_window=window)
    logits = functools.partial(cpu_logits, spec, dtype, block_size, has_8_bit_kv=has_8_bit_kv)
    assert torch.equal(logits(), logits((1, 1, 97, 2, 31), frees_blocks=True))


def assert_invariant(spec, dtype, **options):
    logits = functools.partial(cpu_logits, spec, dtype, **options)
    whole = logits()
    assert torch.equal(whole, logits(chunk_sizes=(1,)))
    assert torch.equal(whole, logits(chunk_sizes=(5, 97, 2, 31), threads=3))


@pytest.mark.parametrize("shape", ["odd-sizes", "deep-matrices"])
@pytest.mark.parametrize("coding", CODINGS)
def test_quantised_weights_match_their_widened_selves(coding, shape):
    spec, weights = make_spec(**SHAPES[shape]), functools.partial(quantised_weights, coding)
    assert_matches_reference(spec, torch.float32, weights, chunk_sizes=(1, 200, 3), threads=2)
    error = cpu_logits(spec, torch.bfloat16, weights=weights) - reference_logits(
        spec, torch.bfloat16, weights
    )
    # Inputs in int8 are off by 0.5% at each of some ten products; the logits' deviation is 1.
    assert error.std() < 0.025 and error.abs().max() < 0.2


@pytest.mark.parametrize("coding", ["plain", "int8", "int4-reordered"])
@pytest.mark.parametrize("mixture", MIXTURES)
def test_experts_match_the_reference(mixture, coding):
    spec = make_spec(mixture=MIXTURES[mixture])
    weights = random_weights if coding == "plain" else functools.partial(quantised_weights, coding)
    assert_matches_reference(spec, torch.float32, weights, chunk_sizes=(1, 500, 3), threads=2)
    error = cpu_logits(spec, torch.bfloat16, weights=weights) - reference_logits(
        spec, torch.bfloat16, weights
    )
    assert error.abs().median() < 0.025


@pytest.mark.parametrize("block_size", [1, 4, 16, 256])
@pytest.mark.parametrize("shape", ["odd-sizes", "uneven-heads", "window"])
def test_8_bit_kv_matches_the_reference_in_any_block_size(shape, block_size):
    """A value on the edge may round either way, so most rows agree closely and all roughly."""
    spec = make_spec(**SHAPES[shape])
    actual = cpu_logits(spec, torch.float32, block_size, (1, 200, 3), has_8_bit_kv=True)
    error = (actual - reference_logits(spec, torch.float32, kv_dtype=torch.int8)).abs()
    loss = (actual - reference_logits(spec, torch.float32)).abs()
    assert error.mean() < loss.mean() / 10 and error.max() < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("coding", CODINGS)
def test_a_lone_row_times_quantised_weights_has_the_bits_of_a_row_in_a_batch(coding, dtype):
    weights = functools.partial(quantised_weights, coding)
    logits = functools.partial(cpu_logits, make_spec(**SHAPES["deep-matrices"]), dtype)
    # The longest sequence runs alone at the end.
    ends_alone = (max(LENGTHS) - 3, 1, 1, 1)
    assert torch.equal(logits(weights=weights), logits(chunk_sizes=ends_alone, weights=weights))


@pytest.mark.parametrize("coding", ["int8", "int4"])
def test_quantised_experts_and_kv_do_not_depend_on_the_batch(coding):
    spec = make_spec(mixture=MIXTURES["top-3"])
    weights = functools.partial(quantised_weights, coding)
    assert_invariant(spec, torch.bfloat16, weights=weights, has_8_bit_kv=True)


@pytest.mark.parametrize("coding", ["plain", "int4"])
@pytest.mark.parametrize("count", [2, 4])
def test_ranks_give_what_one_does(count, coding):
    """With 4 there are more ranks than KV heads, and the cuts go through groups."""
    spec = make_spec(heads=4, head_dim=48, intermediate_size=320, out_bias=True, qkv_bias=True)
    spec = dataclasses.replace(spec, mixture=MIXTURES["top-3"])
    weights = random_weights if coding == "plain" else functools.partial(quantised_weights, coding)
    parts, together = [None] * count, threading.Barrier(count, timeout=300)

    def all_reduce(index, tensor):
        parts[index] = tensor.clone()
        together.wait()
        tensor.copy_(sum(parts))
        together.wait()

    def run(index):
        ranks = Ranks(index, count, functools.partial(all_reduce, index))
        return cpu_logits(spec, torch.float32, 16, (1, 200, 3), weights=weights, ranks=ranks)

    with ThreadPoolExecutor(count) as threads:
        actual, *_ = threads.map(run, range(count))
    expected = reference_logits(spec, torch.float32, weights)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_blocks_beyond_4_gib_are_reached():
    spec = make_spec()
    first_block = 2**32 // (spec.kv_values_per_token * 16 * 2) + 1
    far = cpu_logits(spec, torch.bfloat16, first_block=first_block)
    assert torch.equal(far, cpu_logits(spec, torch.bfloat16))
