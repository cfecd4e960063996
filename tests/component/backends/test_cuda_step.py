"""The general path's step with the Triton kernels against itself without, in the interpreter."""

import dataclasses

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.gpu import general_attention
from benchmarks.gpu.timing import CardLimits
from splitserve.backends.checks.comparisons import CheckError
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.step_attention import StepAttention
from splitserve.backends.torch import readers
from splitserve.backends.torch.states import StatePiece
from splitserve.core.errors import StartupError
from splitserve.models.cache_plan import AttentionCache, LatentCache
from splitserve.tools.doctor.published_layers import Layer
from splitserve.tools.doctor.step_checks import RECURRENCES, check_layer, check_recurrence

CARD = Card(device=torch.device("cpu"), capability=80, processors=8, shared_bytes=166_912)
MIXED = [(1, 1), (1, 150), (3, 64), (20, 97)]  # (new tokens, context length)
LONG = [(1, 700)]  # which is split
NARROW_VALUES = AttentionCache(heads=2, key_dim=24, value_dim=12)
WINDOW = AttentionCache(heads=1, key_dim=16, value_dim=40, window=19)
CHUNKS = dataclasses.replace(WINDOW, window=44, is_chunked=True)
LATENT = LatentCache(latent_dim=24, rope_dim=8)
SPARSE = Layer(19, dataclasses.replace(LATENT, index_dim=20), index_heads=3, top_k=40)
CASES = {
    "narrow values": (Layer(6, NARROW_VALUES), [MIXED]),
    "sinks": (Layer(4, NARROW_VALUES, has_sinks=True), [MIXED[:2], LONG]),
    "window, sinks and cap": (Layer(3, WINDOW, has_sinks=True, softcap=2.0), [MIXED]),
    "split window": (Layer(1, dataclasses.replace(WINDOW, window=300), has_sinks=True), [LONG]),
    "chunks": (Layer(2, CHUNKS), [[*MIXED, (1, 45), (50, 131)]]),
    "split chunk": (Layer(1, dataclasses.replace(CHUNKS, window=300)), [[(1, 590)], [(2, 601)]]),
    "heads of 512": (Layer(2, AttentionCache(heads=1, key_dim=512, value_dim=512)), [MIXED[2:]]),
    "latent": (Layer(5, LATENT), [MIXED, LONG]),
    "latent with no rope": (Layer(2, LatentCache(latent_dim=32, rope_dim=0)), [MIXED[2:]]),
    "latent of 512 + 64": (Layer(40, LatentCache(latent_dim=512, rope_dim=64)), [[(2, 260)]]),
    "sparse": (SPARSE, [[(1, 1), (1, 150), (4, 42)], [(2, 2)]]),
    "split sparse": (SPARSE._replace(heads=2, top_k=270), [[(1, 1100)], [(1, 280), (1, 9)]]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_layer_attends_as_it_does_in_plain_torch(interpreted, case):
    interpreted(check_layer, CARD, torch.float32, *CASES[case])


@pytest.mark.parametrize(
    ("case", "block_size"), [("narrow values", 1), ("chunks", 64), ("latent", 4), ("sparse", 256)]
)
def test_any_block_size_works_in_16_bits(interpreted, case, block_size):
    interpreted(check_layer, CARD, torch.float16, *CASES[case], block_size)


@pytest.mark.parametrize(
    ("case", "dtype", "capability"),
    [
        ("narrow values", torch.float32, 80),
        ("window, sinks and cap", torch.float16, 89),
        ("latent", torch.float32, 80),
        ("sparse", torch.float16, 80),
    ],
    ids=str,
)
def test_fp8_rows_are_read_with_their_scales(interpreted, case, dtype, capability):
    card, (layer, _) = dataclasses.replace(CARD, capability=capability), CASES[case]
    interpreted(check_layer, card, dtype, layer, [[(1, 1), (6, 50)]], 4, has_8_bit_kv=True)


def test_fp8_rows_that_would_misalign_their_scales_are_refused():
    layer = Layer(1, AttentionCache(heads=1, key_dim=16, value_dim=18))
    with pytest.raises(StartupError, match="--block-size of at least 4 for heads of 18"):
        check_layer(CARD, torch.float32, layer, [[(1, 1)]], 1, has_8_bit_kv=True)


def check_with_long_chunks_expanded(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "_MOST_ABSORBED_TOKENS", 3)
        check_layer(*arguments)


def test_long_chunks_are_expanded_beside_absorbed_ones(interpreted):
    batches = [MIXED, MIXED[3:]]
    interpreted(check_with_long_chunks_expanded, CARD, torch.float32, Layer(5, LATENT), batches)


def check_with_wrong_results(kernel, layer):
    right = getattr(StepAttention, kernel)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepAttention, kernel, lambda *arguments: right(*arguments).roll(1, -1))
        check_layer(CARD, torch.float32, layer, [[(1, 50)]])


@pytest.mark.parametrize(
    ("kernel", "layer", "message"),
    [
        ("attend", Layer(1, WINDOW), "relative error"),
        ("attend_latent", Layer(1, LATENT), "relative error"),
        ("index_scores", SPARSE, "the indexer"),
    ],
    ids=["attend", "attend_latent", "index_scores"],
)
def test_the_step_uses_each_kernel_so_a_wrong_one_fails_the_check(
    interpreted, kernel, layer, message
):
    with pytest.raises(CheckError, match=message):
        interpreted(check_with_wrong_results, kernel, layer)


@pytest.mark.parametrize("name", RECURRENCES)
def test_the_check_of_a_recurrence_allows_for_rounding(name):
    check_recurrence(CARD, torch.float32, name, heads=2, dim=128)


def test_the_check_of_a_recurrence_finds_a_state_that_is_lost(monkeypatch):
    read = StatePiece.read
    monkeypatch.setattr(StatePiece, "read", lambda *arguments: 0 * read(*arguments))
    with pytest.raises(CheckError, match=r"Mamba-2 of \(1, 1, 70, 3\)"):
        check_recurrence(CARD, torch.float32, "Mamba-2", heads=2, dim=16)


def figures_without_a_clock(layers):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(general_attention, "DEPTH", 2)
        patch.setattr(general_attention, "replay_ms", lambda work: work() or 2.0)
        ceilings, shapes = CardLimits(bytes_per_s=1e3, flops_per_s=1e4), [(2, 1, 50), (1, 30, 30)]
        figures = general_attention.general_attention_figures
        return list(figures(CARD, ceilings, layers, shapes, torch.float16))


def test_the_benchmark_runs_each_kernel_and_counts_only_the_keys_that_are_seen(interpreted):
    layers = {"window": Layer(2, WINDOW, has_sinks=True), "sparse": SPARSE._replace(heads=2)}
    figures = interpreted(figures_without_a_clock, layers)
    window_pairs, sparse_pairs = sum(range(20)) + 11 * 19, sum(range(31))
    assert [(figure.limit, figure.limit_ms) for figure in figures] == [
        ("bandwidth", pytest.approx(2 * 19 * (16 + 40) * 2)),
        ("matrix rate", pytest.approx(2 * window_pairs * 2 * (16 + 40) / 10)),
        ("bandwidth", pytest.approx(2 * 40 * (24 + 8) * 2)),
        ("matrix rate", pytest.approx(2 * sparse_pairs * 2 * (32 + 24) / 10)),
    ]
