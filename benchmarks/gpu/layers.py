"""Times an MLP in each format, dense or of experts, beside the ceiling that bounds it."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu.timing import CardLimits, Figure, replay_ms
from splitserve.backends.checks.layer_checks import layer_kernels
from splitserve.backends.checks.synthetic import LLAMA_8B, QWEN3_30B_A3B, Form, RandomWeights
from splitserve.backends.cuda.card import Card
from splitserve.models.spec import ModelSpec, MoeConfig

DTYPE = torch.bfloat16
FORMS = [None, Form("int8"), Form("fp8"), Form("int4"), Form("int4", is_reordered=True)]
TOKEN_COUNTS = [1, 64, 512, 4096]
LAYERS = 8  # run in turn, so that none finds its weights in the L2 cache


def layer_figures(card: Card, ceilings: CardLimits) -> Iterator[Figure]:
    for spec in (LLAMA_8B, QWEN3_30B_A3B):
        for form in FORMS:
            yield from _figures(card, ceilings, spec, form)


def busy_experts(mixture: MoeConfig, tokens: int) -> float:
    """How many are picked at all, if tokens pick evenly."""
    return mixture.experts * (1 - (1 - mixture.per_token / mixture.experts) ** tokens)


def _figures(
    card: Card, ceilings: CardLimits, spec: ModelSpec, form: Form | None
) -> Iterator[Figure]:
    layers, mixture = [_layer(card, spec, form) for _ in range(LAYERS)], spec.mixture
    weights = 3 * spec.hidden_size * (mixture.width if mixture else spec.intermediate_size)

    def every_layer(inputs: Tensor) -> None:
        for layer, hidden in zip(layers, inputs.clone(), strict=True):
            layer(hidden)

    for tokens in TOKEN_COUNTS:
        inputs = torch.randn(LAYERS, tokens, spec.hidden_size, dtype=DTYPE, device=card.device)
        read, passed = (busy_experts(mixture, tokens), mixture.per_token) if mixture else (1, 1)
        read_bytes = read * weights * (form.weight_bytes if form else DTYPE.itemsize)
        limit_s, limit = max(
            (read_bytes / ceilings.bytes_per_s, "bandwidth"),
            (2 * tokens * passed * weights / ceilings.flops_per_s, "matrix rate"),
        )
        name = f"{'experts' if mixture else 'MLP'}, {form or 'bfloat16'}, batch {tokens:,}"
        layer_ms = replay_ms(partial(every_layer, inputs)) / LAYERS
        yield Figure(name, layer_ms, limit_s * 1e3, limit, None)


def _layer(card: Card, spec: ModelSpec, form: Form | None) -> Callable[[Tensor], Tensor]:
    kernels, weights = layer_kernels(card, DTYPE, spec), RandomWeights(card.device, DTYPE, form)
    norm = weights.plain("norm", spec.hidden_size)
    if mixture := spec.mixture:
        own = range(mixture.experts)
        router = weights.plain("router", mixture.experts, spec.hidden_size)
        experts = (weights.expert(i, mixture.width, spec.hidden_size) for i in own)
        return partial(
            kernels.add_experts, norm=norm, experts=kernels.experts(router, own, experts)
        )
    mlp = weights.expert(0, spec.intermediate_size, spec.hidden_size)
    gate_up, down = kernels.gated_matrix(mlp.gate, mlp.up), kernels.matrix(mlp.down, None)
    return lambda x: kernels.add_linear(x, kernels.norm_gated(x, norm, gate_up), down)
