"""The ledger and the roofline, against published models and against what an engine holds."""

import dataclasses
import json
import random
import re

import pytest
import torch

from splitserve.backends.checks.synthetic import LLAMA_8B
from splitserve.backends.cpu.runner import CpuRunner
from splitserve.backends.reference import ReferenceKernels
from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.engine.ranks import Ranks
from splitserve.engine.runner import RunnerOptions
from splitserve.models.decoder import Decoder
from splitserve.models.description import describe
from splitserve.models.quantisation import INT8_AT_LOAD
from splitserve.models.spec import MoeConfig, load_spec
from splitserve.models.weights import SafetensorsWeights
from splitserve.tools.planner.footprint import Experts, Footprint
from splitserve.tools.planner.roofline import at_lengths, busiest_experts, estimate
from support.checkpoints import write_checkpoint
from support.planning import A100, DEEPSEEK_V3, GPT_OSS_20B, LLAMA, QWEN3_NEXT, plan

SHARED = {"dtype": "bfloat16", "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_70B = SHARED | {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 8192}
LLAMA_70B |= {"intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64}
LLAMA_70B |= {"max_position_embeddings": 8192}
MIXTRAL = SHARED | {"model_type": "mixtral", "vocab_size": 32_000, "hidden_size": 4096}
MIXTRAL |= {"intermediate_size": 14_336, "num_hidden_layers": 32, "sliding_window": None}
MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2}
QWEN3_30B = SHARED | {"model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048}
QWEN3_30B |= {"num_hidden_layers": 48, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MISTRAL = MIXTRAL | {"model_type": "mistral", "sliding_window": 4096}
H100_BYTES = (79.6 * 0.9 - 2) * 2**30


@pytest.fixture
def ledger(tmp_path):
    def said(config, *flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return plan("--model", tmp_path, "--hardware", "h100", "--ledger", *flags)[1]

    return said


@pytest.mark.parametrize(
    ("config", "ranks", "figures"),
    [
        (LLAMA_70B, 4, ["70.55 billion, 131.41 GiB", "327,680 bytes", "on a rank 81,920 bytes p"]),
        (MIXTRAL, 2, ["46.70 billion", "active 12.88 billion, with 2 of 8 experts"]),
        (QWEN3_30B, 8, ["30.53 billion", "active 3.35", "24,576 bytes, since 2 ranks hold each"]),
    ],
)
def test_published_models_have_their_published_sizes(ledger, config, ranks, figures):
    said = ledger(config, "--tensor-parallel-size", ranks)
    assert [figure for figure in figures if figure not in said] == []


def test_each_role_has_the_pool_that_its_first_rank_has_room_for(ledger):
    sizes = "--prefill-tensor-parallel-size", 2, "--decode-tensor-parallel-size", 8
    flags = *sizes, "--quantization", "int8", "--kv-cache-dtype", "fp8", "--length", 4096
    said = ledger(LLAMA_70B, *flags)
    layers, tables, token_bytes = 80 * 855_638_016, 2 * 128_256 * 8192, 80 * 2 * 8 * 132
    for role, ranks in (("prefill", 2), ("decode", 8)):
        first_bytes = (layers / ranks + tables) * (1 + 4 / 128)
        tokens = int((H100_BYTES - first_bytes) / (token_bytes / ranks))
        memory = re.search(rf"Memory of a worker \({role}\).*? blocks of 16", said)[0]
        assert f"{first_bytes / 2**30:.2f} GiB on the first" in memory
        assert f"on each rank: {tokens:,} tokens" in memory
        transfer_ms = 4096 * token_bytes / (2 * 25e6)  # the two prefill GPUs' links are the limit
        row = re.search(rf"its length \({role}\).*? 4,096 \S+ (\S+) (\S+)", said).groups()
        assert row == (f"{tokens // 4096:,}", f"{transfer_ms:.3g}")


def test_a_model_that_does_not_fit_is_told_ways_that_do(ledger):
    with pytest.raises(SplitserveError, match=r"the weights take 131\.4 GiB") as refusal:
        ledger(LLAMA_70B)
    ways = re.findall(r"(?:(int\d)\D*)?size of (\d) \(a pool of ([\d,]+)", str(refusal.value))
    assert [way[:2] for way in ways] == [("", "2"), ("int8", "1"), ("int4", "1")]
    for (_, ranks, tokens), kind in zip(ways, ("none", "int8"), strict=False):
        said = ledger(LLAMA_70B, "--tensor-parallel-size", ranks, "--quantization", kind)
        assert re.search(rf"pool [^:]+: {tokens} tokens", said)
    long = LLAMA_70B | {"max_position_embeddings": 131_072}
    with pytest.raises(SplitserveError, match="131,072 tokens: choose a tensor-parallel size of 4"):
        ledger(long, "--tensor-parallel-size", 2, "--max-model-len", 131_072)


def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(ledger):
    with pytest.raises(SplitserveError, match=r"size of 16 does not divide .* do: 1, 2, 4, 8$"):
        ledger(MIXTRAL, "--decode-tensor-parallel-size", 16)


def test_a_window_saves_time_memory_and_transfer_once_a_sequence_outgrows_it(ledger):
    lengths = "--length", 4096, "--length", 32_768
    windowed = ledger(MISTRAL, *lengths)
    full = ledger(MISTRAL | {"sliding_window": None}, *lengths)
    assert "4,096 tokens in 32 layers" in windowed and "window" not in full.split("Memory")[1]
    (*ours, windowed_ms), (*others, full_ms) = (said.split()[-10:] for said in (windowed, full))
    assert ours[:5] == others[:5]
    assert (ours[6], others[6]) == ("516", "4,096"), "MiB: the window, and two blocks of 2 MiB"
    assert ours[8] == ours[3], "a hand-off moves the window and no more"
    saved_ms = (32_768 - 4096) ** 2 / 2 * 4 * 32 * 4096 / (0.4 * 989e9)
    assert int(full_ms.replace(",", "")) - int(windowed_ms) == pytest.approx(saved_ms, abs=1)


def test_a_stream_reads_only_the_window_in_the_layers_that_have_one():
    spec = dataclasses.replace(LLAMA_8B, sliding_window=1000, full_layers=frozenset(range(8)))
    price = at_lengths(A100, spec, [(9950, 100)]).step.ms_per_attended_token
    assert 10_000 * price == pytest.approx((2500 + 750) * A100.step.ms_per_attended_token)


def last_row(said):
    """MiB on a rank, sequences in a pool, and the milliseconds of a transfer."""
    return [float(figure.replace(",", "")) for figure in said.split()[-4:-1]]


def test_a_latent_cache_is_whole_on_every_rank(ledger):
    flags = "--quantization", "int8", "--length", 32_768, "--tensor-parallel-size"
    size_bytes = 32_768 * 61 * 576 * 2
    for ranks in (16, 32):
        mib, _, transfer_ms = last_row(ledger(DEEPSEEK_V3, *flags, ranks))
        assert (mib, transfer_ms) == (size_bytes / 2**20, round(size_bytes / 25e6, 1))


def test_windowed_layers_hold_and_move_only_their_window(ledger):
    mib, _, transfer_ms = last_row(ledger(GPT_OSS_20B, "--length", 16_384))
    assert mib == round((16_384 + 128 + 2 * 16) * 12 * 2048 / 2**20)
    assert transfer_ms == round((16_384 + 128) * 12 * 2048 / 25e6, 1)


def test_a_state_is_a_fixed_cost_of_a_sequence(ledger):
    state_mib = 36 * 4 * (32 * 128**2 + 3 * 8192) / 2 / 2**20
    for tokens in (16, 4096):
        said = ledger(
            QWEN3_NEXT, "--tensor-parallel-size", 2, "--quantization", "int8", "--length", tokens
        )
        assert last_row(said)[0] == pytest.approx(state_mib + tokens * 12 * 1024 / 2**20, abs=0.25)


def test_a_stream_reads_and_writes_its_state_at_any_length(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_NEXT))
    spec = describe(tmp_path)
    plain = estimate("h200", spec, Config(), 2)
    for tokens in (100, 10_000):
        price = at_lengths(plain, spec, [(tokens - 10, 20)]).step.ms_per_attended_token
        moved_bytes = tokens * 12 * 1024 + 36 * 4 * (32 * 128**2 + 3 * 8192)
        assert tokens * price == pytest.approx(moved_bytes / (0.8 * 4800e6))


def test_sparse_attention_reads_its_top_k_and_all_the_indexers_keys(tmp_path):
    config = DEEPSEEK_V3 | {"model_type": "deepseek_v32", "index_topk": 2048}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = describe(tmp_path)
    hardware = at_lengths(estimate("h200", spec, Config(), 16), spec, [(99_990, 20)])
    read_bytes = 61 * 2 * (2048 * 576 + 100_000 * 128)
    assert 100_000 * hardware.step.ms_per_attended_token == pytest.approx(read_bytes / 3840e6)


@pytest.mark.parametrize("config", [LLAMA, QWEN3_30B])
def test_a_model_has_the_same_roofline_on_both_paths(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    tuned, general = (
        estimate("h100", describe(tmp_path, model_impl=path), Config(), 2)
        for path in ("auto", "transformers")
    )
    assert general.pool_tokens == pytest.approx(tuned.pool_tokens, rel=0.001)
    for work in ((1, 1000), (64, 64_000), (0, 0, 8192, 8192**2 / 2)):
        costs = [hardware.step.cost().predict_ms(*work) for hardware in (tuned, general)]
        assert costs[1] == pytest.approx(costs[0], rel=0.01)


def tensors(part):
    if dataclasses.is_dataclass(part):
        part = vars(part)
    if isinstance(part, dict | list | tuple):
        return [t for p in (part.values() if isinstance(part, dict) else part) for t in tensors(p)]
    return [] if part is None else [part]


@pytest.mark.parametrize("variant", ["llama3", "qwen3-moe"])
def test_a_footprint_is_what_an_engines_ranks_hold(tmp_path, variant):
    spec = load_spec(write_checkpoint(tmp_path, variant))
    for count, has_8_bit_kv in ((1, False), (1, True), (2, False), (4, True)):
        footprint, held = Footprint.of(spec, count, 4), []
        for index in (0, count - 1):
            kernels = ReferenceKernels(spec.per_rank(count))
            model = Decoder(spec, SafetensorsWeights(tmp_path), kernels, Ranks(index, count))
            matrices = set(tensors([model.embedding, model.head, model.layers]))
            held.append(sum(matrix.nbytes for matrix in matrices if matrix.dim() == 2))
        assert held[0] == footprint.first_rank_bytes
        assert count == 1 or held[1] == footprint.layer_bytes
        options = RunnerOptions(
            dtype=torch.float32,
            has_8_bit_kv=has_8_bit_kv,
            ranks=Ranks(0, count),
            block_size=16,
            max_model_len=64,
            max_num_seqs=2,
            max_num_batched_tokens=16,
        )
        runner = CpuRunner(spec, SafetensorsWeights(tmp_path), options)
        layout = spec.cache_layout(16, options.kv_value_bytes, count)
        assert runner.allocate_pool(4).nbytes == 4 * layout.block_bytes
        runner.close()


@pytest.mark.parametrize(("ranks", "tokens"), [(1, 1), (1, 16), (4, 1), (4, 16), (8, 500)])
def test_the_experts_that_a_step_reads_are_those_of_random_routing(ranks, tokens):
    rng, most = random.Random(0), []
    for _ in range(20_000 // (tokens + 50)):
        picked = {expert for _ in range(tokens) for expert in rng.sample(range(128), 8)}
        most.append(max(sum(e % ranks == rank for e in picked) for rank in range(ranks)))
    expected = busiest_experts(Experts(experts=128, per_token=8), ranks, tokens)
    assert expected == pytest.approx(sum(most) / len(most), rel=0.05)


def test_a_mixture_reads_its_active_experts_for_one_token_and_all_for_many():
    mixture = MoeConfig(experts=8, per_token=2, width=14_336 // 2)
    cost = estimate("a100", dataclasses.replace(LLAMA_8B, mixture=mixture), Config()).step.cost()
    dense = A100.step.cost()  # which has as many active weights
    unread_ms = 2 * 6 * 32 * 3 * 4096 * mixture.width / (0.8 * 2039e6)
    assert cost.predict_ms(1, 0) == pytest.approx(dense.predict_ms(1, 0), rel=0.001)
    assert cost.predict_ms(64, 0) == pytest.approx(dense.predict_ms(64, 0) + unread_ms, rel=0.001)
    assert cost.predict_ms(8192, 0) == pytest.approx(dense.predict_ms(8192, 0), rel=0.001)


def test_quantisation_shortens_reads_and_not_multiplies():
    spec = dataclasses.replace(LLAMA_8B, quantisation=INT8_AT_LOAD)
    small, plain = estimate("a100", spec, Config(kv_cache_dtype="fp8")), A100
    costs = small.step.cost(), plain.step.cost()
    assert costs[0].predict_ms(1, 0) - 1 == pytest.approx((costs[1].predict_ms(1, 0) - 1) * 33 / 64)
    assert costs[0].prompt_ms(0, 8192, 8192) == pytest.approx(costs[1].prompt_ms(0, 8192, 8192))
    attended = small.step.ms_per_attended_token / plain.step.ms_per_attended_token
    assert attended == pytest.approx(132 / 256)


def test_ranks_share_the_layers_and_pay_for_two_all_reduces_in_each():
    def prefill_ms(hardware, ranks):
        return estimate(hardware, LLAMA_8B, Config(), ranks).step.cost().prompt_ms(0, 8192, 8192)

    free_ms = prefill_ms("a100,reduce_gb_per_s=1e6", 4)
    assert free_ms == pytest.approx(1 + 64 * 0.01 + (prefill_ms("a100", 1) - 1) / 4, rel=0.001)
    sent_bytes = 64 * 2 * 3 / 4 * 8192 * 4096 * 2
    assert prefill_ms("a100", 4) - free_ms == pytest.approx(sent_bytes / (0.8 * 300e6), rel=0.001)


def test_a_float32_checkpoint_is_planned_for_a_gpu_in_bfloat16(ledger):
    assert ledger(MISTRAL | {"dtype": "float32"}) == ledger(MISTRAL)
