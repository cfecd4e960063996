"""Checks a GPU's kernels before a worker serves, so that an untried card cannot answer wrongly.

The widths are the model's, since Triton compiles a kernel for each. The weights are made up: a
real model's outliers would widen the rounding that has to be allowed.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from splitserve.backends.checks.comparisons import CheckError
from splitserve.backends.checks.kernel_checks import (
    check_attention,
    check_faults,
    check_forward,
    check_sampler,
)
from splitserve.backends.checks.layer_checks import check_experts
from splitserve.backends.checks.synthetic import Form
from splitserve.backends.cuda.card import Card
from splitserve.core.errors import StartupError
from splitserve.engine.runner import RunnerOptions
from splitserve.models.quantisation import Quantisation
from splitserve.models.spec import ModelSpec

# Sequences as (new tokens, context length): a step for each size of tile, and one past the graphs.
_STEPS = [[(1, 700)], [(1, 33), (39, 39)], [(3, 64), (130, 300)], [(530, 530)]]
_LONGEST_WINDOW = 8192  # whose edge is checked
_SHAPE_FIELDS = (
    *("hidden_size", "intermediate_size", "heads", "kv_heads", "head_dim"),
    *("qkv_bias", "out_bias", "qk_norm", "norm_eps", "sliding_window"),
)


def check_kernels(card: Card, spec: ModelSpec, options: RunnerOptions) -> None:
    """Raises StartupError. Each rank checks its own card, and needs no other."""
    torch.set_float32_matmul_precision("highest")  # no TF32, as in the runner
    for name, check in _list_checks(card, spec.per_rank(options.ranks.count), options).items():
        try:
            check()
        except CheckError as error:
            raise StartupError(
                f"on this GPU (sm_{card.capability}), {name} in {options.dtype} differs from the "
                f"reference ({error}); `splitserve doctor --device` shows what else does"
            ) from error


def _list_checks(
    card: Card, spec: ModelSpec, options: RunnerOptions
) -> dict[str, Callable[[], None]]:
    dtype, vocab_size = options.dtype, spec.vocab_size
    shape: dict[str, Any] = {name: getattr(spec, name) for name in _SHAPE_FIELDS}
    past_window = [(1, min(spec.sliding_window or 0, _LONGEST_WINDOW) + 1300)]
    attention = partial(check_attention, card, dtype, [*_STEPS, past_window], options.block_size)
    checks: dict[str, Callable[[], None]] = {
        "attention": partial(attention, has_8_bit_kv=options.has_8_bit_kv, **shape),
        "sampling": partial(check_sampler, card, dtype, vocab_size, [0, 0.7]),
        "the search for NaN logits": partial(check_faults, card, dtype, vocab_size),
    }
    for form in _forms(spec.quantisation):
        weights = f"with weights of {form}" if form else "with plain weights"
        checks[f"a step {weights}"] = partial(check_forward, card, dtype, _STEPS, form, **shape)
        if mixture := spec.mixture:
            # All of them, in float32, might not fit on one of several ranks.
            few = dataclasses.replace(mixture, experts=2 * mixture.per_token + 2)
            checks[f"a layer of experts {weights}"] = partial(
                check_experts, card, dtype, form, [1, 40, 300], few, spec.hidden_size
            )
    return checks


def _forms(quantisation: Quantisation | None) -> list[Form | None]:
    """All that its matrices may have, since a checkpoint can leave any of them plain."""
    if not quantisation:
        return [None]
    if quantisation.bits == 4:
        formats = ["int4"]
    elif quantisation.method == "compressed-tensors":  # only the tensors tell which
        formats = ["fp8", "int8"]
    else:
        formats = ["fp8" if quantisation.method in ("fp8", "modelopt") else "int8"]
    return [None, *(Form(name, quantisation.group, quantisation.is_reordered) for name in formats)]
