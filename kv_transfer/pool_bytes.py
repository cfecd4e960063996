"""Copies a pool's blocks to and from host memory, from any thread."""

import numpy as np
import torch


class PoolBytes:
    def __init__(self, pool: torch.Tensor) -> None:
        self._blocks = pool.flatten(1).view(torch.uint8)  # [block, byte]
        self.blocks, self.block_bytes = self._blocks.shape
        # A stream of its own, so that a copy does not queue behind the model's steps.
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None

    def get(self, block: int) -> memoryview:
        if not self._stream:
            return self._blocks[block].numpy().copy().data
        with torch.cuda.stream(self._stream):
            return self._blocks[block].cpu().numpy().data

    def put(self, block: int, data: memoryview) -> None:
        """Returns once the bytes are there."""
        values = np.frombuffer(data, np.uint8)
        if not self._stream:
            self._blocks[block].numpy()[:] = values
            return
        with torch.cuda.stream(self._stream):
            self._blocks[block].copy_(torch.from_numpy(np.require(values, requirements="W")))
