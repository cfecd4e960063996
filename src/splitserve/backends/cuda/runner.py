"""Runs steps on a GPU: its stream, its CUDA graphs and its share of the memory."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.model import DeviceModel
from splitserve.backends.cuda.padding import Shape, blank_inputs
from splitserve.core.errors import StartupError
from splitserve.engine.batch import Batch, Edits, SamplingBatch, greedy_sampling
from splitserve.engine.runner import RunnerOptions, StepResult, faults_by_sample, scores_by_sample
from splitserve.models.spec import ModelSpec
from splitserve.models.weights import Weights

# What torch's allocator does not count. The device's own figures cannot tell it either,
# because another worker may be loading beside this one.
CONTEXT_BYTES = 768 << 20  # the CUDA context and the libraries' code
HEADROOM_BYTES = 512 << 20  # taken after sizing: graphs, transfers, fragmentation
NCCL_BYTES = 768 << 20  # an estimate of a communicator's buffers and code


class CudaRunner:
    """Takes the current device of the thread that builds it.

    `spare_bytes`, `allocate_pool` and `launch` issue collectives, so all ranks must be in the same
    call at once. They then issue the same ones: only token counts size them.
    """

    overlaps = True

    def __init__(self, spec: ModelSpec, weights: Weights, options: RunnerOptions) -> None:
        self._card = Card.current()
        torch.set_float32_matmul_precision("highest")  # no TF32
        self._options = options
        plane = "[token][dim]:e4m3,[token]:float32" if options.has_8_bit_kv else "[token][dim]"
        self.layout = f"K{plane} V{plane}"
        self._vocab_size = spec.vocab_size
        self._stream = torch.cuda.Stream(self._card.device)
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        with self._starting("the weights", "quantise them, or raise --tensor-parallel-size"):
            self._model = DeviceModel(spec, weights, options, self._card, tries_flash=True)
            self._pool = self._model.new_pool(1)  # a stand-in with the real pool's strides

    def spare_bytes(self) -> int:
        device, padding = self._card.device, self._model.padding
        with self._starting("the largest step", "lower --max-num-batched-tokens"):
            loaded = torch.cuda.memory_reserved(device)
            self._rehearse(padding.largest_shape())
        reserved = torch.cuda.memory_reserved(device)
        # The graphs share activations of their own, those of the largest bucket.
        graph_bytes = (reserved - loaded) * padding.buckets[-1] // padding.largest_shape().tokens
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * self._options.memory_fraction) - reserved - CONTEXT_BYTES
        allowed -= NCCL_BYTES * (self._options.ranks.count > 1)
        return max(0, min(allowed, free) - graph_bytes - HEADROOM_BYTES)

    def allocate_pool(self, blocks: int) -> Tensor:
        advice = "lower --kv-blocks or --gpu-memory-utilization"
        with self._starting(f"a pool of {blocks:,} blocks", advice):
            self._pool = self._model.new_pool(blocks)
            for shape in self._model.padding.large_shapes():
                self._rehearse(shape)
            memory = torch.cuda.graph_pool_handle()
            for shape in self._model.padding.graph_shapes():
                self._rehearse(shape)  # a capture must find every kernel loaded
                graph = self._graphs[shape] = torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode="thread_local")
                try:
                    self._model.forward(blank_inputs(shape), self._pool)
                finally:
                    graph.capture_end()
                graph.replay()  # the first replay uploads the graph
        return self._pool

    def launch(self, batch: Batch) -> None:
        # A new thread is on device 0, and leaving a stream would go back and make a context there.
        torch.cuda.set_device(self._card.device)
        shape, inputs = self._model.padding.pad(batch)
        self._began, self._forwarded = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # What the caller has queued, such as a write to the pool, comes first.
        self._stream.wait_stream(torch.cuda.current_stream(self._card.device))
        with torch.cuda.stream(self._stream):
            self._began.record(self._stream)
            for source, target in batch.copies:
                self._pool[target].copy_(self._pool[source])
            if batch.head_inputs:
                batch.head_inputs.put(*self._model.head_inputs)
                batch.head_inputs.hidden_states.record_stream(self._stream)  # it may be freed first
            self._model.stage(inputs)
            if graph := self._graphs.get(shape):
                graph.replay()
            else:
                self._model.forward(inputs, self._pool)
            self._forwarded.record(self._stream)

    def sample(self, sampling: SamplingBatch) -> Callable[[], StepResult]:
        began, forwarded = self._began, self._forwarded
        # A blocking event puts its waiter to sleep, where any other would spin on a core.
        ended = torch.cuda.Event(enable_timing=True, blocking=True)
        with torch.cuda.stream(self._stream):
            results = [t.to("cpu", non_blocking=True) for t in self._model.sample(sampling)]
            ended.record(self._stream)

        def wait() -> StepResult:
            ended.synchronize()  # releases the GIL
            forward_ms, sample_ms = began.elapsed_time(forwarded), forwarded.elapsed_time(ended)
            samples, peaks, *halves = results
            scores = scores_by_sample(sampling, *(h.tolist() for h in halves)) if halves else {}
            faults = faults_by_sample(peaks.numpy())
            return StepResult(samples.tolist(), forward_ms, sample_ms, scores, faults)

        return wait

    def logits(self, samples: int) -> Tensor:
        with torch.cuda.stream(self._stream):
            return self._model.logits[:samples].to("cpu", torch.float32, copy=True)

    def hidden_states(self) -> Tensor:
        torch.cuda.current_stream(self._card.device).wait_stream(self._stream)
        return self._model.kept.flatten(1)

    def close(self) -> None:
        self._stream.synchronize()
        self._graphs.clear()

    def _rehearse(self, shape: Shape) -> None:
        """Run a step of padding, which compiles and allocates as a real one of its shape does."""
        inputs = blank_inputs(shape)
        self._model.stage(inputs)
        self._model.forward(inputs, self._pool)
        if self._options.ranks.index:
            return
        count = shape.samples
        rows, plain = np.arange(count, dtype=np.int32), greedy_sampling(count)
        edits = Edits(np.arange(count + 1, dtype=np.int32), plain.top_ks, plain.top_ps)
        masks = np.full((count, -(-self._vocab_size // 32)), -1, np.int32)
        scored = np.stack([rows, plain.top_ks, plain.top_ks + 1], axis=1)
        self._model.sample(plain)
        self._model.sample(
            plain._replace(penalties=edits, shifts=edits, masked=rows, masks=masks, scored=scored)
        )

    @contextlib.contextmanager
    def _starting(self, what: str, advice: str) -> Iterator[None]:
        """One stage of start-up: it begins with nothing cached, and ends with the GPU idle."""
        torch.cuda.synchronize(self._card.device)
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self._card.device)
        try:
            with torch.cuda.stream(self._stream):
                yield
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"no room for {what} in the {free / 2**30:.1f} GiB free on the GPU: {advice}"
            ) from error
        self._stream.synchronize()
