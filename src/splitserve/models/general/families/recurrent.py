"""What recurrent layers share: a short convolution, whose inputs are kept beside the state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from splitserve.engine.ranks import Ranks
from splitserve.models.cache_plan import StateCache
from splitserve.models.general.mixer import Cut, Mixer, rows
from splitserve.models.general.step import CacheStep


class RecurrentMixer(Mixer):
    """The convolution's channels come in sections, such as the queries, the keys and the values.

    transformers lays them out section by section. The cache keeps them part by part, each part with
    its share of every section, so that a state can move between workers of any sizes.
    """

    def __init__(
        self, module: Any, name: str, parts: int, sections: Sequence[int], state_values: int
    ) -> None:
        """`sections` and `state_values` are of one part."""
        super().__init__(module, name)
        self.all_parts = self.parts = parts
        self.sections = list(sections)
        conv_values = sum(sections) * (module.conv_kernel_size - 1)
        self.cache = StateCache(parts=parts, conv_values=conv_values, state_values=state_values)
        self._activate = ACT2FN[module.activation]
        self._filters: tuple[Tensor, Tensor | None] | None = None

    def divides(self, ranks: int) -> bool:
        return self.all_parts % ranks == 0

    def shard(self, ranks: Ranks) -> dict[str, Cut]:
        self.parts = max(self.all_parts // ranks.count, 1)
        conv = self.module.conv1d
        self.module.conv_dim = self.parts * sum(self.sections)
        conv.in_channels = conv.out_channels = conv.groups = self.module.conv_dim
        cut = self.cut_sections(ranks, self.sections)
        return {f"conv1d.{name}": cut for name, _ in conv.named_parameters()}

    def loaded(self) -> None:
        self._filters = self._arrange_filters()

    def cut_sections(self, ranks: Ranks, sections: Sequence[int]) -> Cut:
        """This rank's rows of a parameter in sections, which have so many rows for each part."""
        runs, start = [], 0
        for width in sections:
            run = ranks.share(self.all_parts, width)
            runs.append(slice(start + run.start, start + run.stop))
            start += self.all_parts * width
        return rows(*runs)

    def by_part(self, channels: Tensor) -> Tensor:
        """From [..., channels], section by section, to [..., parts, a part's channels]."""
        sections = channels.split([self.parts * width for width in self.sections], -1)
        return torch.cat([section.unflatten(-1, (self.parts, -1)) for section in sections], -1)

    def convolve(self, step: CacheStep, inputs: Tensor) -> list[Tensor]:
        """From [tokens, parts, channels] to each section, activated: [tokens, parts, width]."""
        weight, bias = self._filters or self._arrange_filters()
        outputs = self._activate(step.convolve(self.name, inputs, weight, bias))
        return list(outputs.split(self.sections, -1))

    def _arrange_filters(self) -> tuple[Tensor, Tensor | None]:
        conv = self.module.conv1d
        weight = self.by_part(conv.weight[:, 0].T).permute(1, 2, 0).contiguous()
        return weight, None if conv.bias is None else self.by_part(conv.bias)
