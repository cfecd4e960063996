"""Runs steps on a GPU: its stream, its CUDA graphs and its share of the memory."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from splitserve.engine.batch import Batch, Sampling
from splitserve.engine.kernels.cuda.card import Card
from splitserve.engine.kernels.cuda.model import DeviceModel
from splitserve.engine.kernels.cuda.padding import Shape, blank_inputs
from splitserve.engine.models.weights import Weights
from splitserve.engine.runner import RunnerOptions, StepResult
from splitserve.errors import StartupError
from splitserve.model_spec import ModelSpec

# What torch's allocator does not count. The device's own figures cannot tell it either,
# because another worker may be loading beside this one.
CONTEXT_BYTES = 768 << 20  # the CUDA context and the libraries' code
HEADROOM_BYTES = 512 << 20  # taken after sizing: graphs, transfers, fragmentation


class CudaRunner:
    layout = "K[token][dim] V[token][dim]"
    overlaps = True

    def __init__(self, spec: ModelSpec, weights: Weights, options: RunnerOptions) -> None:
        self._card = Card.current()
        if self._card.capability < 80:
            raise StartupError(f"the GPU is sm_{self._card.capability}; sm_80 or newer is needed")
        torch.set_float32_matmul_precision("highest")  # no TF32
        self._options = options
        self._stream = torch.cuda.Stream(self._card.device)
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        with self._starting("the weights", "use a smaller model or a 16-bit --dtype"):
            self._model = DeviceModel(spec, weights, options, self._card)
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
        return max(0, min(allowed, free) - graph_bytes - HEADROOM_BYTES)

    def allocate_pool(self, blocks: int) -> Tensor:
        advice = "lower --kv-blocks or --gpu-memory-utilization"
        with self._starting(f"a pool of {blocks:,} blocks", advice):
            self._pool = self._model.new_pool(blocks)
            self._rehearse(self._model.padding.largest_shape())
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

    def launch(self, batch: Batch) -> Callable[[], StepResult]:
        shape, inputs = self._model.padding.pad(batch)
        # A blocking event puts its waiter to sleep, where any other would spin on a core.
        began, forwarded, ended = (
            torch.cuda.Event(enable_timing=True, blocking=last) for last in (False, False, True)
        )
        # What the caller has queued, such as a write to the pool, comes first.
        self._stream.wait_stream(torch.cuda.current_stream(self._card.device))
        with torch.cuda.stream(self._stream):
            began.record(self._stream)
            self._model.stage(inputs)
            if graph := self._graphs.get(shape):
                graph.replay()
            else:
                self._model.forward(inputs, self._pool)
            forwarded.record(self._stream)
            samples = self._model.sample(batch.sampling).to("cpu", non_blocking=True)
            ended.record(self._stream)

        def wait() -> StepResult:
            ended.synchronize()  # releases the GIL
            forward_ms, sample_ms = began.elapsed_time(forwarded), forwarded.elapsed_time(ended)
            return StepResult(samples.tolist(), forward_ms, sample_ms)

        return wait

    def close(self) -> None:
        self._stream.synchronize()
        self._graphs.clear()

    def _rehearse(self, shape: Shape) -> None:
        """Run a step of padding, which compiles and allocates as a real one of its shape does."""
        inputs = blank_inputs(shape)
        self._model.stage(inputs)
        self._model.forward(inputs, self._pool)
        zeros = np.zeros(1, np.float32)
        banned = np.zeros((1, 2), np.int32)
        self._model.sample(
            Sampling(zeros, zeros.astype(np.int32), zeros, zeros.astype(np.int64), banned)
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
