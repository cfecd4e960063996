"""The Triton kernels against the reference, in Triton's interpreter (whose bf16 dot is wrong)."""

import dataclasses

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from splitserve.backends.checks.kernel_checks import (
    check_attention,
    check_faults,
    check_forward,
    check_head,
    check_sampler,
)
from splitserve.backends.checks.layer_checks import check_experts, check_linear
from splitserve.backends.checks.synthetic import Form
from splitserve.backends.cuda import sampler
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.fp8 import from_fp8, to_fp8
from splitserve.backends.cuda.model import DeviceModel
from splitserve.backends.cuda.thin_linear import thin_linear
from splitserve.engine.batch import SamplingBatch
from splitserve.engine.runner import StepResult, faults_by_sample, scores_by_sample
from splitserve.models.spec import MoeConfig
from splitserve.tools.doctor.engine_checks import check_family
from splitserve.tools.doctor.runner_checks import check_ranks, check_runner
from support.bad_token import BAD_TOKEN, write_checkpoint_with_a_bad_token
from support.engines import generate, make_engine
from support.interpreter import prepare_interpreter

CARD = Card(device=torch.device("cpu"), capability=80, processors=8, shared_bytes=166_912)
MIXED = [(1, 1), (1, 150), (3, 64), (40, 40), (20, 97)]  # (new tokens, context length)


class InterpretedRunner:
    """All of `CudaRunner` but its stream and its graphs."""

    overlaps = True

    def __init__(self, spec, weights, options):
        self.model = DeviceModel(spec, weights, options, CARD)

    def allocate_pool(self, blocks):
        self.pool = self.model.new_pool(blocks)
        return self.pool

    def launch(self, batch):
        for source, target in batch.copies:
            self.pool[target] = self.pool[source]
        _, inputs = self.model.padding.pad(batch)
        self.model.stage(inputs)
        self.model.forward(inputs, self.pool)

    def sample(self, sampling):
        samples, peaks, *halves = (part.tolist() for part in self.model.sample(sampling))
        scores = scores_by_sample(sampling, *halves) if halves else {}
        result = StepResult(samples, 0, 0, scores, faults_by_sample(np.array(peaks)))
        return lambda: result

    def logits(self, samples):
        return self.model.logits[:samples].float()

    def close(self):
        pass


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_dim", "block_size"),
    [
        (torch.float32, 4, 2, 16, 16),
        (torch.float16, 6, 2, 24, 1),
        (torch.float16, 2, 2, 256, 256),
        (torch.float32, 19, 1, 32, 4),
    ],
)
def test_a_mixed_batch_attends_as_the_reference_does(
    interpreted, dtype, heads, kv_heads, head_dim, block_size
):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    interpreted(check_attention, CARD, dtype, [MIXED], block_size, **shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_long_contexts_are_split_and_merged_step_after_step(interpreted, dtype):
    batches = [[(1, 1300)], [(1, 700), (2, 300), (24, 1030)]]
    interpreted(check_attention, CARD, dtype, batches, heads=2, kv_heads=1, head_dim=16)


@pytest.mark.parametrize(
    ("dtype", "window", "batches"),
    [
        (torch.float32, 1, [MIXED[:3]]),
        (torch.float32, 70, [[*MIXED, (50, 260)], [(1, 1300)]]),
        (torch.float16, 400, [[(1, 1300)], [(2, 401), (24, 1030)]]),
    ],
)
def test_a_query_sees_its_window_alone(interpreted, dtype, window, batches):
    shape = {"heads": 2, "kv_heads": 1, "head_dim": 16, "sliding_window": window}
    interpreted(check_attention, CARD, dtype, batches, **shape)


@pytest.mark.parametrize(
    ("dtype", "capability", "head_dim", "block_size", "window"),
    [
        (torch.float32, 80, 24, 1, None),
        (torch.float16, 80, 32, 16, 50),
        (torch.float16, 89, 16, 4, None),
    ],
)
def test_fp8_kv_is_rounded_and_read_as_the_reference_does(
    interpreted, dtype, capability, head_dim, block_size, window
):
    card = dataclasses.replace(CARD, capability=capability)
    shape = {"heads": 4, "kv_heads": 2, "head_dim": head_dim, "sliding_window": window}
    interpreted(check_attention, card, dtype, [MIXED], block_size, has_8_bit_kv=True, **shape)


def through_fp8(values):
    @triton.jit
    def there_and_back(values, bits):
        places = tl.arange(0, 1024)
        tl.store(bits + places, to_fp8(tl.load(values + places)))
        tl.store(values + places, from_fp8(tl.load(bits + places), tl.float32, False))

    bits = torch.empty(1024, dtype=torch.uint8)
    there_and_back[(1,)](values, bits)
    return bits, values


def test_every_fp8_number_and_every_tie_converts_as_in_torch(interpreted):
    numbers = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    beyond = torch.tensor([1e-40, 1e-9, 449, 464, 480, 1e30, np.inf])
    values = torch.cat([numbers, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), beyond])
    values = torch.cat([values, -values])
    wanted = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    bits, widened = interpreted(through_fp8, values)
    assert torch.equal(bits, wanted.view(torch.uint8))
    assert torch.equal(widened, wanted.float())


