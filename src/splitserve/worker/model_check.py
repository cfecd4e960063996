"""Checks a general model at start: over our cache, it must compute what its own code does.

Two sequences share every step, first in chunks and then a token at a time, so that anything which
reads its neighbours in the batch, or a state that we do not keep, gives other results. Each layer
that mixes tokens is compared with the model's own, and then goes on from the model's own result.
Rounding therefore does not add up over the layers, and does not change the experts picked later.
"""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from splitserve.backends.made_up import Chunk, blocks_needed, made_up_batch
from splitserve.backends.torch.step import TorchStep
from splitserve.core.errors import StartupError
from splitserve.engine.runner import RunnerOptions
from splitserve.models.general.model import GeneralModel
from splitserve.models.general.spec import GeneralSpec

_LENGTHS = 16, 12
_STEP_ENDS = [(5, 0), (10, 6), *((10 + step, 6 + step) for step in range(1, 7))]
# Of the length of a token's vector. A quarter of the tokens may differ more, as near ties do.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.05}
_QUANTILE = 0.75
_LOGITS = "logits"


@torch.inference_mode()
def check_model(
    model: GeneralModel, spec: GeneralSpec, options: RunnerOptions, device: torch.device
) -> None:
    """All ranks call it together, and the first raises StartupError."""
    generator = torch.Generator().manual_seed(0)
    ordinary = spec.vocab_size // 8, spec.vocab_size // 2  # special tokens lie at either end
    token_ids = torch.randint(*ordinary, (sum(_LENGTHS),), generator=generator)
    expected = _own_outputs(model, token_ids.to(device))
    for name, errors in _paged_errors(model, spec, options, token_ids, expected).items():
        error = torch.cat(errors).quantile(_QUANTILE).item()
        if options.ranks.index == 0 and not error <= _TOLERANCES[options.dtype]:
            what = f"its {name}"
            if name != _LOGITS:
                what = f"the results of {name} ({type(model.mixing[name]).__name__})"
            if not expected[name].isfinite().all():
                raise StartupError(f"{what} are not finite; check the weights, or set --dtype")
            raise StartupError(
                f"this {spec.model_type} model cannot be served: over the KV cache, {what} differ "
                f"by {error:.1%} from those with its own eager attention"
            )


def _own_outputs(model: GeneralModel, token_ids: Tensor) -> dict[str, Tensor]:
    """[tokens, width] by module, in the order in which they ran."""
    outputs = defaultdict[str, list[Tensor]](list)

    def record(name: str, output: Tensor) -> Tensor:
        outputs[name].append(output.flatten(0, -2).clone())
        return output

    with _watched(model, record):
        for sequence in token_ids.split(_LENGTHS):
            if (logits := model.reference(sequence)) is not None:
                record(_LOGITS, logits)
    return {name: torch.cat(parts) for name, parts in outputs.items()}


def _paged_errors(
    model: GeneralModel,
    spec: GeneralSpec,
    options: RunnerOptions,
    token_ids: Tensor,
    expected: dict[str, Tensor],
) -> dict[str, list[Tensor]]:
    tokens = len(token_ids)
    sizes = {"max_model_len": tokens, "max_num_seqs": 2, "max_num_batched_tokens": tokens}
    options = dataclasses.replace(options, has_8_bit_kv=False, **sizes)  # type: ignore[arg-type]
    plan = spec.cache_plan(options.block_size, options.kv_value_bytes, options.ranks.count)
    blocks = blocks_needed(plan.layout, max(_LENGTHS))
    device = next(iter(expected.values())).device
    pool = torch.zeros(2 * blocks, plan.layout.block_bytes, dtype=torch.uint8, device=device)
    card = None
    if pool.is_cuda:  # so that the check runs the kernels that will serve
        from splitserve.backends.cuda.card import Card  # it imports Triton

        card = Card.current()
    errors = defaultdict[str, list[Tensor]](list)

    def compare(rows: list[int], name: str, output: Tensor) -> Tensor:
        own = expected[name][rows]
        if name not in model.experts:  # they are the same code in both runs
            difference = (output.flatten(0, -2).float() - own.float()).norm(dim=1)
            errors[name].append(difference / own.float().norm(dim=1).clamp_min(1e-12))
        return own.view_as(output)

    for starts, ends in zip([(0, 0), *_STEP_ENDS], _STEP_ENDS, strict=False):
        chunks, rows = [], []
        for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
            if own := list(range(index * _LENGTHS[0] + start, index * _LENGTHS[0] + end)):
                table = range(index * blocks, (index + 1) * blocks)
                chunks.append(Chunk(token_ids[own].tolist(), start, table, samples=len(own)))
                rows += own
        step = TorchStep(made_up_batch(plan.layout, chunks), plan, pool, options, card)
        with _watched(model, functools.partial(compare, rows)):
            if (logits := model(step)) is not None:
                compare(rows, _LOGITS, logits)
    return errors


@contextlib.contextmanager
def _watched(model: GeneralModel, replace: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    def hook(name: str, module: object, inputs: object, output: Any) -> Any:
        if isinstance(output, tuple):
            return replace(name, output[0]), *output[1:]
        return replace(name, output)

    with contextlib.ExitStack() as hooks:
        for name, module in (model.mixing | model.experts).items():
            hooks.enter_context(module.register_forward_hook(functools.partial(hook, name)))
        yield
