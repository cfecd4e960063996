"""The parts of a run, the most important first."""

import asyncio
from collections.abc import Iterator
from functools import partial

from benchmarks.gpu.attention import attention_figures
from benchmarks.gpu.engine import DENSE, EXPERTS, FP8, EngineSetup, build_engine, engine_figures
from benchmarks.gpu.general_attention import general_attention_figures
from benchmarks.gpu.isolation import Part
from benchmarks.gpu.layers import layer_figures
from benchmarks.gpu.results import Measured, Result
from benchmarks.gpu.timing import CardLimits
from splitserve.backends.cuda.card import Card
from splitserve.tools.doctor.device import gpu_checks


def steps(setup: EngineSetup) -> Iterator[Result]:
    ceilings = CardLimits.measure()
    yield Measured(f"{setup}, the card's bandwidth", ceilings.bytes_per_s / 1e12, "TB/s")
    yield Measured(f"{setup}, the card's matrix rate", ceilings.flops_per_s / 1e12, "TFLOP/s")
    yield from engine_figures(build_engine(setup), ceilings, setup)


def _general_attention() -> Iterator[Result]:
    return map(Measured.of, general_attention_figures(Card.current(), CardLimits.measure()))


def _attention() -> Iterator[Result]:
    return map(Measured.of, attention_figures(Card.current()))


def _layers() -> Iterator[Result]:
    return map(Measured.of, layer_figures(Card.current(), CardLimits.measure()))


def _handoff() -> list[Result]:
    from benchmarks.gpu.handoff import handoff_results  # it needs all that a worker does

    return asyncio.run(handoff_results("cuda"))


PARTS: dict[str, Part] = {
    "checks": gpu_checks,
    "dense": partial(steps, DENSE),
    "fp8": partial(steps, FP8),
    "experts": partial(steps, EXPERTS),
    "general": _general_attention,
    "attention": _attention,
    "layers": _layers,
    "handoff": _handoff,
}
