"""Turns records into the figures that are reported, for a whole run and for its intervals."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from splitserve.loadtest.record import Record

ATTAINMENT = 0.9  # a rate passes if this share of its requests meets the SLOs
LATENCIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "gap_ms": "token gap"}
RANKS = ("p50", "p90", "p99")
ERROR_KINDS = 5
_BEHIND_MS = 20.0
_MAX_INTERVALS = 30
_REQUESTS_PER_INTERVAL = 8


@dataclass(frozen=True, slots=True)
class Slo:
    """A limit that is None is always met."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    ttft_ms_by_label: dict[str, float] = field(default_factory=dict)

    def met_by(self, record: Record) -> bool:
        ttft_ms = self.ttft_ms_by_label.get(record.label, self.ttft_ms)
        pairs = ((record.ttft_ms, ttft_ms), (record.tpot_ms, self.tpot_ms))
        return record.error is None and all(
            seen is None or limit is None or seen <= limit for seen, limit in pairs
        )


@dataclass(frozen=True, slots=True)
class Percentiles:
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    """Latencies and throughput are those of the requests that succeeded."""

    requests: int
    errors: int
    error_causes: dict[str, int]
    clipped: int
    window_s: float
    ttft_ms: Percentiles | None
    tpot_ms: Percentiles | None
    gap_ms: Percentiles | None
    total_ms: Percentiles | None
    send_lag_ms: Percentiles | None
    requests_per_s: float
    output_tokens_per_s: float
    hit_rate: float | None
    attainment: float  # the share of requests that met every SLO
    goodput_per_s: float

    @property
    def generator_behind(self) -> bool:
        return self.send_lag_ms is not None and self.send_lag_ms.p99 > _BEHIND_MS

    def latency_ms(self, figure: str, rank: str) -> float | None:
        """A percentile of one of LATENCIES, or None if no request had that latency."""
        return getattr(getattr(self, figure), rank, None)

    def latencies(self, ranks: Sequence[str]) -> dict[str, float]:
        """The known percentiles, under names such as `ttft_p50_ms`."""
        return {
            figure.replace("_", f"_{rank}_"): ms
            for figure in LATENCIES
            for rank in ranks
            if (ms := self.latency_ms(figure, rank)) is not None
        }


def summarize(records: Sequence[Record], slo: Slo | None = None, warmup_s: float = 0.0) -> Summary:
    measured = [record for record in records if record.planned_s >= warmup_s]
    ended_s = max((record.ended_s for record in measured), default=warmup_s)
    return summarize_window(measured, slo or Slo(), ended_s - warmup_s)


def summarize_window(records: Sequence[Record], slo: Slo, window_s: float) -> Summary:
    served = [record for record in records if record.error is None]
    good = sum(map(slo.met_by, records))
    per_s = 1 / window_s if window_s > 0 else 0.0
    causes = Counter(record.error for record in records if record.error is not None)
    return Summary(
        requests=len(records),
        errors=len(records) - len(served),
        error_causes=dict(causes.most_common(ERROR_KINDS)),
        clipped=sum(record.clipped for record in records),
        window_s=window_s,
        ttft_ms=percentiles(record.ttft_ms for record in served),
        tpot_ms=percentiles(record.tpot_ms for record in served),
        gap_ms=percentiles(gap for record in served for gap in record.gaps_ms),
        total_ms=percentiles(record.total_ms for record in served),
        send_lag_ms=percentiles((record.sent_s - record.planned_s) * 1e3 for record in records),
        requests_per_s=len(served) * per_s,
        output_tokens_per_s=sum(record.output_tokens for record in served) * per_s,
        hit_rate=_hit_rate(served),
        attainment=good / len(records) if records else 0.0,
        goodput_per_s=good * per_s,
    )


def percentiles(values: Iterable[float | None]) -> Percentiles | None:
    known = np.fromiter((value for value in values if value is not None), float)
    return Percentiles(*np.percentile(known, (50, 90, 99, 100)).tolist()) if known.size else None


def _hit_rate(records: Sequence[Record]) -> float | None:
    """vLLM leaves the count out where it is 0, so one request that tells is enough."""
    prompt_tokens = sum(record.prompt_tokens or 0 for record in records)
    if not prompt_tokens or all(record.cached_tokens is None for record in records):
        return None
    return sum(record.cached_tokens or 0 for record in records) / prompt_tokens


@dataclass(frozen=True, slots=True)
class Interval:
    end_s: float
    summary: Summary
    gauges: dict[str, float] = field(default_factory=dict)

    def is_warm(self, warmup_s: float) -> bool:
        return self.end_s - self.summary.window_s / 2 > warmup_s


def cut_into_intervals(records: Sequence[Record], slo: Slo) -> list[Interval]:
    """A request belongs to the interval in which it ended."""
    if not records:
        return []
    count = max(1, min(_MAX_INTERVALS, len(records) // _REQUESTS_PER_INTERVAL))
    width_s = max(record.ended_s for record in records) / count
    groups: list[list[Record]] = [[] for _ in range(count)]
    for record in records:
        groups[min(count - 1, int(record.ended_s / width_s))].append(record)
    return [
        Interval(number * width_s, summarize_window(group, slo, width_s))
        for number, group in enumerate(groups, 1)
    ]
