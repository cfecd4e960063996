"""Traffic that swings between long inputs and long outputs, simulated with and without scaling."""

import itertools
from dataclasses import dataclass

from splitserve.config import Config
from splitserve.control.scaling import Move, ScalingLimits
from splitserve.loadtest.load.outline import Outline
from splitserve.loadtest.load.synthetic import arrivals, mixed
from splitserve.loadtest.summary import Slo, summarize_window
from splitserve.tools.planner.cluster import VirtualCluster
from splitserve.tools.planner.deployment import Setting
from splitserve.tools.planner.goodput import Setup
from splitserve.tools.planner.hardware import Hardware
from splitserve.tools.planner.requests import Sample


@dataclass(frozen=True, kw_only=True)
class Swings:
    config: Config  # with both SLOs
    hardware: Hardware
    workers: int
    kinds: tuple[str, str]
    phase_s: float
    phases: int
    load: float = 0.9  # of the workers' time, which each phase needs

    @property
    def duration_s(self) -> float:
        return self.phases * self.phase_s

    def outlines(self) -> list[Outline]:
        outlines = list[Outline]()
        for phase, kind in zip(range(self.phases), itertools.cycle(self.kinds)):
            times_s = arrivals(self._rate_per_s(kind), phase)
            within_s = itertools.takewhile(lambda time_s: time_s < self.phase_s, times_s)
            start_s = phase * self.phase_s
            outlines += mixed(
                {kind: 1}, [start_s + t for t in within_s], phase, 1, 1, len(outlines)
            )
        return outlines

    def simulate(self, setup: Setup, autoscale: bool) -> tuple[float, list[tuple[float, Move]]]:
        """The requests a second that meet both SLOs, and the moves."""
        config = self.config.model_copy(update=setup._asdict())
        sample = Sample.of(self.outlines(), config.block_size)
        cluster = VirtualCluster(Setting(config, self.hardware, sample.block_tokens))
        if autoscale:
            window_ms = 1e3 * config.autoscale_window_s
            limits = ScalingLimits(
                min_workers=self.workers, max_workers=self.workers, window_ms=window_ms
            )
            cluster.autoscale(limits, self.duration_s)
        slo = Slo(config.ttft_slo_ms, config.tpot_slo_ms)
        summary = summarize_window(cluster.run(sample.requests), slo, self.duration_s)
        return summary.goodput_per_s, cluster.moves

    def _rate_per_s(self, kind: str) -> float:
        assert self.config.tpot_slo_ms
        sample = Sample.of(list(mixed({kind: 1}, range(200), 0, 1, 1)), self.config.block_size)
        worker = Setting(self.config, self.hardware, sample.block_tokens).facts("", "decode")
        need = sample.need(worker, self.config.tpot_slo_ms)
        return self.load * self.workers * 1e3 / (need.prefill_ms + need.decode_ms)


def reversals(moves: list[tuple[float, Move]], phase_s: float, first: Setup) -> int:
    """Moves against the direction of the one before, in the same phase."""
    prefills = [first.prefill, *(move.split.prefill for _, move in moves)]
    steps = [
        (time_s // phase_s, after > before)
        for (time_s, _), (before, after) in zip(moves, itertools.pairwise(prefills), strict=True)
    ]
    return sum(a[0] == b[0] and a[1] != b[1] for a, b in itertools.pairwise(steps))
