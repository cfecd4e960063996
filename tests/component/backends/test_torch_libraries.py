"""The torch back end's recurrences beside those of transformers and flash-linear-attention."""

import importlib.util
import inspect
import os
import subprocess
import sys

import pytest
import torch

from splitserve.backends.torch import recurrences

HEADS, KEY_DIM, VALUE_DIM = 2, 32, 16


def arguments(kind, tokens, dtype=torch.float32):
    """A function's name, and what to call it with: two sequences, and one head of keys."""
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(2, tokens, *shape)

    states = torch.randn(2, HEADS * KEY_DIM * VALUE_DIM)
    query, key, value = random(1, KEY_DIM), random(1, KEY_DIM), random(HEADS, VALUE_DIM)
    log_decay = -(random(HEADS, KEY_DIM) if kind == "channel" else random(HEADS)).sigmoid() / 4
    if kind == "scan":
        return "scan", [states, value, log_decay, key.to(dtype), query.to(dtype)]
    vectors = (tensor.to(dtype) for tensor in (query, key, value))
    return "delta_rule", [states, *vectors, log_decay, random(HEADS).sigmoid().to(dtype)]


def assert_alike(results, expected, tolerance):
    for result, wanted in zip(results, expected, strict=True):
        assert (result - wanted).abs().max() < tolerance * wanted.abs().max()


@pytest.mark.parametrize("tokens", [1, 70])
def test_the_delta_rule_equals_that_of_transformers(tokens):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    _, (states, query, key, *others) = arguments("head", tokens)
    expected = inspect.unwrap(torch_chunk_gated_delta_rule)(
        *(tensor.repeat_interleave(HEADS, 2) for tensor in (query, key)),
        *others,
        initial_state=states.view(2, HEADS, KEY_DIM, VALUE_DIM).clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    assert_alike(recurrences.delta_rule(states, query, key, *others), expected, 1e-5)


@pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs the `recurrent` extra")
def test_the_library_kernels_equal_the_plain_forms():
    """In a process of its own, because Triton reads TRITON_INTERPRET when it is imported."""
    subprocess.run(
        [sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


def compare_in_the_interpreter():
    """In float16, since the interpreter's products of bfloat16 are wrong."""
    import triton.language as tl
    from fla.ops.common import chunk_delta_h, chunk_h
    from triton.runtime.autotuner import Autotuner

    from splitserve.backends.torch import fla_recurrences

    Autotuner._bench = lambda *args, **kwargs: [1.0] * 3  # timing needs a GPU
    # These call methods of a loop's counter, which only the compiler makes a tensor.
    chunk_h.range = chunk_delta_h.range = lambda *ends: (
        tl.full([], count, tl.int32) for count in range(*ends)
    )
    for kind in ("head", "channel", "scan"):
        for tokens in (1, 70):
            name, inputs = arguments(kind, tokens, torch.float16)
            results = getattr(fla_recurrences, name)(*inputs)
            assert_alike(results, getattr(recurrences, name)(*inputs), 2e-3)


if __name__ == "__main__":
    compare_in_the_interpreter()
