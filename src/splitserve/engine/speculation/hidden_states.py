"""Finds a token's hidden state among those that a runner kept of its last step."""

from functools import cached_property

import torch
from torch import Tensor

from splitserve.engine.runner import Runner
from splitserve.engine.sequence import Sequence
from splitserve.engine.step import Chunk


class HiddenStates:
    """It holds until the runner's next launch. A step that nobody asks about costs nothing."""

    def __init__(self, runner: Runner, chunks: list[Chunk]) -> None:
        self._runner, self._chunks = runner, chunks

    def has(self, sequence: Sequence, position: int) -> bool:
        return position in self._places.get(sequence, (0, ()))[1]

    def take(self, wanted: list[tuple[Sequence, range]]) -> Tensor:
        """A row for each position. It is zeros for a token that the step did not compute."""
        rows = []
        for sequence, positions in wanted:
            shift, computed = self._places.get(sequence, (0, ()))
            rows += [position + shift if position in computed else -1 for position in positions]
        kept, first = self._runner.hidden_states(), rows[0]
        if first >= 0 and rows == list(range(first, first + len(rows))):
            return kept[first : first + len(rows)].clone()
        places = torch.tensor(rows).to(kept.device, non_blocking=True)
        return kept[places].masked_fill_(places[:, None] < 0, 0)

    @cached_property
    def _places(self) -> dict[Sequence, tuple[int, range]]:
        """What takes a position to its row, and the positions that have one."""
        places, row = {}, 0
        for sequence, start, end, _ in self._chunks:
            places[sequence] = row - start, range(start, end)
            row += end - start
        return places
