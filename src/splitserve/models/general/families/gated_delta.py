"""The gated delta layers of Qwen3.5, Qwen3-Next and Kimi-Linear.

A part of the cache is one key head, with the value heads that share it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.engine.ranks import Ranks
from splitserve.models.general.families.recurrent import RecurrentMixer
from splitserve.models.general.mixer import Cut, columns, rows
from splitserve.models.general.step import CacheStep


class QwenDelta(RecurrentMixer):
    """Qwen3.5, which has one projection for the convolution's inputs and three more beside it."""

    def __init__(self, module: Any, name: str) -> None:
        self.part_heads = module.num_v_heads // module.num_k_heads
        self.part_width = self.part_heads * module.head_v_dim
        sections = module.head_k_dim, module.head_k_dim, self.part_width
        state_values = module.head_k_dim * self.part_width
        super().__init__(module, name, module.num_k_heads, sections, state_values)

    def shard(self, ranks: Ranks) -> dict[str, Cut]:
        cuts, module = super().shard(ranks), self.module
        module.num_k_heads, module.key_dim = self.parts, self.parts * module.head_k_dim
        module.num_v_heads = self.parts * self.part_heads
        module.value_dim = self.parts * self.part_width
        cuts |= dict.fromkeys(["A_log", "dt_bias"], self.cut_sections(ranks, [self.part_heads]))
        cuts["out_proj.weight"] = columns(ranks.share(self.all_parts, self.part_width))
        for projection, sections in self._projections().items():
            cuts[f"{projection}.weight"] = self.cut_sections(ranks, sections)
        return cuts

    def forward(self, step: CacheStep, hidden_states: Tensor, **_: Any) -> Tensor:
        module = self.module
        inputs, gate, beta, time_step = self._project(hidden_states[0])
        query, key, value = self.convolve(step, inputs)
        value = value.reshape(-1, module.num_v_heads, module.head_v_dim)
        time_step = functional.softplus(time_step.float() + module.dt_bias)
        log_decay = -module.A_log.float().exp() * time_step
        outputs = step.delta_rule(self.name, query, key, value, log_decay, beta.sigmoid())
        outputs = module.norm(outputs, gate.reshape(outputs.shape))
        projected: Tensor = module.out_proj(outputs.flatten(1))
        return projected[None]

    def _projections(self) -> dict[str, list[int]]:
        """The sections of each one's outputs."""
        return {
            "in_proj_qkv": self.sections,
            "in_proj_z": [self.part_width],
            "in_proj_b": [self.part_heads],
            "in_proj_a": [self.part_heads],
        }

    def _project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The convolution's inputs by part, the gate, and two of [tokens, heads]."""
        module = self.module
        inputs = self.by_part(module.in_proj_qkv(hidden))
        return inputs, module.in_proj_z(hidden), module.in_proj_b(hidden), module.in_proj_a(hidden)


class QwenNextDelta(QwenDelta):
    """Qwen3-Next, whose two projections give their outputs part by part."""

    def _projections(self) -> dict[str, list[int]]:
        return {
            "in_proj_qkvz": [sum(self.sections) + self.part_width],
            "in_proj_ba": [2 * self.part_heads],
        }

    def _project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        wide = self.module.in_proj_qkvz(hidden).unflatten(-1, (self.parts, -1))
        inputs, gate = wide.split([sum(self.sections), self.part_width], -1)
        narrow = self.module.in_proj_ba(hidden).unflatten(-1, (self.parts, 2, -1))
        return inputs, gate, narrow[:, :, 0].flatten(1), narrow[:, :, 1].flatten(1)


class KimiDelta(RecurrentMixer):
    """Kimi-Linear, in which each row of a head's state decays at a rate of its own."""

    def __init__(self, module: Any, name: str) -> None:
        super().__init__(module, name, module.num_heads, [module.head_dim] * 3, module.head_dim**2)

    def shard(self, ranks: Ranks) -> dict[str, Cut]:
        cuts, module = super().shard(ranks), self.module
        for sized in (module, module.forget_gate):
            sized.num_heads, sized.qkv_dim = self.parts, self.parts * module.head_dim
        heads, channels = ranks.share(self.all_parts), ranks.share(self.all_parts, module.head_dim)
        for projection in ("q_proj", "k_proj", "v_proj", "g_b_proj", "forget_gate.f_b_proj"):
            cuts[f"{projection}.weight"] = rows(channels)
        return cuts | {
            "b_proj.weight": rows(heads),
            "forget_gate.dt_bias": rows(channels),
            "forget_gate.A_log": Cut(2, (heads,)),
            "o_proj.weight": columns(channels),
        }

    def forward(self, step: CacheStep, hidden_states: Tensor, **_: Any) -> Tensor:
        module, hidden = self.module, hidden_states[0]
        sections = module.q_proj(hidden), module.k_proj(hidden), module.v_proj(hidden)
        inputs = torch.cat([section.unflatten(-1, (self.parts, -1)) for section in sections], -1)
        query, key, value = self.convolve(step, inputs)
        log_decay, beta = module.forget_gate(hidden_states)[0], module.b_proj(hidden).sigmoid()
        outputs = step.delta_rule(self.name, query, key, value, log_decay, beta)
        gate = module.g_b_proj(module.g_a_proj(hidden)).reshape(outputs.shape)
        projected: Tensor = module.o_proj(module.o_norm(outputs, gate).flatten(1))
        return projected[None]
