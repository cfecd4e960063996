"""The Mamba-2 layer of Nemotron-H, Granite 4 and Bamba.

A part of the cache is one group: the heads that share B and C, and that are normalised together.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.engine.ranks import Ranks
from splitserve.models.general.families.recurrent import RecurrentMixer
from splitserve.models.general.mixer import Cut, columns
from splitserve.models.general.step import CacheStep


class Mamba2(RecurrentMixer):
    def __init__(self, module: Any, name: str) -> None:
        self.part_heads = module.num_heads // module.n_groups
        self.part_width = self.part_heads * module.head_dim
        sections = self.part_width, module.ssm_state_size, module.ssm_state_size
        state_values = self.part_width * module.ssm_state_size
        super().__init__(module, name, module.n_groups, sections, state_values)
        # Nemotron 3 Ultra writes "no limit" as a number that float32 cannot hold.
        least, most = module.time_step_limit
        if most > torch.finfo(torch.float32).max:
            module.time_step_limit = least, math.inf

    def divides(self, ranks: int) -> bool:
        sharers, left = divmod(ranks, self.all_parts)
        return super().divides(ranks) or (left == 0 and self.part_width % sharers == 0)

    def shard(self, ranks: Ranks) -> dict[str, Cut]:
        cuts, module = super().shard(ranks), self.module
        module.n_groups, module.num_heads = self.parts, self.parts * self.part_heads
        module.intermediate_size = self.parts * self.part_width

        projected = ranks.share(self.all_parts * self.part_width)
        if ranks.count > self.all_parts:
            # Ranks that share a group all compute it. Each projects different channels of it, or
            # the sum over the ranks would count it more than once.
            first, width = projected.start % self.part_width, projected.stop - projected.start
            module.norm.register_forward_hook(lambda _, __, out: out.narrow(-1, first, width))

        heads = self.cut_sections(ranks, [self.part_heads])
        sections = [self.part_width, *self.sections, self.part_heads]
        return cuts | {
            "in_proj.weight": self.cut_sections(ranks, sections),
            "dt_bias": heads,
            "A_log": heads,
            "D": heads,
            "norm.weight": self.cut_sections(ranks, [self.part_width]),
            "out_proj.weight": columns(projected),
        }

    def forward(self, step: CacheStep, hidden_states: Tensor, **_: Any) -> Tensor:
        module, hidden = self.module, hidden_states[0]
        widths = [module.intermediate_size, module.conv_dim, module.num_heads]
        gate, channels, time_step = module.in_proj(hidden).split(widths, -1)
        inputs, b, c = self.convolve(step, self.by_part(channels))
        inputs = inputs.reshape(-1, module.num_heads, module.head_dim)
        time_step = functional.softplus(time_step.float() + module.dt_bias)
        time_step = time_step.clamp(*module.time_step_limit)
        outputs = step.scan(self.name, inputs, time_step, -module.A_log.float().exp(), b, c)
        outputs = outputs + module.D[:, None] * inputs.float()
        projected: Tensor = module.out_proj(module.norm(outputs.flatten(1), gate).to(hidden.dtype))
        return projected[None]
