"""A layer's routed experts: this rank's share of them, of which only those picked are run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from splitserve.core.errors import StartupError
from splitserve.engine.ranks import ALONE, Ranks
from splitserve.models.stored_experts import STACKED, FusedLayout


class Experts(nn.Module):
    """`activate` takes an expert's gate and up, or its up alone if it has no gate."""

    def __init__(
        self,
        count: int,
        hidden_size: int,
        width: int,
        activate: Callable[..., Tensor],
        *,
        has_gate: bool = True,
        has_bias: bool = False,
        scales_inputs: bool = False,  # a pick's share multiplies its input, as in Llama 4
    ) -> None:
        super().__init__()
        self.count, self.hidden_size, self.width = count, hidden_size, width
        self.activate = activate
        self.has_bias, self.scales_inputs = has_bias, scales_inputs
        self.shapes = {"up": (width, hidden_size), "down": (hidden_size, width)}
        if has_gate:
            self.shapes = {"gate": (width, hidden_size)} | self.shapes
        self.layout = STACKED  # of transformers' module, for a family whose files are the same
        self.ranks: Ranks = ALONE
        # By expert: its projections, in the order of `shapes`.
        self.own: dict[int, list[nn.Module]] = {}

    @property
    def expert_weights(self) -> int:
        return len(self.shapes) * self.width * self.hidden_size

    def forward(self, hidden: Tensor, picks: Tensor, shares: Tensor) -> Tensor:
        """[tokens, hidden_size], summed over the ranks. The other two are [tokens, per_token]."""
        total = torch.zeros_like(hidden, dtype=torch.float32)
        experts, order = picks.flatten().sort(stable=True)
        picked, counts = experts.unique_consecutive(return_counts=True)
        shares = shares.flatten()
        for expert, places in zip(picked.tolist(), order.split(counts.tolist()), strict=True):
            if expert in self.own:
                tokens = places // picks.shape[1]
                outputs = self._run(expert, hidden[tokens], shares[places, None])
                total.index_add_(0, tokens, outputs.float())
        self.ranks.all_reduce(total)
        return total.to(hidden.dtype)

    def _run(self, expert: int, inputs: Tensor, shares: Tensor) -> Tensor:
        *inward, down = self.own[expert]
        if self.scales_inputs:
            inputs = inputs * shares.to(inputs.dtype)
        outputs: Tensor = down(self.activate(*(projection(inputs) for projection in inward)))
        return outputs if self.scales_inputs else outputs * shares


def experts_like(module: Any) -> Experts:
    """In place of a module that transformers marks with `use_experts_implementation`."""
    inward = "gate_up_proj" if module.has_gate else "up_proj"
    known = {inward, f"{inward}_bias", "down_proj", "down_proj_bias"}
    if unknown := module.state_dict().keys() - known:
        raise StartupError(
            f"its {type(module).__name__} has {min(unknown)}, which is not supported"
        )
    if getattr(module, "has_post_expert_norm", False):
        raise StartupError(f"its {type(module).__name__} has a norm, which is not supported")
    count, hidden_size, width = module.down_proj.shape
    if module.is_transposed:
        hidden_size, width = width, hidden_size

    def gated(gate: Tensor, up: Tensor) -> Tensor:
        both = torch.stack((gate, up), dim=-2 if module.is_concatenated else -1)
        activated: Tensor = module._apply_gate(both.flatten(-2))
        return activated

    activate = gated if module.has_gate else module.act_fn
    flags = {"has_gate": module.has_gate, "has_bias": module.has_bias}
    experts = Experts(count, hidden_size, width, activate, **flags)
    experts.layout = FusedLayout(
        is_transposed=module.is_transposed, is_interleaved=not module.is_concatenated
    )
    return experts
