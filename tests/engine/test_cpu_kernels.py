"""The CPU kernels' logits against the reference's, and against their own in other batches."""

import contextlib
import itertools
import mmap

import numpy as np
import pytest
import torch

from splitserve.engine.batch import Batch, greedy_sampling
from splitserve.engine.kernels.cpu.runner import CpuRunner
from splitserve.engine.kernels.reference import ReferenceKernels, ReferenceStep
from splitserve.engine.models.decoder import Decoder
from splitserve.engine.models.rope import rope_table
from splitserve.engine.runner import RunnerOptions
from splitserve.model_spec import ModelSpec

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
}


def make_spec(**overrides):
    sizes = {"vocab_size": 131, "hidden_size": 96, "intermediate_size": 136, "layers": 2}
    sizes |= {"heads": 6, "kv_heads": 2, "head_dim": 64, "max_positions": 1024}
    rope = {"rope_type": "default", "rope_theta": 1e4}
    return ModelSpec(norm_eps=1e-5, rope=rope, **(sizes | overrides))


def random_weights(name, *shape):
    values = torch.from_numpy(np.random.default_rng(list(name.encode())).normal(size=shape))
    return (values / shape[1] ** 0.5 if len(shape) == 2 else 1 + values / 5).bfloat16()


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


def cpu_logits(spec, dtype, block_size=16, chunk_sizes=(1000,), threads=1, first_block=0):
    """Every token's logits, with each step taking the next chunk size from each sequence."""
    options = RunnerOptions(
        dtype=dtype,
        block_size=block_size,
        max_model_len=spec.max_positions,
        max_num_seqs=sum(LENGTHS),
        max_num_batched_tokens=sum(LENGTHS),
        threads=threads,
    )
    tables = [table + first_block for table in shuffled_tables(block_size)]
    logits, start = [[] for _ in LENGTHS], 0
    with contextlib.closing(CpuRunner(spec, random_weights, options)) as runner:
        pool = runner.allocate_pool(first_block + sum(map(len, tables)))
        assert pool.data_ptr() % mmap.PAGESIZE == 0
        pool[first_block:] = float("nan")
        sizes = itertools.cycle(chunk_sizes)
        while start < max(LENGTHS):
            end = start + next(sizes)
            chunks = [(s, start, min(end, n)) for s, n in enumerate(LENGTHS) if start < n]
            batch = make_batch(chunks, tables, block_size, spec.vocab_size)
            runner.launch(batch)
            runner.sample(greedy_sampling(len(batch.sample_rows)))()
            rows = runner._recorder.buffers["logits"][:, : spec.vocab_size]
            for (s, _, _), span in zip(chunks, itertools.pairwise(batch.query_starts), strict=True):
                logits[s].append(rows[slice(*span)].clone())
            start = end
    return torch.cat([rows for sequence in logits for rows in sequence])


def assert_matches_reference(spec, dtype, **options):
    tables = shuffled_tables(16)
    batch = make_batch([(s, 0, n) for s, n in enumerate(LENGTHS)], tables, 16, spec.vocab_size)
    shape = (sum(map(len, tables)), spec.kv_heads, spec.layers, 2, 16, spec.head_dim)
    step = ReferenceStep(batch, torch.zeros(shape, dtype=dtype), rope_table(spec, max(LENGTHS)))
    expected = Decoder(spec, random_weights, ReferenceKernels(spec)).forward(step)
    actual = cpu_logits(spec, dtype, **options)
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
@pytest.mark.parametrize("shape", ["odd-sizes", "uneven-heads", "deep-matrices"])
def test_logits_do_not_depend_on_batch_chunks_or_threads(shape, dtype):
    spec = make_spec(**SHAPES[shape])
    whole = cpu_logits(spec, dtype)
    assert torch.equal(whole, cpu_logits(spec, dtype, chunk_sizes=(1,)))
    assert torch.equal(whole, cpu_logits(spec, dtype, chunk_sizes=(5, 97, 2, 31), threads=3))


def test_blocks_beyond_4_gib_are_reached():
    spec = make_spec()
    first_block = 2**32 // (spec.kv_values_per_token * 16 * 2) + 1
    far = cpu_logits(spec, torch.bfloat16, first_block=first_block)
    assert torch.equal(far, cpu_logits(spec, torch.bfloat16))