def test_blocks_past_two_billion_values_into_the_pool_are_reached(interpreted):
    shape = {"heads": 2, "kv_heads": 1, "head_dim": 16}
    interpreted(check_attention, CARD, torch.float16, [[(2, 40)]], pool_offset=2**31, **shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_padded_step_gives_the_logits_of_the_reference(interpreted, dtype):
    shape = {"heads": 4, "kv_heads": 2, "head_dim": 24, "qk_norm": True, "out_bias": True}
    interpreted(check_forward, CARD, dtype, [[(1, 20), (10, 10)]], **shape)


def check_both_paths(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("splitserve.backends.cuda.kernels.graph_tokens", lambda _: 70)
        check_linear(*arguments)


@pytest.mark.parametrize(
    ("dtype", "form", "token_counts", "inputs"),
    [
        (torch.float16, Form("int8"), [3, 70], 1100),  # split, and with a short last group
        (torch.float32, Form("int8", None), [17], 72),
        (torch.float16, Form("fp8", None), [20, 71], 200),
        (torch.float32, Form("fp8", 48), [2], 200),
        (torch.float16, Form("int4", 128, is_reordered=True), [1, 65, 71], 300),
        (torch.float32, Form("int4", 32), [2], 544),
        (torch.float16, Form("int4", None), [2], 73),
    ],
    ids=str,
)
def test_quantised_layers_give_the_results_of_their_widened_weights(
    interpreted, dtype, form, token_counts, inputs
):
    interpreted(check_both_paths, CARD, dtype, form, token_counts, 70, inputs)


@pytest.mark.parametrize(
    ("dtype", "form", "token_counts", "mixture"),
    [
        (
            torch.float32,
            None,
            [1, 40],
            MoeConfig(experts=5, per_token=3, width=40, is_normalised=False),
        ),
        (
            torch.float16,
            Form("int4", 32),
            [20],
            MoeConfig(experts=4, per_token=2, width=80),
        ),
        (torch.float16, Form("fp8"), [3], MoeConfig(experts=4, per_token=1, width=1030)),
    ],
)
def test_a_rank_adds_the_experts_that_it_holds(interpreted, dtype, form, token_counts, mixture):
    interpreted(check_experts, CARD, dtype, form, token_counts, mixture, hidden_size=72)


def interpreted_rank(*arguments):
    prepare_interpreter()
    return InterpretedRunner(*arguments)


def test_two_ranks_give_the_logits_of_the_whole_model(interpreted):
    mixture = MoeConfig(experts=4, per_token=2, width=32, dense_layers=frozenset({0}))
    model = {"dtype": torch.float32, "form": Form("int4", 32), "mixture": mixture, "out_bias": True}
    shape = {"hidden_size": 64, "intermediate_size": 96, "heads": 2, "kv_heads": 1, "head_dim": 16}
    window = {"sliding_window": 8, "full_layers": frozenset({0})}
    batches = [[(1, 20), (2, 30)]]
    interpreted(check_ranks, "gloo", interpreted_rank, batches, **model, **shape, **window)


def test_a_step_over_an_fp8_pool_gives_the_logits_of_the_reference(interpreted):
    shape = {"hidden_size": 64, "intermediate_size": 64, "heads": 2, "kv_heads": 1, "head_dim": 16}
    model = {"dtype": torch.float32, "form": Form("fp8"), "has_8_bit_kv": True}
    interpreted(check_runner, InterpretedRunner, [[(1, 20), (2, 30)]], **model, **shape)


def thin_products(outputs, inputs):
    """(got, wanted) for each form of the layer."""
    torch.manual_seed(0)
    x, weight = torch.randn(3, inputs).half(), (torch.randn(2 * outputs, inputs) / 10).half()
    residual = torch.randn(3, 2 * outputs).half()
    product = x.float() @ weight.float().T
    gate, up = product.chunk(2, dim=1)
    return [
        (thin_linear(x, weight, CARD), product),
        (thin_linear(x, weight, CARD, add_to=residual.clone()), residual + product),
        (thin_linear(x, weight, CARD, gated=True), gate * gate.sigmoid() * up),
    ]


@pytest.mark.parametrize(("outputs", "inputs"), [(32, 64), (21, 200)])
def test_the_layer_for_few_tokens_multiplies_adds_and_gates(interpreted, outputs, inputs):
    for got, wanted in interpreted(thin_products, outputs, inputs):
        torch.testing.assert_close(got.float(), wanted, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("dtype", "vocab_size", "temperatures"),
    [(torch.float32, 259, [0, 1e-45, 0.7, 3]), (torch.float16, 9000, [0, 1])],
)
def test_the_sampler_draws_the_tokens_of_the_reference(
    interpreted, dtype, vocab_size, temperatures
):
    interpreted(check_sampler, CARD, dtype, vocab_size, temperatures)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_sampler_finds_each_kind_of_fault_in_its_own_row(interpreted, dtype):
    interpreted(check_faults, CARD, dtype, 259)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_draft_head_computes_what_the_reference_does(interpreted, dtype):
    interpreted(check_head, CARD, dtype, [(1, 20), (5, 9)], heads=2, kv_heads=1, head_dim=16)


def outputs_beside_a_nan(folder, has_8_bit_kv):
    def runner_type(spec, weights, options):
        options = dataclasses.replace(options, has_8_bit_kv=has_8_bit_kv)
        runner = InterpretedRunner(spec, weights, options)
        allocate_pool = runner.allocate_pool
        runner.allocate_pool = lambda blocks: allocate_pool(blocks).view(torch.float32)
        return runner

    engine = make_engine(runner_type, folder, blocks=8, block_size=4, budget=8)
    broken, healthy = generate(engine, [[1, BAD_TOKEN, 2, 3, 4], [5, 6]], max_tokens=2)
    (later,) = generate(engine, [[5, 6]], max_tokens=2)
    return broken, healthy, later, engine.scheduler.results.nan_failures


@pytest.mark.parametrize("has_8_bit_kv", [False, True])
def test_a_nan_fails_its_own_request_with_a_step_launched_ahead(
    interpreted, tmp_path, has_8_bit_kv
):
    folder = write_checkpoint_with_a_bad_token(tmp_path)
    broken, healthy, later, failures = interpreted(outputs_beside_a_nan, folder, has_8_bit_kv)
    assert (broken, failures) == ([], 1)
    assert healthy == later and len(later) == 2


def draw_from_broken_logits():
    logits = torch.tensor([[np.nan] * 3, [-np.inf] * 3, [0, np.inf, np.nan]])
    ones = np.ones(3, np.float32)
    sampling = SamplingBatch(ones, ones.astype(np.int32), ones / 2, ones / 9, ones.astype(np.int64))
    tokens = torch.full((3,), -1, dtype=torch.int32)
    sampler.sample(tokens, logits, sampling)
    return tokens.tolist()


def test_broken_logits_still_give_a_token_of_the_vocabulary(interpreted):
    assert set(interpreted(draw_from_broken_logits)) <= {0, 1, 2}


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama", torch.float32), ("qwen3", torch.float16), ("mixtral", torch.float32)],
)
def test_overlapped_chunked_and_preempted_steps_give_the_tokens_of_transformers(
    interpreted, family, dtype
):
    sizes = {"max_tokens": 5, "budget": 8, "block_size": 4}
    interpreted(check_family, InterpretedRunner, family, [11, 3], dtype=dtype, **sizes)
