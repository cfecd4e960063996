"""The model on its device, with the buffers that every step goes through.

Nothing here waits: each call queues work on the current stream. That order is what lets one
set of buffers serve a step and the next one, launched before the first has run.
"""

import torch
from torch import Tensor

from splitserve.backends.cuda import sampler
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.flash_prefill import flash_prefill_if_faster
from splitserve.backends.cuda.kernels import CudaKernels, CudaStep
from splitserve.backends.cuda.logits import edited, peaks, score
from splitserve.backends.cuda.padding import Padding, blank_inputs
from splitserve.backends.cuda.tiling import HeadShape, Tiling
from splitserve.backends.cuda.upload import Arrays, packed_bytes, upload, views
from splitserve.backends.pool_layout import block_shape
from splitserve.engine.batch import SamplingBatch
from splitserve.engine.runner import RunnerOptions
from splitserve.models.heads.eagle3_spec import Eagle3Spec
from splitserve.models.spec import ModelSpec
from splitserve.models.tuned import tuned_model
from splitserve.models.weights import Weights


class DeviceModel:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        options: RunnerOptions,
        card: Card,
        tries_flash: bool = False,
    ) -> None:
        ranks, share = options.ranks, spec.per_rank(options.ranks.count)
        tiling = Tiling.choose(HeadShape.of(share), options.dtype.itemsize, card)
        flash = flash_prefill_if_faster(share, options, tiling, card) if tries_flash else None
        self.padding = Padding(tiling, options, has_flash=flash is not None)
        kernels = CudaKernels(share, options, tiling, card, flash)
        self._decoder = tuned_model(spec, weights, kernels, options)
        self._block_shape = block_shape(spec, options)
        self._pool_dtype = torch.uint8 if options.has_8_bit_kv else options.dtype

        sequences, device = options.max_num_seqs, card.device
        samples = options.max_samples if ranks.index == 0 else 0
        table_bytes = 4 * sequences * (options.max_model_len // options.block_size + 2)
        input_bytes = packed_bytes(blank_inputs(self.padding.largest_shape())) + table_bytes
        self._inputs = torch.empty(input_bytes, dtype=torch.uint8, device=device)
        self._samples = torch.zeros(samples, dtype=torch.int32, device=device)
        self.logits = torch.empty(samples, spec.vocab_size, dtype=options.dtype, device=device)
        tokens, zeros = options.max_num_batched_tokens, self.logits.new_zeros
        self.kept = zeros(tokens, len(options.kept_layers), spec.hidden_size)
        self.head_inputs: tuple[Tensor, ...] = ()
        if isinstance(spec, Eagle3Spec):
            self.head_inputs = zeros(tokens, spec.hidden_size), zeros(tokens, spec.target_width)

    def new_pool(self, blocks: int) -> Tensor:
        return self.logits.new_empty(blocks, *self._block_shape, dtype=self._pool_dtype)

    def stage(self, inputs: Arrays) -> None:
        """Inputs of one shape always land on the same addresses, where its graph reads them."""
        upload(_for_device(inputs), self._inputs)

    def forward(self, inputs: Arrays, pool: Tensor) -> None:
        """Run on what was staged; `inputs` gives only its sizes, and its long chunks."""
        step = CudaStep(
            **views(_for_device(inputs), self._inputs),
            long_chunks=inputs["long_chunks"].tolist() if "long_chunks" in inputs else (),
            pool=pool,
            last_samples=self._samples,
            logits=self.logits,
            kept=self.kept,
            head_inputs=self.head_inputs,
        )
        self._decoder.forward(step)

    def sample(self, sampling: SamplingBatch) -> list[Tensor]:
        """Draw from the last forward pass. The next one can name these tokens as `-1 - i`.

        Then come their rows' peaks, and the two halves of their scores if any were asked for.
        """
        count = len(sampling.temperatures)
        samples, logits = self._samples[:count], self.logits[:count]
        edited_logits = edited(logits, sampling)
        if count:
            sampler.sample(samples, edited_logits, sampling)
        scores = score(logits, sampling, samples) if len(sampling.scored) else ()
        return [samples, peaks(logits, edited_logits), *scores]


def _for_device(inputs: Arrays) -> Arrays:
    return {name: array for name, array in inputs.items() if name != "long_chunks"}
