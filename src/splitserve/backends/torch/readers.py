"""The halves of `CacheStep`'s attention that read the pool, once the batch's tokens are in it."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from splitserve.backends.torch import attention, latent
from splitserve.backends.torch.ranking import top_indices
from splitserve.backends.torch.step_pool import StepPool
from splitserve.backends.torch.tiles import TILE_VALUES
from splitserve.engine.batch import Batch

if TYPE_CHECKING:
    from splitserve.backends.cuda.step_attention import StepAttention

# Expanding DeepSeek's latents takes less arithmetic from 171 tokens on, but many more launches.
_MOST_ABSORBED_TOKENS = 512


class Reader:
    """Gathers what each bucket of sequences sees, and computes on it with torch."""

    def __init__(self, pool: StepPool) -> None:
        self._pool = pool

    def attend(
        self, layer: str, query: Tensor, scale: float, sinks: Tensor | None, softcap: float | None
    ) -> Tensor:
        keys, values = self._pool.plane(layer, 0), self._pool.plane(layer, 1)
        output = query.new_empty(*query.shape[:2], values.width)
        for bucket in self._pool.buckets(layer):
            gathered = query[bucket.rows], keys.read(bucket.keys), values.read(bucket.keys)
            output[bucket.rows] = attention.attend(bucket, *gathered, scale, sinks, softcap)
        return output

    def select(self, layer: str, query: Tensor, head_weights: Tensor, count: int) -> Tensor:
        keys = self._pool.plane(layer, 1)
        selected = query.new_empty(len(query), count, dtype=torch.int32)
        for bucket in self._pool.buckets(layer):
            rows = bucket.rows
            selected[rows] = latent.select(bucket, keys, query[rows], head_weights[rows], count)
        return selected

    def attend_latent(
        self,
        layer: str,
        query: Tensor,
        key_up: Tensor,
        value_up: Tensor,
        scale: float,
        selected: Tensor | None,
    ) -> Tensor:
        latents = self._pool.plane(layer, 0)
        output = query.new_empty(*query.shape[:2], value_up.shape[1])
        for bucket in self._pool.buckets(layer):
            rows = bucket.rows
            own = None if selected is None else selected[rows]
            output[rows] = latent.attend(bucket, latents, query[rows], key_up, value_up, scale, own)
        return output


class KernelReader(Reader):
    """Triton kernels read the blocks where they lie."""

    def __init__(
        self, pool: StepPool, kernels: "StepAttention", batch: Batch, positions: Tensor
    ) -> None:
        super().__init__(pool)
        self._kernels, self._batch, self._positions = kernels, batch, positions

    def attend(
        self, layer: str, query: Tensor, scale: float, sinks: Tensor | None, softcap: float | None
    ) -> Tensor:
        return self._kernels.attend(layer, query, scale, sinks, softcap)

    def select(self, layer: str, query: Tensor, head_weights: Tensor, count: int) -> Tensor:
        selected = query.new_full((len(query), count), -1, dtype=torch.int32)
        # Ranking makes tensors of 8 bytes a score.
        size = max(TILE_VALUES // (2 * int(self._batch.context_lens.max())), 1)
        for some in (slice(at, at + size) for at in range(0, len(query), size)):
            scores = self._kernels.index_scores(layer, query, head_weights, some)
            best = top_indices(scores, min(count, scores.shape[1]))
            is_later = best > self._positions[some, None]
            selected[some, : best.shape[1]] = best.masked_fill_(is_later, -1)
        return selected

    def attend_latent(
        self,
        layer: str,
        query: Tensor,
        key_up: Tensor,
        value_up: Tensor,
        scale: float,
        selected: Tensor | None,
    ) -> Tensor:
        """The kernels take absorbed queries. A long chunk's latents are expanded with torch."""
        most = _MOST_ABSORBED_TOKENS if selected is None else math.inf
        counts = np.diff(self._batch.query_starts)
        if counts.min() > most:
            return super().attend_latent(layer, query, key_up, value_up, scale, None)
        absorbed = latent.absorb(query, key_up)
        mixed = self._kernels.attend_latent(layer, absorbed, scale, selected, most)
        output = latent.project_values(mixed, value_up)
        for bucket in self._pool.buckets(layer) if counts.max() > most else ():
            rows, latents = bucket.rows, self._pool.plane(layer, 0)
            if rows.shape[1] > most:
                own = query[rows]
                output[rows] = latent.attend(bucket, latents, own, key_up, value_up, scale, None)
        return output
