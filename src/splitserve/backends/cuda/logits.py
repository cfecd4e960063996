"""Edits logits before the draw, and scores tokens in them. Nothing here waits for the GPU."""

import math

import numpy as np
import torch
from torch import Tensor

from splitserve.backends.cuda.upload import stage
from splitserve.engine.batch import Edits, SamplingBatch


def edited(logits: Tensor, sampling: SamplingBatch) -> Tensor:
    """A float32 copy if there is anything to change: 16 bits would round a small penalty away."""
    if not (len(sampling.penalties.starts) or len(sampling.shifts.starts) or len(sampling.masked)):
        return logits
    logits = logits.to(torch.float32, copy=True)
    flat = logits.view(-1)
    if len(sampling.penalties.starts):
        places, penalties = _staged(sampling.penalties, logits)
        values = flat.index_select(0, places)
        flat.index_copy_(0, places, torch.where(values > 0, values / penalties, values * penalties))
    if len(sampling.shifts.starts):
        flat.index_add_(0, *_staged(sampling.shifts, logits))
    if len(sampling.masked):
        samples, bits = sampling.masked.astype(np.int64), sampling.masks.view(np.uint8)
        rows, masks = stage({"rows": samples, "masks": bits}, logits.device).values()
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        banned = (masks[:, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[1]] == 0
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(banned, -math.inf))
    return logits


def peaks(logits: Tensor, edited_logits: Tensor) -> Tensor:
    """The argument of `faults_by_sample`. Torch's maximum passes a NaN on; Triton's drops it."""
    before = logits.amax(1).float()
    return torch.stack([before, before if edited_logits is logits else edited_logits.amax(1)])


def score(logits: Tensor, sampling: SamplingBatch, samples: Tensor) -> tuple[Tensor, Tensor]:
    """The arguments of `scores_by_sample`."""
    rows, targets, num_top_logprobs = sampling.scored.T.astype(np.int64)
    staged = stage({"rows": rows, "targets": targets}, logits.device)
    logprobs = logits.index_select(0, staged["rows"]).log_softmax(1, dtype=torch.float32)
    drawn = samples.index_select(0, staged["rows"])
    tokens = torch.where(staged["targets"] < 0, drawn, staged["targets"])
    values, ids = logprobs.topk(int(num_top_logprobs.max()))
    return torch.cat([logprobs.gather(1, tokens[:, None]), values], dim=1), ids


def _staged(edits: Edits, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each entry's place in the flattened logits, and its value."""
    starts, token_ids, values = stage(edits._asdict(), logits.device).values()
    entries = torch.arange(len(values), dtype=torch.int32, device=logits.device)
    rows = torch.searchsorted(starts, entries, right=True) - 1
    return rows * logits.shape[1] + token_ids, values
