"""The `Runner` for the CPU."""

import itertools
import math
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from splitserve.backends.cpu import attention, experts, linear, rowwise, sampler
from splitserve.backends.cpu.formats import pairing
from splitserve.backends.cpu.memory import free_bytes, map_zeros, trim_heap
from splitserve.backends.cpu.program import EMPTY_STEP, Model, Step
from splitserve.backends.cpu.recorder import KernelRecorder
from splitserve.backends.cpu.replay import new_counters, replay
from splitserve.backends.pool_layout import block_shape
from splitserve.engine.batch import Batch, SamplingBatch, greedy_sampling
from splitserve.engine.runner import RunnerOptions, StepResult, faults_by_sample, scores_by_sample
from splitserve.models.rope import rope_table
from splitserve.models.spec import ModelSpec, MoeConfig
from splitserve.models.tuned import tuned_model
from splitserve.models.weights import Weights


class CpuRunner:
    """Records `Decoder.forward` once, and replays it for each step in one call without the GIL."""

    overlaps = False

    def __init__(self, spec: ModelSpec, weights: Weights, options: RunnerOptions) -> None:
        self._options = options
        self._block_shape = block_shape(spec, options)
        self._recorder = recorder = KernelRecorder(spec.per_rank(options.ranks.count), options)
        decoder = tuned_model(spec, weights, recorder, options)
        self._ops, self._expert_ops = recorder.finish(decoder.forward(None))
        spec = recorder.spec
        pair = pairing(recorder.kv_form)
        self.layout = f"K[dim/{pair}][token][{pair}] V[token/{pair}][dim][{pair}]"
        if options.has_8_bit_kv:
            self.layout += ", each in int8 and then scale[token]"
        self._model = Model(
            hidden_size=spec.hidden_size,
            vocab_size=spec.vocab_size,
            kv_heads=spec.kv_heads,
            group=spec.heads // spec.kv_heads,
            head_dim=spec.head_dim,
            norm_eps=float(spec.norm_eps),
            rope=recorder.vector(rope_table(spec, options.max_model_len).flatten()).address,
            pool=0,
            kv_form=recorder.kv_form,
            block_size=options.block_size,
            layers=spec.layers,
            **self._routing(spec.mixture) if spec.mixture else {},
        )
        scratch_bytes = max(
            linear.SCRATCH_BYTES,
            rowwise.scratch_bytes(spec.hidden_size),
            attention.scratch_bytes(self._model.group, spec.head_dim),
            sampler.scratch_bytes(spec.vocab_size),
        )
        self._scratch = [
            recorder.arena.zeros(scratch_bytes, dtype=torch.uint8).data_ptr()
            for _ in range(options.threads)
        ]
        self._step = EMPTY_STEP
        self._ended_ns = np.zeros(len(self._ops), np.int64)
        self._helpers: list[tuple[threading.Thread, SimpleQueue[Any]]] = []
        for index in range(1, options.threads):
            inbox: SimpleQueue[Any] = SimpleQueue()
            thread = threading.Thread(
                target=self._help, args=(index, inbox), name=f"compute-{index}", daemon=True
            )
            thread.start()
            self._helpers.append((thread, inbox))

    def spare_bytes(self) -> int:
        untouched_bytes = sum(buffer.nbytes for buffer in self._recorder.buffers.values())
        return int(max(0, free_bytes() - untouched_bytes) * self._options.memory_fraction)

    def allocate_pool(self, blocks: int) -> torch.Tensor:
        dtype = torch.uint8 if self._options.has_8_bit_kv else self._options.dtype
        shape = (blocks, *self._block_shape)
        self._pool = map_zeros(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
        self._model = self._model._replace(pool=self._pool.data_ptr())
        self._run(EMPTY_STEP, greedy_sampling(0))  # compiles the kernels, or loads them
        trim_heap()
        return self._pool

    def launch(self, batch: Batch) -> None:
        """The draw is the table's last operation, so the step runs in `sample`."""
        for source, target in batch.copies:
            blocks = self._pool.view(torch.uint8).numpy()  # torch would start threads of its own
            blocks[target] = blocks[source]
        if batch.head_inputs:
            batch.head_inputs.put(*self._recorder.head_buffers)
        self._step = _make_step(batch, self._model.group)

    def sample(self, sampling: SamplingBatch) -> Callable[[], StepResult]:
        began_ns = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        drawn = self._run(self._step, sampling)
        forward_ns, sample_ns = self._ended_ns[-2:].tolist()
        result = StepResult(
            drawn.samples.tolist(),
            (forward_ns - began_ns) / 1e6,
            (sample_ns - forward_ns) / 1e6,
            scores_by_sample(sampling, drawn.logprobs.tolist(), drawn.top_ids.tolist()),
            faults_by_sample(drawn.peaks),
        )
        return lambda: result

    def logits(self, samples: int) -> torch.Tensor:
        return self._recorder.buffers["logits"][:samples, : self._model.vocab_size].clone()

    def hidden_states(self) -> torch.Tensor:
        width = len(self._options.kept_layers) * self._model.hidden_size
        return self._recorder.buffers["kept"][:, :width]

    def close(self) -> None:
        while self._helpers:
            thread, inbox = self._helpers.pop()
            inbox.put(None)
            thread.join()

    def _routing(self, mixture: MoeConfig) -> dict[str, int]:
        own = range(mixture.experts)[self._options.ranks.share(mixture.experts)]
        pairs = self._options.max_num_batched_tokens * mixture.per_token
        zeros = self._recorder.arena.zeros
        return {
            "experts": mixture.experts,
            "first_expert": own.start,
            "own_experts": len(own),
            "per_token": mixture.per_token,
            "is_normalised": int(mixture.is_normalised),
            "pairs": zeros(pairs, experts.PAIR_BYTES, dtype=torch.uint8).data_ptr(),
            "runs": zeros(pairs, experts.RUN_BYTES, dtype=torch.uint8).data_ptr(),
        }

    def _run(self, step: Step, sampling: SamplingBatch) -> sampler.Drawn:
        # Each step has counters of its own, so a helper that comes late finds nothing to claim.
        counters = new_counters(len(self._ops), self._options.threads)
        drawn = sampler.Drawn.room_for(sampling)
        tables, first = (self._ops, self._expert_ops, self._model), 0
        work = (*tables, step, sampling, drawn, counters, self._ended_ns)
        for end in self._recorder.sums_at:
            self._replay(*work, first, end)
            first, row = end, step.first_sampled * self._ops["trailing"][end - 1]
            if len(rows := self._recorder.buffers["hidden"][row : len(step.token_ids)]):
                self._options.ranks.all_reduce(rows)
        self._replay(*work, first, len(self._ops))
        return drawn

    def _replay(self, *work: object) -> None:
        for _, inbox in self._helpers:
            inbox.put(work)
        replay(*work, 0, self._scratch[0])

    def _help(self, index: int, inbox: SimpleQueue[Any]) -> None:
        while work := inbox.get():
            replay(*work, index, self._scratch[index])


def _make_step(batch: Batch, group: int) -> Step:
    limit = attention.run_tokens(group)
    queries = itertools.pairwise(batch.query_starts.tolist())
    runs = [
        (first, min(limit, end - first), table)
        for (start, end), table in zip(queries, batch.table_starts.tolist(), strict=False)
        for first in range(start, end, limit)
    ]
    return Step(
        token_ids=batch.token_ids,
        positions=batch.positions,
        slots=batch.slots,
        block_tables=batch.block_tables,
        query_runs=np.array(runs, np.int64).reshape(-1, 3),
        sample_rows=batch.sample_rows,
        first_sampled=min(batch.sample_rows.tolist(), default=len(batch.token_ids)),
    )
