"""A loaded model on the general path."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from splitserve.models.general.attention import PAGED, REFERENCE, PagedAttention
from splitserve.models.general.mixer import Mixer
from splitserve.models.general.skeleton import Skeleton
from splitserve.models.general.step import CacheStep


class GeneralModel:
    """A `StepModel`. With several ranks, all make each call together."""

    def __init__(
        self, skeleton: Skeleton, attention: Mapping[str, PagedAttention], has_head: bool
    ) -> None:
        self._skeleton = skeleton
        self._has_head = has_head
        self._step: CacheStep | None = None
        # The modules that run differently in `reference`, and those whose picks can be near ties.
        names = [*attention, *skeleton.mixers]
        self.mixing: dict[str, nn.Module] = {n: skeleton.model.get_submodule(n) for n in names}
        self.experts = skeleton.experts
        for name, paged in attention.items():
            module = skeleton.model.get_submodule(name)
            module.paged_attention = functools.partial(self._attend, paged)
        for mixer in skeleton.mixers.values():
            mixer.module.forward = functools.partial(self._mix, mixer)
        skeleton.use_attention(PAGED)
        torch.ones(1).cos().sin()  # MKL's first call must be on one thread: see `rope_table`

    def __call__(self, step: CacheStep) -> Tensor | None:
        self._step = step
        try:
            return self._logits(step.token_ids, step.positions, step.sample_rows)
        finally:
            self._step = None

    def reference(self, token_ids: Tensor) -> Tensor | None:
        """All the logits of one sequence, by the model's own eager attention and with no cache."""
        positions = torch.arange(len(token_ids), device=token_ids.device)
        self._skeleton.use_attention(REFERENCE)
        try:
            return self._logits(token_ids, positions, positions)
        finally:
            self._skeleton.use_attention(PAGED)

    @torch.inference_mode()
    def _logits(self, token_ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor | None:
        inputs = {"input_ids": token_ids[None], "position_ids": positions[None]}
        outputs = self._skeleton.model(
            **inputs, logits_to_keep=rows, use_cache=False, return_dict=True
        )
        return outputs.logits[0] if self._has_head else None

    def _attend(self, paged: PagedAttention, *arguments: Any) -> Tensor:
        assert self._step is not None
        return paged(self._step, *arguments)

    def _mix(self, mixer: Mixer, *args: Any, **kwargs: Any) -> Any:
        if self._step is None:
            return mixer.reference(*args, **kwargs)
        return mixer.forward(self._step, *args, **kwargs)
