"""The `Runner` of the general path: runs a model's own torch code, one step at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from splitserve.backends.cuda.logits import edited, peaks  # plain torch, on any device
from splitserve.backends.made_up import Chunk, blank_chunk, blocks_needed, made_up_batch
from splitserve.backends.torch.devices import Cpu, Device, Gpu
from splitserve.backends.torch.step import TorchStep
from splitserve.engine.batch import Batch, Edits, SamplingBatch, greedy_sampling
from splitserve.engine.runner import RunnerOptions, StepResult, faults_by_sample, scores_by_sample
from splitserve.models.cache_plan import CachePlan
from splitserve.models.general.step import StepModel


class TorchRunner:
    """`spare_bytes`, `allocate_pool` and `launch` may run the model, so all ranks call at once."""

    overlaps = False

    def __init__(
        self,
        model: StepModel,
        plan: CachePlan,
        vocab_size: int,
        options: RunnerOptions,
        device: torch.device,
    ) -> None:
        self._model, self._plan, self._options = model, plan, options
        self._device: Device = Gpu(options, device) if device.type == "cuda" else Cpu(options)
        self._logits = self._no_logits = torch.empty(0, vocab_size, device=device)
        self.layout = "by layer, [token][dim]"
        if options.has_8_bit_kv:
            self.layout += f":{self._device.byte_format},[token]:float32"

    def spare_bytes(self) -> int:
        return self._device.spare_bytes(self._run_largest_step)

    def allocate_pool(self, blocks: int) -> Tensor:
        layout = self._plan.layout
        self._pool = self._device.new_pool(blocks, layout.block_bytes)
        if blocks >= blocks_needed(layout, 1):  # or else no sequence will ever run
            tokens = min(2, self._options.max_num_batched_tokens, self._options.max_model_len)
            self._rehearse([blank_chunk(layout, tokens, tokens)])
            self._rehearse([blank_chunk(layout, 1, tokens)])
        return self._pool

    @torch.inference_mode()
    def launch(self, batch: Batch) -> None:
        self._device.enter()
        self._logits, self._began = self._no_logits, self._device.mark()
        step = TorchStep(batch, self._plan, self._pool, self._options, self._device.card)
        logits = self._model(step)
        if depths := self._options.kept_layers:
            self._kept = torch.cat([step.kept[depth] for depth in depths], 1)
        if logits is not None:
            self._logits = logits[:, : self._no_logits.shape[1]].contiguous()
        self._forwarded = self._device.mark()

    @torch.inference_mode()
    def sample(self, sampling: SamplingBatch) -> Callable[[], StepResult]:
        device, began, forwarded = self._device, self._began, self._forwarded
        logits = self._logits[: len(sampling.temperatures)]
        samples, edited_logits = logits.new_empty(len(logits), dtype=torch.int32), logits
        if len(logits):
            edited_logits = edited(logits, sampling)
            device.sample(samples, edited_logits, sampling)
        halves = device.score(logits, sampling, samples) if len(sampling.scored) else ()
        drawn = samples, peaks(logits, edited_logits), *halves
        results = [tensor.to("cpu", non_blocking=True) for tensor in drawn]
        ended = device.mark()

        def wait() -> StepResult:
            forward_ms, sample_ms = (
                device.wait_ms(began, forwarded),
                device.wait_ms(forwarded, ended),
            )
            samples, peaks, *halves = results
            scores = scores_by_sample(sampling, *(h.tolist() for h in halves)) if halves else {}
            faults = faults_by_sample(peaks.numpy())
            return StepResult(samples.tolist(), forward_ms, sample_ms, scores, faults)

        return wait

    def logits(self, samples: int) -> Tensor:
        return self._logits[:samples].to("cpu", torch.float32, copy=True)

    def hidden_states(self) -> Tensor:
        return self._kept

    def close(self) -> None:
        """It starts no threads."""

    def _run_largest_step(self) -> None:
        """Prompts at the end of the longest context, and then as many sequences as there may be."""
        layout, options = self._plan.layout, self._options
        self._pool = self._device.new_pool(blocks_needed(layout, 1), layout.block_bytes)
        context, budget = options.max_model_len, options.max_num_batched_tokens
        lengths = [min(context, budget - at) for at in range(0, budget, context)]
        self._rehearse([blank_chunk(layout, n, context) for n in lengths[: options.max_num_seqs]])
        sequences = min(options.max_num_seqs, budget)
        shares = (min((options.max_samples + s) // sequences, context) for s in range(sequences))
        self._rehearse([blank_chunk(layout, n, min(2 * n, context), n) for n in shares])

    def _rehearse(self, chunks: list[Chunk]) -> None:
        """With every kind of edit and score, which take memory of their own."""
        self.launch(made_up_batch(self._plan.layout, chunks))
        count, vocab_size = self._logits.shape
        sampling = greedy_sampling(count if self._options.ranks.index == 0 else 0)
        self.sample(sampling)()
        if len(sampling.temperatures):
            rows, zeros = np.arange(count, dtype=np.int32), np.zeros(count, np.int32)
            edits = Edits(np.arange(count + 1, dtype=np.int32), zeros, np.ones(count, np.float32))
            masks = np.full((count, -(-vocab_size // 32)), -1, np.int32)
            scored = np.stack([rows, zeros, zeros + 1], axis=1)
            self.sample(
                sampling._replace(
                    penalties=edits, shifts=edits, masked=rows, masks=masks, scored=scored
                )
            )()
