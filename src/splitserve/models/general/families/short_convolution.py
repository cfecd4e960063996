"""LFM2's gated convolution. Its state is only its last inputs, and every rank runs it whole."""

from typing import Any

from torch import Tensor

from splitserve.models.cache_plan import StateCache
from splitserve.models.general.mixer import Mixer
from splitserve.models.general.step import CacheStep


class ShortConvolution(Mixer):
    def __init__(self, module: Any, name: str) -> None:
        super().__init__(module, name)
        channels, _, width = module.conv.weight.shape
        self.cache = StateCache(parts=1, conv_values=channels * (width - 1), state_values=0)

    def divides(self, ranks: int) -> bool:
        return True

    def forward(self, step: CacheStep, hidden_states: Tensor, **_: Any) -> Tensor:
        module, conv = self.module, self.module.conv
        in_gate, out_gate, inputs = module.in_proj(hidden_states[0]).chunk(3, -1)
        weight, bias = conv.weight.transpose(0, 1), None if conv.bias is None else conv.bias[None]
        mixed = step.convolve(self.name, (in_gate * inputs)[:, None], weight, bias)[:, 0]
        outputs: Tensor = module.out_proj(out_gate * mixed)
        return outputs[None]
