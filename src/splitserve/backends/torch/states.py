"""Moves recurrent states between the pool and the operations that advance them."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splitserve.backends.torch.planes import indices
from splitserve.engine.batch import NO_BLOCK, Batch

# Takes states [sequences, values], which it may change, and inputs [sequences, tokens, ...].
# Gives the outputs, and the states after the last token.
Recurrence = Callable[..., tuple[Tensor, Tensor]]
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Segments(NamedTuple):
    """Equally long runs of tokens, each from one stored state to the next of its sequence."""

    rows: Tensor  # [segments, tokens]
    sources: Tensor | None  # [segments, state blocks]; None for states of zeros
    targets: Tensor  # [writes, state blocks]
    writers: Tensor | None  # [writes]: the segment that each follows, if any has several

    def take(self, tensor: Tensor) -> Tensor:
        """[segments, tokens, ...], with no copy if these are the whole batch, as in decoding."""
        is_whole = self.rows.numel() == len(tensor)
        return tensor.unflatten(0, self.rows.shape) if is_whole else tensor[self.rows]


class StatePiece:
    """The same run of float32 values in each of a rank's parts of a state.

    It may cross from one block to another anywhere, so it moves in cells that never do.
    """

    def __init__(
        self, pool: Tensor, parts: int, part_bytes: int, offset_bytes: int, values: int
    ) -> None:
        self.values = parts * values
        cell_bytes = math.gcd(pool.shape[1], part_bytes, offset_bytes, 4 * values)
        self._cells = pool.view(-1, cell_bytes).view(_WORDS[math.gcd(cell_bytes, 8)])
        self._block_cells = pool.shape[1] // cell_bytes
        sizes = (size // cell_bytes for size in (part_bytes, offset_bytes, 4 * values))
        self._blocks, self._places = _cell_places(parts, *sizes, self._block_cells, pool.device)

    def read(self, segments: Segments) -> Tensor:
        count = len(segments.rows)
        if segments.sources is None:
            return self._cells.new_zeros(count, self.values, dtype=torch.float32)
        cells: Tensor = self._cells.index_select(0, self._numbers(segments.sources))
        return cells.view(count, -1).view(torch.float32)

    def write(self, segments: Segments, states: Tensor) -> None:
        if segments.writers is not None:
            states = states[segments.writers]
        cells = states.contiguous().view(-1).view(self._cells.dtype).view(-1, self._cells.shape[1])
        self._cells.index_copy_(0, self._numbers(segments.targets), cells)

    def _numbers(self, tables: Tensor) -> Tensor:
        return (tables[:, self._blocks] * self._block_cells + self._places).view(-1)


@functools.lru_cache(maxsize=1024)  # every step asks for the same two of each layer
def _cell_places(
    parts: int, part_cells: int, first: int, count: int, block_cells: int, device: torch.device
) -> tuple[Tensor, ...]:
    """For each cell, the index of its block among a state's, and its own in that block."""
    cells = np.arange(parts)[:, None] * part_cells + np.arange(first, first + count)
    return indices(np.stack(divmod(cells.ravel(), block_cells)), device).unbind()


def cut_into_rounds(batch: Batch, device: torch.device) -> list[list[Segments]]:
    """Round `i` has segment `i` of every sequence, which reads what the round before it wrote."""
    moves = batch.states
    assert moves is not None
    writes = defaultdict[int, list[int]](list)
    for write, row in enumerate(moves.rows.tolist()):
        writes[row].append(write)
    owners = np.searchsorted(batch.query_starts, list(writes), side="right") - 1

    alike = defaultdict[tuple[int, int, bool], list[tuple[int, int]]](list)
    tables = np.concatenate([moves.sources, moves.targets])
    start, number, source, last_owner = 0, 0, 0, -1
    for row, owner in zip(writes, owners.tolist(), strict=True):
        if owner != last_owner:
            number, source, last_owner = 0, owner, owner
        alike[number, row + 1 - start, tables[source, 0] == NO_BLOCK].append((row, source))
        start, number, source = row + 1, number + 1, len(moves.sources) + writes[row][0]

    rounds = defaultdict[int, list[Segments]](list)
    for (number, tokens, is_new), members in alike.items():
        lasts, sources = np.array(members).T
        counts = [len(writes[row]) for row, _ in members]
        writers = np.arange(len(members)).repeat(counts)
        segments = Segments(
            rows=indices(lasts[:, None] + np.arange(1 - tokens, 1), device),
            sources=None if is_new else indices(tables[sources], device),
            targets=indices(moves.targets[[w for row, _ in members for w in writes[row]]], device),
            writers=indices(writers, device) if max(counts) > 1 else None,
        )
        rounds[number].append(segments)
    return [rounds[number] for number in range(len(rounds))]


def advance(
    rounds: list[list[Segments]],
    piece: StatePiece,
    recurrence: Recurrence,
    inputs: Sequence[Tensor],  # each [tokens, ...]
    dtype: torch.dtype,
) -> Tensor:
    """The outputs of all the batch's tokens, in `dtype`."""
    output = None
    for segments in rounds:
        # All are read first: a fork may start from the state that its parent is about to replace.
        for some, states in [(some, piece.read(some)) for some in segments]:
            outputs, states = recurrence(states, *(some.take(tensor) for tensor in inputs))
            piece.write(some, states)
            if some.rows.numel() == len(inputs[0]):
                return outputs.flatten(0, 1).to(dtype)
            if output is None:
                output = outputs.new_empty(len(inputs[0]), *outputs.shape[2:], dtype=dtype)
            output[some.rows] = outputs.to(dtype)
    assert output is not None
    return output
