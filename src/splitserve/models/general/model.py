"""A loaded model on the general path."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from splitserve.core.errors import StartupError
from splitserve.engine.runner import FINAL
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
        self._decoder: nn.Module = skeleton.model.get_submodule(skeleton.decoder)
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

    @property
    def last_norm(self) -> nn.Module:
        children = self._decoder.named_children()
        return next(module for name, module in children if name in ("norm", "norm_f"))

    def keep_layers(self, depths: tuple[int, ...]) -> None:
        """From now on, each step keeps the hidden states after so many layers."""
        count = self._skeleton.text_config.num_hidden_layers
        lists = (m for m in self._decoder.modules() if isinstance(m, nn.ModuleList))
        layers = next((each for each in lists if len(each) == count), None)
        for depth in set(depths):
            keep = functools.partial(self._keep, depth)
            if depth == FINAL:
                self._decoder.register_forward_hook(keep)
            elif layers is None:
                raise StartupError("a draft head cannot read the layers of this model")
            elif depth:
                layers[depth - 1].register_forward_hook(keep)
            else:
                layers[0].register_forward_pre_hook(keep)

    def join_head_inputs(self, join: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Make it a draft head, whose first layer reads `join(embeddings, hidden states)`."""

        def joined(_module: nn.Module, _ids: Any, embedded: Tensor) -> Tensor:
            assert self._step is not None
            given = self._step.head_inputs
            return join(embedded, embedded * 0 if given is None else given[None].to(embedded.dtype))

        self._skeleton.model.get_input_embeddings().register_forward_hook(joined)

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

    def _keep(self, depth: int, _module: nn.Module, *inputs_and_outputs: Any) -> None:
        """A hook: after a module it keeps the output, and before one the input."""
        assert self._step is not None
        value = inputs_and_outputs[-1]
        hidden = (value if isinstance(value, Tensor) else value[0])[0]
        if hidden.dim() != 2:
            raise StartupError("a draft head cannot read this model's several residual streams")
        self._step.kept[depth] = hidden.clone()

    def _attend(self, paged: PagedAttention, *arguments: Any) -> Tensor:
        assert self._step is not None
        return paged(self._step, *arguments)

    def _mix(self, mixer: Mixer, *args: Any, **kwargs: Any) -> Any:
        if self._step is None:
            return mixer.reference(*args, **kwargs)
        return mixer.forward(self._step, *args, **kwargs)
