"""A top k whose ties do not depend on the device or the batch."""

import torch
from torch import Tensor


def top_indices(scores: Tensor, count: int) -> Tensor:
    """Of the best float32 scores in the last axis, best first. Of equal ones, the earlier wins."""
    bits = (scores + 0.0).view(torch.int32)  # adding turns -0 into 0
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    numbers = torch.arange(scores.shape[-1], device=scores.device)
    return (ordered << 32).sub_(numbers).topk(count).indices
