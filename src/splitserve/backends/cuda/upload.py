"""Sends a step's arrays to the GPU in one copy, without waiting for the GPU."""

import itertools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays = dict[str, NDArray[Any]]

# Triton compiles anew for a pointer that is aligned differently from the one it saw before.
ALIGNMENT = 16


def packed_bytes(arrays: Arrays) -> int:
    return _offsets(arrays)[-1]


def upload(arrays: Arrays, target: Tensor) -> None:
    """Lay the arrays end to end in the bytes of `target`, after the work already queued."""
    offsets = _offsets(arrays)
    # torch reuses pinned memory only once the copies queued from it have run.
    staging = torch.empty(offsets[-1], dtype=torch.uint8, pin_memory=target.is_cuda)
    host = staging.numpy()
    for array, offset in zip(arrays.values(), offsets, strict=False):
        host[offset : offset + array.nbytes] = array.ravel().view(np.uint8)
    target[: len(host)].copy_(staging, non_blocking=True)


def stage(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    """The arrays on the device, in a buffer of their own."""
    buffer = torch.empty(packed_bytes(arrays), dtype=torch.uint8, device=device)
    upload(arrays, buffer)
    return views(arrays, buffer)


def views(arrays: Arrays, target: Tensor) -> dict[str, Tensor]:
    """Where `upload` puts each array."""
    return {
        name: target[offset : offset + array.nbytes]
        .view(getattr(torch, array.dtype.name))
        .view(array.shape)
        for (name, array), offset in zip(arrays.items(), _offsets(arrays), strict=False)
    }


def _offsets(arrays: Arrays) -> list[int]:
    sizes = (array.nbytes + -array.nbytes % ALIGNMENT for array in arrays.values())
    return list(itertools.accumulate(sizes, initial=0))
