"""The `CacheStep` of the torch back end: stores a batch's tokens, and hands on the arithmetic."""

import functools
import importlib.util
from typing import TYPE_CHECKING

from torch import Tensor

from splitserve.backends.torch import compressed, recurrences
from splitserve.backends.torch.planes import indices
from splitserve.backends.torch.readers import KernelReader, Reader
from splitserve.backends.torch.states import Recurrence, advance
from splitserve.backends.torch.step_pool import StepPool
from splitserve.engine.batch import Batch
from splitserve.engine.runner import RunnerOptions
from splitserve.models.cache_plan import CachePlan

if TYPE_CHECKING:
    from splitserve.backends.cuda.card import Card


class TorchStep:
    """Making one carries out the batch's copies. `pool` is uint8 [blocks, block_bytes].

    With a `card`, Triton kernels do the attention, and 8 bits mean FP8.
    """

    def __init__(
        self,
        batch: Batch,
        plan: CachePlan,
        pool: Tensor,
        options: RunnerOptions,
        card: "Card | None" = None,
    ) -> None:
        self.token_ids = indices(batch.token_ids, pool.device)
        self.positions = indices(batch.positions, pool.device)
        self.sample_rows = indices(batch.sample_rows, pool.device)
        self.head_inputs = batch.head_inputs.hidden_states if batch.head_inputs else None
        self.kept: dict[int, Tensor] = {}
        self._batch = batch
        self._pool = StepPool(batch, plan, pool, options, is_fp8=pool.is_cuda or card is not None)
        self._reader = Reader(self._pool)
        if card:
            from splitserve.backends.cuda.step_attention import StepAttention  # imports Triton

            kernels = StepAttention(batch, plan, pool, options, card)
            self._reader = KernelReader(self._pool, kernels, batch, self.positions)
        # The library multiplies float32 as TF32, which would break the promise of that dtype.
        uses_library = card is not None and options.dtype.itemsize == 2
        self._delta_rule, self._scan = _recurrences(uses_library)
        for source, target in batch.copies:
            pool[target] = pool[source]

    def attend(
        self,
        layer: str,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        scale: float,
        sinks: Tensor | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        if key is not None and value is not None:
            self._store(layer, 0, key)
            self._store(layer, 1, value)
        return self._reader.attend(layer, query, scale, sinks, softcap)

    def select(
        self, layer: str, query: Tensor, key: Tensor, head_weights: Tensor, count: int
    ) -> Tensor:
        self._store(layer, 1, key[:, None])
        count = min(count, int(self._batch.context_lens.max()))
        return self._reader.select(layer, query, head_weights, count)

    def attend_latent(
        self,
        layer: str,
        query: Tensor,
        latent: Tensor,
        key_up: Tensor,
        value_up: Tensor,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        self._store(layer, 0, latent[:, None])
        return self._reader.attend_latent(layer, query, key_up, value_up, scale, selected)

    def recall(
        self, layer: str, key: Tensor, value: Tensor, ratio: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        self._store(layer, 0, key[:, None])
        self._store(layer, 1, value[:, None])
        ends = compressed.run_ends(self._batch, ratio)
        windows = self._pool.window_slots(layer, ends)
        keys, values = (self._pool.plane(layer, number).read(windows)[:, 0] for number in (0, 1))
        return indices(self._batch.positions[ends], key.device), keys, values

    def select_compressed(
        self, layer: str, query: Tensor, rows: Tensor, head_weights: Tensor, count: int
    ) -> Tensor:
        kept, buckets = self._store_compressed(layer, rows), self._pool.buckets(layer)
        return compressed.select_rows(buckets, self.positions, kept, query, head_weights, count)

    def attend_compressed(
        self,
        layer: str,
        query: Tensor,
        key: Tensor,
        scale: float,
        sinks: Tensor,
        earlier: tuple[str, Tensor] | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        self._store(layer, 0, key[:, None])
        keys, scaled = self._pool.plane(layer, 0), query.float() * scale
        partials = [compressed.attend_window(self._pool.buckets(layer), keys, scaled)]
        if earlier is not None:
            kept, buckets = self._store_compressed(*earlier), self._pool.buckets(earlier[0])
            if selected is None:
                partials.append(compressed.attend_all_rows(buckets, self.positions, kept, scaled))
            else:
                partials.append(compressed.attend_selected_rows(buckets, selected, kept, scaled))
        return compressed.merge(partials, sinks).to(query.dtype)

    def convolve(self, layer: str, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        taps = weight.permute(2, 0, 1).float().contiguous()
        recurrence = functools.partial(recurrences.convolve, taps=taps, bias=bias)
        piece = self._pool.state_piece(layer, is_convolution=True)
        return advance(self._pool.rounds, piece, recurrence, [inputs], inputs.dtype)

    def delta_rule(
        self, layer: str, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        inputs, piece = [query, key, value, log_decay, beta], self._pool.state_piece(layer)
        return advance(self._pool.rounds, piece, self._delta_rule, inputs, value.dtype)

    def scan(
        self,
        layer: str,
        inputs: Tensor,
        time_step: Tensor,
        decay_rate: Tensor,
        b: Tensor,
        c: Tensor,
    ) -> Tensor:
        stepped = [inputs * time_step[..., None], time_step * decay_rate, b, c]
        piece = self._pool.state_piece(layer)
        return advance(self._pool.rounds, piece, self._scan, stepped, time_step.dtype)

    def _store(self, layer: str, plane: int, vectors: Tensor) -> None:
        self._pool.plane(layer, plane).write(self._pool.new_slots(layer), vectors)

    def _store_compressed(self, layer: str, rows: Tensor) -> compressed.CompressedRows:
        kept = self._pool.compressed_rows(layer)
        slots = self._batch.slots[compressed.run_ends(self._batch, kept.ratio)]
        kept.write(indices(slots, rows.device), rows)
        return kept


@functools.cache
def _recurrences(uses_library: bool) -> tuple[Recurrence, Recurrence]:
    if uses_library and importlib.util.find_spec("fla"):
        from splitserve.backends.torch import fla_recurrences

        return fla_recurrences.delta_rule, fla_recurrences.scan
    return recurrences.delta_rule, recurrences.scan
