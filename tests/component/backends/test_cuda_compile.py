"""Compiles a step's kernels for real cards, with the arguments that the launches give."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget

from splitserve.backends.checks.synthetic import (
    Form,
    RandomWeights,
    scattered_batch,
    server_options,
    small_spec,
)
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.fp8_product import fp8_product
from splitserve.backends.cuda.model import DeviceModel
from splitserve.backends.cuda.panels import to_panels
from splitserve.backends.cuda.step_attention import StepAttention
from splitserve.engine.batch import greedy_sampling
from splitserve.models.cache_plan import LatentCache, plan_cache
from splitserve.models.spec import MoeConfig
from splitserve.tools.doctor.published_layers import LAYERS

SHARED_BYTES = {80: 166_912, 86: 101_376, 90: 232_448}
INT4 = Form("int4", is_reordered=True)
# A dense layer and one of experts. With equal widths, they need fewer kernels.
EVERY_FEATURE = {
    "has_8_bit_kv": True,
    "hidden_size": 256,
    "intermediate_size": 256,
    "heads": 2,
    "kv_heads": 1,
    "sliding_window": 64,
    "mixture": MoeConfig(experts=4, per_token=2, width=256, dense_layers=frozenset({0})),
}


@pytest.fixture
def compiling(monkeypatch):
    """Gives a function that returns a card, and a set where launches put their compiled kernels."""

    def target(capability):
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{capability}",  # Triton caches kernels by device
            get_current_stream=lambda device: None,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        kernels = set()

        def compile_only(function, grid):
            return lambda *args, **kw: kernels.add(function.warmup(*args, grid=grid, **kw))

        monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
        card = Card(
            device=torch.device("cpu"),
            capability=capability,
            processors=100,
            shared_bytes=SHARED_BYTES[capability],
        )
        return card, kernels

    return target


@pytest.fixture
def compile_step(compiling):
    """Gives a function that compiles what a batch launches, and returns those kernels."""

    def build(capability, dtype, form=None, has_8_bit_kv=False, **shape):
        card, kernels = compiling(capability)
        weights = RandomWeights(card.device, dtype, form)
        options = server_options(dtype, has_8_bit_kv=has_8_bit_kv, max_model_len=4096)
        model = DeviceModel(small_spec(**shape), weights, options, card)

        def step(sequences):
            kernels.clear()
            batch = scattered_batch(sequences, 16)
            _, inputs = model.padding.pad(batch)
            model.stage(inputs)
            model.forward(inputs, model.new_pool(len(batch.block_tables)))
            model.sample(greedy_sampling(len(sequences)))
            return set(kernels)

        return step

    return build


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim"),
    [
        (90, torch.bfloat16, 128),
        (80, torch.bfloat16, 128),
        (86, torch.bfloat16, 256),
        (86, torch.float32, 256),
    ],
)
def test_every_kernel_compiles_and_fits_the_card(compile_step, capability, dtype, head_dim):
    step = compile_step(capability, dtype, head_dim=head_dim, qk_norm=True)
    assert_fit(step([(1, 40), (9, 9)]), capability)


@pytest.mark.parametrize(
    ("capability", "dtype", "form", "tokens"),
    [
        (90, torch.bfloat16, INT4, 1),
        (90, torch.bfloat16, INT4, 600),
        (90, torch.float16, INT4, 30),
        (90, torch.bfloat16, Form("int8"), 100),
        (90, torch.bfloat16, Form("fp8", None), 30),
        (90, torch.bfloat16, Form("fp8"), 100),
        (80, torch.bfloat16, Form("fp8"), 1),
        (86, torch.bfloat16, Form("int8"), 100),
    ],
    ids=str,
)
def test_quantised_layers_and_experts_fit_the_card_and_its_registers(
    compile_step, tmp_path, capability, dtype, form, tokens
):
    kernels = compile_step(capability, dtype, form, **EVERY_FEATURE)([(tokens, tokens)])
    assert_fit(kernels, capability)
    assert {"product", "_widen", "_route", "_combine"} <= {kernel.name for kernel in kernels}
    for kernel in kernels:
        if kernel.name == "product":
            assert ("wgmma" if capability == 90 else "mma.sync") in kernel.asm["ptx"]
            assert "cp.async" in kernel.asm["ptx"]  # it reads ahead
            assert spilled_bytes(kernel, tmp_path / "cubin") == 0


@pytest.mark.parametrize("group", [None, 128])
def test_one_kernel_rounds_any_number_of_tokens_to_fp8(compiling, monkeypatch, tmp_path, group):
    card, kernels = compiling(90)
    monkeypatch.setattr(torch, "_scaled_mm", lambda values, *_, **__: values)
    weight = RandomWeights(card.device, torch.bfloat16, Form("fp8", group))("a.b.c", 16, 14_336)
    for tokens in (1, 16, 47):
        x = torch.empty(tokens, weight.shape[1], dtype=torch.bfloat16)
        fp8_product(x, to_panels(weight, x.dtype, card.device))
    (kernel,) = kernels
    assert spilled_bytes(kernel, tmp_path / "cubin") == 0


def launch_layer(card, layer, sequences, dtype=torch.bfloat16, has_8_bit_kv=False):
    options, cache = server_options(dtype, has_8_bit_kv=has_8_bit_kv), layer.cache
    plan = plan_cache({"first": cache, "second": cache}, 16, options.kv_value_bytes)
    batch, pool = scattered_batch(sequences, 16), torch.empty(2, plan.layout.block_bytes).byte()
    kernels, tokens = StepAttention(batch, plan, pool, options, card), len(batch.positions)
    for name in plan.places:
        if not isinstance(cache, LatentCache):
            sinks = torch.empty(layer.heads) if layer.has_sinks else None
            query = torch.empty(tokens, layer.heads, cache.key_dim)
            kernels.attend(name, query, 0.1, sinks, layer.softcap)
            continue
        selected = None
        if layer.top_k:
            query = torch.empty(tokens, layer.index_heads, cache.index_dim)
            kernels.index_scores(name, query, query[..., 0], slice(tokens - 1, tokens))
            selected = torch.empty(tokens, min(layer.top_k, batch.context_lens.max())).int()
        query = torch.empty(tokens, layer.heads, cache.latent_dim + cache.rope_dim)
        kernels.attend_latent(name, query, 0.1, selected)


@pytest.mark.parametrize(
    ("name", "capability", "has_8_bit_kv"),
    [
        ("DeepSeek-V3 latent", 90, False),
        ("DeepSeek-V3 latent", 80, False),
        ("DeepSeek-V3.2 sparse", 90, True),
        ("DeepSeek-V3.2 sparse", 80, False),
        ("gpt-oss window and sinks", 90, False),
        ("gpt-oss sinks", 80, False),
        ("Gemma 4 full", 90, False),
        ("Gemma 4 full", 80, False),
        ("Qwen3.5 full", 90, False),
    ],
)
def test_published_layers_fit_the_card_and_its_registers(
    compiling, tmp_path, name, capability, has_8_bit_kv
):
    card, kernels = compiling(capability)
    launch_layer(card, LAYERS[name], [(1, 40), (30, 30)], has_8_bit_kv=has_8_bit_kv)
    assert kernels
    assert_fit(kernels, capability)
    # Heads of 256 take the tiles of the tuned path, whose prefill keeps a few values in memory.
    most_spilled_bytes = 128 if name == "Qwen3.5 full" else 0
    for kernel in kernels:
        assert "cp.async" in kernel.asm["ptx"]
        assert spilled_bytes(kernel, tmp_path / "cubin") <= most_spilled_bytes


def test_no_length_of_a_sparse_context_needs_new_kernels(compiling):
    (card, kernels), layer = compiling(80), LAYERS["DeepSeek-V3.2 sparse"]
    for sequences in [[(1, 1)], [(2, 16)], [(1, 17), (5, 3001)], [(16, 4096)]]:
        launch_layer(card, layer, sequences)
    assert sorted(kernel.name for kernel in kernels) == ["_attend", "_index_scores"]


def assert_fit(kernels, capability):
    for kernel in kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES[capability], kernel.name
        assert ".tf32" not in kernel.asm["ptx"], kernel.name
        if kernel.metadata.launch_pdl:  # it starts early, so it must write nothing until it waits
            before, _ = kernel.asm["ptx"].split("griddepcontrol.wait")
            assert not re.search(r"st\.global|atom\.", before), kernel.name


def spilled_bytes(kernel, path):
    path.write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def test_no_batch_needs_a_kernel_that_a_large_and_a_small_one_did_not(compile_step):
    step = compile_step(90, torch.bfloat16, head_dim=128, qk_norm=True)
    warm = step([(1, 40), (30, 30)]) | step([(1, 9), (1, 9)])
    for sequences in [[(1, 1)], [(16, 16)], [(1, 9)] * 17, [(1, 5), (601, 777), (2, 2)]]:
        assert step(sequences) <= warm


@pytest.mark.parametrize(("sequences", "like"), [([(1, 9)] * 3, 1), ([(1, 5), (1023, 1024)], 600)])
def test_only_a_new_size_of_tile_needs_new_kernels_for_experts(compile_step, sequences, like):
    step = compile_step(90, torch.bfloat16, INT4, **EVERY_FEATURE)
    assert step(sequences) <= step([(like, like)]) | step([(1, 1)])
