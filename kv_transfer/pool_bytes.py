"""Copies a pool's bytes to and from host memory, from any thread."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
import torch

Span = tuple[int, int]  # an offset in the pool, and a length


class BlockBytes(Protocol):
    """A group's block or snapshot, with its parts in order however many ranks hold them."""

    def get(self, blocks: Sequence[int], group: int) -> memoryview: ...

    def put(self, blocks: Sequence[int], group: int, data: memoryview) -> None: ...


class PoolBytes:
    def __init__(self, pool: torch.Tensor) -> None:
        self._bytes = pool.view(torch.uint8).flatten()
        self.blocks, self.block_bytes = len(pool), pool[0].nbytes
        # A stream of its own, so that a copy does not queue behind the model's steps.
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None

    def spans(self, blocks: Sequence[int], size: int) -> list[Span]:
        """The first `size` bytes of these blocks, taken end to end."""
        step = self.block_bytes
        starts = range(0, size, step)
        return [(b * step, min(step, size - at)) for b, at in zip(blocks, starts, strict=True)]

    def get(self, spans: Iterable[Span]) -> memoryview:
        parts = self._parts(spans)
        if not self._stream:
            return np.concatenate([part.numpy() for part in parts]).data
        with _on(self._stream):
            staging, pieces = _staging(parts)
            for piece, part in zip(pieces, parts, strict=True):
                piece.copy_(part, non_blocking=True)
        self._stream.synchronize()
        return staging.numpy().copy().data  # a tier keeps it, and pinned memory is scarce

    def put(self, spans: Iterable[Span], data: bytes | memoryview) -> None:
        """Returns once the bytes are there."""
        parts, values = self._parts(spans), np.frombuffer(data, np.uint8)
        if not self._stream:
            for part in parts:
                part.numpy()[:], values = values[: len(part)], values[len(part) :]
            return
        with _on(self._stream):
            staging, pieces = _staging(parts)
            staging.numpy()[:] = values[: len(staging)]
            for piece, part in zip(pieces, parts, strict=True):
                part.copy_(piece, non_blocking=True)
        self._stream.synchronize()

    def _parts(self, spans: Iterable[Span]) -> list[torch.Tensor]:
        return [self._bytes[offset : offset + length] for offset, length in spans]


def _staging(parts: list[torch.Tensor]) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
    """Pinned memory, which torch reuses, and its piece for each part."""
    lengths = [len(part) for part in parts]
    staging = torch.empty(sum(lengths), dtype=torch.uint8, pin_memory=parts[0].is_cuda)
    return staging, torch.split(staging, lengths)


def _on(stream: torch.cuda.Stream) -> torch.cuda.StreamContext:
    # A new thread is on GPU 0, and going back there would make a context in that GPU's memory.
    torch.cuda.set_device(stream.device)
    return torch.cuda.stream(stream)
