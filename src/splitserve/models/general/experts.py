"""A layer's routed experts: this rank's share of them, of which only those picked are run."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from splitserve.engine.ranks import ALONE, Ranks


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
        self.ranks: Ranks = ALONE
        # By expert: its projections, in the order of `shapes`.
        self.own: dict[int, list[nn.Module]] = {}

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
