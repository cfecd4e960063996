"""Finds a token's hidden state among those of a runner's last steps."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from splitserve.engine.sequence import Sequence
from splitserve.engine.step import Chunk


class HiddenStates:
    """Of one step, with a row for each token of its chunks."""

    def __init__(self, rows: Tensor, chunks: list[Chunk]) -> None:
        self.rows, self._chunks = rows, chunks

    def sampled(self) -> "HiddenStates":
        """A copy of the sampled tokens' rows, which outlasts the runner's next launch."""
        rows: list[int] = []
        chunks, row = [], 0
        for sequence, start, end, samples in self._chunks:
            row += end - start
            rows += range(row - samples, row)
            chunks.append((sequence, end - samples, end, samples))
        return HiddenStates(self.copy_of(rows), chunks)

    def row(self, sequence: Sequence, position: int) -> int | None:
        shift, positions = self._places.get(sequence, (0, ()))
        return position + shift if position in positions else None

    def copy_of(self, rows: list[int]) -> Tensor:
        first = rows[0] if rows else 0
        if rows == list(range(first, first + len(rows))):
            return self.rows[first : first + len(rows)].clone()
        return self.rows[_indices(rows, self.rows)]

    @cached_property
    def _places(self) -> dict[Sequence, tuple[int, range]]:
        """What takes a position to its row, and the positions that have one."""
        places, row = {}, 0
        for sequence, start, end, _ in self._chunks:
            places[sequence] = row - start, range(start, end)
            row += end - start
        return places


def gather(steps: Iterable[HiddenStates], wanted: list[tuple[Sequence, int]]) -> Tensor:
    """Each position's row in the first of the steps that has one, or else zeros."""
    missing, gathered = dict(enumerate(wanted)), None
    for step in steps:
        rows = {at: row for at, place in missing.items() if (row := step.row(*place)) is not None}
        if len(rows) == len(wanted):
            return step.copy_of(list(rows.values()))
        if gathered is None:
            gathered = step.rows.new_zeros(len(wanted), step.rows.shape[1])
        if rows:
            gathered[_indices(list(rows), gathered)] = step.copy_of(list(rows.values()))
            missing = {at: place for at, place in missing.items() if at not in rows}
        if not missing:
            break
    assert gathered is not None
    return gathered


def _indices(rows: list[int], like: Tensor) -> Tensor:
    return torch.tensor(rows).to(like.device, non_blocking=True)
