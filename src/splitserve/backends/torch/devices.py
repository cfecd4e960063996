"""What differs between the CPU and a GPU: memory, the clock and the sampler."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from splitserve.backends.cpu.memory import free_bytes, map_zeros
from splitserve.backends.torch import sampler
from splitserve.backends.torch.tiles import TILE_VALUES
from splitserve.core.errors import StartupError
from splitserve.engine.batch import SamplingBatch
from splitserve.engine.runner import RunnerOptions

if TYPE_CHECKING:
    from splitserve.backends.cuda.card import Card

_TILE_BYTES = 3 * 4 * TILE_VALUES  # scores, their softmax and a mask, in float32


class Device(Protocol):
    byte_format: str  # of 8-bit KV
    card: "Card | None" = None
    sample: Callable[[Tensor, Tensor, SamplingBatch], None]
    score: Callable[[Tensor, SamplingBatch, Tensor], tuple[Tensor, Tensor]]

    def enter(self) -> None:
        """Make it the calling thread's device."""

    def new_pool(self, blocks: int, block_bytes: int) -> Tensor: ...

    def spare_bytes(self, run_largest_step: Callable[[], None]) -> int: ...

    def mark(self) -> Any:
        """The moment at which the work that has been queued so far ends."""

    def wait_ms(self, earlier: Any, later: Any) -> float:
        """Wait for the later mark, and give the time between the two."""


class Cpu(Device):
    byte_format = "int8"

    def __init__(self, options: RunnerOptions) -> None:
        self._options = options
        self.sample, self.score = sampler.sample, sampler.score

    def enter(self) -> None:
        """Nothing belongs to a thread."""

    def new_pool(self, blocks: int, block_bytes: int) -> Tensor:
        return map_zeros(blocks * block_bytes).view(blocks, block_bytes)

    def spare_bytes(self, run_largest_step: Callable[[], None]) -> int:
        """That step could take minutes here, so its activations go in what the fraction leaves."""
        return int(max(0, free_bytes() - _TILE_BYTES) * self._options.memory_fraction)

    def mark(self) -> float:
        return time.perf_counter()

    def wait_ms(self, earlier: float, later: float) -> float:
        return (later - earlier) * 1e3


class Gpu(Device):
    """Works on the device's default stream, so what other threads have queued there comes first."""

    byte_format = "e4m3"

    def __init__(self, options: RunnerOptions, device: torch.device) -> None:
        from splitserve.backends.cuda import card, logits, sampler  # these import Triton

        torch.set_float32_matmul_precision("highest")  # no TF32
        self._options = options
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self.sample, self.score = sampler.sample, logits.score
        self.enter()
        self.card = card.Card.current()

    def enter(self) -> None:
        """A new thread is on device 0."""
        torch.cuda.set_device(self._index)

    def new_pool(self, blocks: int, block_bytes: int) -> Tensor:
        advice = "lower --kv-blocks or --gpu-memory-utilization"
        with self._starting(f"a pool of {blocks:,} blocks", advice):
            return torch.zeros(blocks, block_bytes, dtype=torch.uint8, device=self._index)

    def spare_bytes(self, run_largest_step: Callable[[], None]) -> int:
        from splitserve.backends.cuda.runner import CONTEXT_BYTES, HEADROOM_BYTES, NCCL_BYTES

        with self._starting("the largest step", "lower --max-num-batched-tokens"):
            run_largest_step()
        reserved = torch.cuda.memory_reserved(self._index)
        free, total = torch.cuda.mem_get_info(self._index)
        allowed = int(total * self._options.memory_fraction) - reserved - CONTEXT_BYTES
        allowed -= NCCL_BYTES * (self._options.ranks.count > 1)
        return max(0, min(allowed, free) - HEADROOM_BYTES - _TILE_BYTES)

    def mark(self) -> torch.cuda.Event:
        # A blocking event puts its waiter to sleep, where any other would spin on a core.
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record()
        return event

    def wait_ms(self, earlier: torch.cuda.Event, later: torch.cuda.Event) -> float:
        later.synchronize()
        return float(earlier.elapsed_time(later))

    @contextlib.contextmanager
    def _starting(self, what: str, advice: str) -> Iterator[None]:
        self.enter()
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"no room for {what} in the {free / 2**30:.1f} GiB free on the GPU: {advice}"
            ) from error
        torch.cuda.synchronize()
