"""Times work on the GPU's clock, and measures the card's two ceilings."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class CardLimits:
    bytes_per_s: float  # a copy, counting what it reads and what it writes
    flops_per_s: float  # a large bfloat16 matrix product

    @classmethod
    def measure(cls) -> "CardLimits":
        source = torch.randn(2**30, dtype=torch.bfloat16, device="cuda")
        target = torch.empty_like(source)
        copy_ms = _median_ms(lambda: target.copy_(source), 9)
        side = 8192
        a, b = source[: 2 * side * side].view(2, side, side)
        product_ms = _median_ms(lambda: a @ b.T, 9)
        return cls(2 * source.nbytes / copy_ms * 1e3, 2 * side**3 / product_ms * 1e3)


@dataclass(frozen=True)
class Figure:
    name: str
    ms: float
    limit_ms: float  # at the ceiling, or what torch's flash attention takes
    limit: str
    target: float | None  # the least that limit_ms / ms should be


def replay_ms(work: Callable[[], object]) -> float:
    """The median time of `work` in a CUDA graph, which leaves out what launching it costs."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return _median_ms(graph.replay, 7)


def _median_ms(work: Callable[[], object], repeats: int) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    work()
    for event in events:
        work()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])))
