"""Simulates setups at several rates, for the highest at which nine in ten meet their SLOs."""

import contextlib
import gc
import math
import multiprocessing
import operator
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import simpy

from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.loadtest.summary import ATTAINMENT, Slo, Summary, summarize_window
from splitserve.tools.planner.cluster import VirtualCluster
from splitserve.tools.planner.deployment import Setting
from splitserve.tools.planner.hardware import Costs
from splitserve.tools.planner.requests import Sample
from splitserve.tools.planner.worker import Process
from splitserve.worker.cores import usable_cores

_WARMUP_SHARE = 0.2
_BRACKET = 1.12  # between two rates so close, the attainment is taken for a straight line
_MAX_RUNS, _BURST_S = 32, 0.01
_IDLE_SHARE = 1 / 500  # of the first guess: a load that fails there fails at any rate
_MAX_PROCESSES = 16
_simulator: "Simulator"  # of a child process, which is sent the sample only once


class Setup(NamedTuple):
    """The settings that a search varies. None leaves a setting as it is configured."""

    prefill: int = 0
    decode: int = 0
    colocated: int = 0
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    tensor_parallel_size: int | None = None
    prefill_tensor_parallel_size: int | None = None
    decode_tensor_parallel_size: int | None = None

    @classmethod
    def of(cls, config: Config) -> "Setup":
        settings = config.model_dump(include=set(cls._fields), exclude_defaults=True)
        return cls(**settings | config.counts)

    @property
    def settings(self) -> dict[str, int]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    @property
    def limits(self) -> tuple[int | None, int | None]:
        return self.max_num_batched_tokens, self.max_num_seqs

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The ranks of a worker in each role."""
        size = self.tensor_parallel_size or 1
        return (
            self.prefill_tensor_parallel_size or size,
            self.decode_tensor_parallel_size or size,
            size,
        )

    @property
    def gpus(self) -> int:
        return sum(map(operator.mul, self[:3], self.sizes))

    def __str__(self) -> str:
        return " + ".join(
            f"{count:,} {role} of {size} ranks" if size > 1 else f"{count:,} {role}"
            for count, role, size in zip(self, self._fields, self.sizes, strict=False)
            if count
        )


class Trial(NamedTuple):
    rate_per_s: float
    summary: Summary
    prompt_tokens: float  # served for a mean request, with its later turns
    output_tokens: float
    largest_batch: int

    @property
    def passed(self) -> bool:
        return self.summary.attainment >= ATTAINMENT


class Outcome(NamedTuple):
    setup: Setup
    goodput_per_s: float  # a rate of arrivals, in which a conversation counts once
    trial: Trial  # the nearest that passed, or else the slowest


class GoodputQuery(NamedTuple):
    """The arguments of `Simulator.find_goodput`."""

    setup: Setup
    requests: int
    guess_per_s: float
    must_reach: bool = False


FindGoodputs = Callable[[list[GoodputQuery]], Iterable[Outcome | None]]


@dataclass(frozen=True, slots=True)
class Simulator:
    config: Config
    hardware: Costs
    sample: Sample

    def run(
        self,
        setup: Setup,
        count: int,
        rate_per_s: float,
        on_progress: Callable[[str], None] | None = None,
    ) -> Trial:
        """Simulates the sample's first `count` requests, stretched in time to that rate."""
        config = self.config.model_copy(update=setup.settings)
        requests = self.sample.requests[:count]
        duration_s = count / rate_per_s
        cluster = VirtualCluster(Setting(config, self.hardware, self.sample.block_tokens))
        if on_progress:
            cluster.env.process(_tell_progress(cluster.env, duration_s, on_progress))
        gc.disable()  # it would walk every block of every pool, again and again
        try:
            records = cluster.run(requests, duration_s / (requests[-1].send_s or 1), duration_s)
        finally:
            gc.enable()
        measured = records[int(_WARMUP_SHARE * len(records)) :]
        slo = Slo(config.ttft_slo_ms, config.tpot_slo_ms)
        summary = summarize_window(measured, slo, (1 - _WARMUP_SHARE) * duration_s)
        prompt_tokens = sum(record.prompt_tokens or 0 for record in records if not record.error)
        output_tokens = sum(record.output_tokens for record in records)
        largest = max(worker.most_running for worker in cluster.deployment.started)
        return Trial(rate_per_s, summary, prompt_tokens / count, output_tokens / count, largest)

    def find_goodput(
        self, setup: Setup, count: int, guess_per_s: float, must_reach: bool = False
    ) -> Outcome | None:
        """With `must_reach`, it returns None after one run if the setup fails at the guess."""
        passing = failing = None
        rate_per_s = guess_per_s
        stride = 1.1
        for _ in range(_MAX_RUNS):
            trial = self.run(setup, count, rate_per_s)
            if trial.passed:
                passing = trial
            elif must_reach and not passing:
                return None
            else:
                failing = trial
            if passing and failing:
                if failing.rate_per_s <= _BRACKET * passing.rate_per_s:
                    break
                span = math.log(failing.rate_per_s / passing.rate_per_s)
                rate_per_s = _between(passing, failing, min(0.1 / span, 0.5))
            elif passing:
                if count / rate_per_s < _BURST_S:
                    raise SplitserveError(
                        f"{setup} serve all {count:,} requests in time even if they come at once, "
                        "so the goodput is unknown: raise --requests, or plan for fewer workers"
                    )
                rate_per_s *= stride
            elif rate_per_s > _IDLE_SHARE * guess_per_s:  # refusals keep the good rate about flat
                rate_per_s *= min(max(trial.summary.attainment / ATTAINMENT, 0.25), 1 / stride)
            else:
                break
            stride = min(stride**2, 4)
        if passing:
            return Outcome(setup, _between(passing, failing or passing, 0), passing)
        return Outcome(setup, 0, trial)


def _tell_progress(
    env: simpy.Environment, duration_s: float, tell: Callable[[str], None]
) -> Process:
    for tenth in range(1, 11):
        yield env.timeout(100 * duration_s)
        tell(f"{tenth * duration_s / 10:,.0f} of {duration_s:,.0f} s simulated")


def _between(passing: Trial, failing: Trial, margin: float) -> float:
    """The rate at which attainment crosses its limit, at least `margin` of the span from both."""
    high, low = passing.summary.attainment, failing.summary.attainment
    part = min(max((high - ATTAINMENT) / max(high - low, 1e-9), margin), 1 - margin)
    return passing.rate_per_s * math.pow(failing.rate_per_s / passing.rate_per_s, part)


@contextlib.contextmanager
def in_processes(simulator: Simulator) -> Iterator[FindGoodputs]:
    """Answers queries side by side, in a process for each core."""
    count = min(len(usable_cores()), _MAX_PROCESSES)
    pool = ProcessPoolExecutor(
        count, multiprocessing.get_context("spawn"), _start_child, (simulator,)
    )
    try:
        yield lambda queries: pool.map(_find_goodput, queries)
    except BrokenProcessPool:
        raise SplitserveError("a simulation was killed; for memory, lower --requests") from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _start_child(simulator: Simulator) -> None:
    global _simulator
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _simulator = simulator
    gc.freeze()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _find_goodput(query: GoodputQuery) -> Outcome | None:
    return _simulator.find_goodput(*query)
