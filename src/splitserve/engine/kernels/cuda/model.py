"""The model on its device, with the buffers that every step goes through.

Nothing here waits: each call queues work on the current stream. That order is what lets one
set of buffers serve a step and the next one, launched before the first has run.
"""

import torch
from torch import Tensor

from splitserve.engine.batch import Sampling
from splitserve.engine.kernels.cuda import sampler
from splitserve.engine.kernels.cuda.card import Card
from splitserve.engine.kernels.cuda.kernels import CudaKernels, CudaStep
from splitserve.engine.kernels.cuda.logits import edited, score
from splitserve.engine.kernels.cuda.padding import Padding, blank_inputs
from splitserve.engine.kernels.cuda.tiling import Tiling
from splitserve.engine.kernels.cuda.upload import Arrays, packed_bytes, upload, views
from splitserve.engine.models.decoder import Decoder
from splitserve.engine.models.weights import Weights
from splitserve.engine.runner import RunnerOptions
from splitserve.model_spec import ModelSpec


class DeviceModel:
    def __init__(
        self, spec: ModelSpec, weights: Weights, options: RunnerOptions, card: Card
    ) -> None:
        tiling = Tiling.choose(spec, options.dtype.itemsize, card)
        self.padding = Padding(tiling, options)
        self._decoder = Decoder(spec, weights, CudaKernels(spec, options, tiling, card))
        self._block_shape = (spec.kv_heads, spec.layers, 2, options.block_size, spec.head_dim)

        sequences, samples, device = options.max_num_seqs, options.max_samples, card.device
        table_bytes = 4 * sequences * (options.max_model_len // options.block_size + 2)
        input_bytes = packed_bytes(blank_inputs(self.padding.largest_shape())) + table_bytes
        self._inputs = torch.empty(input_bytes, dtype=torch.uint8, device=device)
        self._samples = torch.zeros(samples, dtype=torch.int32, device=device)
        self._logits = torch.empty(samples, spec.vocab_size, dtype=options.dtype, device=device)

    def new_pool(self, blocks: int) -> Tensor:
        return self._logits.new_empty(blocks, *self._block_shape)

    def stage(self, inputs: Arrays) -> None:
        """Inputs of one shape always land on the same addresses, where its graph reads them."""
        upload(inputs, self._inputs)

    def forward(self, inputs: Arrays, pool: Tensor) -> Tensor:
        """Run on what was staged; `inputs` gives only its sizes."""
        staged = views(inputs, self._inputs)
        step = CudaStep(**staged, pool=pool, last_samples=self._samples, logits=self._logits)
        return self._decoder.forward(step)

    def sample(self, sampling: Sampling) -> list[Tensor]:
        """Draw from the last forward pass. The next one can name these tokens as `-1 - i`.

        The tokens are followed by the two halves of their scores, if any were asked for.
        """
        count = len(sampling.temperatures)
        samples, logits = self._samples[:count], self._logits[:count]
        if count:
            sampler.sample(samples, edited(logits, sampling), sampling)
        return [samples, *(score(logits, sampling, samples) if len(sampling.scored) else ())]
