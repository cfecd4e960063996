"""One scrape of a router's metrics. Names lose their `splitserve_` and `worker_` prefixes."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

Labels = frozenset[tuple[str, str]]
MISSED_SHARE = 0.1  # an SLO is for the 90th percentile


class Values:
    def __init__(self) -> None:
        self._series = defaultdict[str, dict[Labels, float]](dict)

    def add(self, name: str, labels: dict[str, str], value: float) -> None:
        self._series[name][frozenset(labels.items())] = value

    def total(self, name: str, /, **labels: str) -> float:
        return sum(value for _, value in self._having(name, labels))

    def most(self, name: str) -> float:
        return max(self._series[name].values(), default=0)

    def by(self, name: str, label: str, /, **labels: str) -> dict[str, float]:
        totals: dict[str, float] = {}
        for own, value in self._having(name, labels):
            key = dict(own)[label]
            totals[key] = totals.get(key, 0) + value
        return totals

    def info(self, name: str) -> dict[str, str]:
        return dict(next(iter(self._series[name]), ()))

    def minus(self, earlier: "Values") -> "Values":
        """The growth since an earlier reading. Of the result, only the counters have a meaning."""
        grown = Values()
        for name, series in self._series.items():
            before = earlier._series.get(name, {})
            grown._series[name] = {key: value - before.get(key, 0) for key, value in series.items()}
        return grown

    def _having(self, name: str, labels: dict[str, str]) -> Iterable[tuple[Labels, float]]:
        wanted = frozenset(labels.items())
        return (each for each in self._series[name].items() if wanted <= each[0])


@dataclass
class Reading:
    router: Values = field(default_factory=Values)
    workers: dict[str, Values] = field(default_factory=dict)  # by id, with no role in the labels
    roles: dict[str, str] = field(default_factory=dict)
    boot_id: str = ""
    uptime_s: float = 0


def parse_reading(text: str) -> Reading:
    """Raises ValueError if the text is not a router's metrics."""
    reading = Reading()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            name, labels = sample.name.removeprefix("splitserve_"), dict(sample.labels)
            values = reading.router
            if sample.name.startswith("splitserve_worker_"):
                name, worker = name.removeprefix("worker_"), labels.pop("worker", "")
                reading.roles[worker] = labels.pop("role", "")
                values = reading.workers.setdefault(worker, Values())
            elif sample.name == "splitserve_uptime_seconds":
                reading.boot_id, reading.uptime_s = labels.get("boot_id", ""), sample.value
            values.add(name, labels, sample.value)
    if not reading.boot_id:
        raise ValueError("it has no splitserve_uptime_seconds")
    return reading


class Latency(NamedTuple):
    """A latency's histogram."""

    requests: float
    mean_ms: float
    at_most: list[tuple[float, float]]  # each bound in ms, and the requests within it

    def percentile_ms(self, share: float) -> float:
        """Interpolated within its bucket."""
        rank = share * self.requests
        lower_ms = below = 0.0
        for bound_ms, count in self.at_most:
            if count >= rank > 0 and bound_ms < math.inf:
                return lower_ms + (bound_ms - lower_ms) * (rank - below) / (count - below)
            if bound_ms < math.inf:
                lower_ms = bound_ms
            below = count
        return lower_ms if rank else 0

    def late(self, slo_ms: float) -> float:
        """The requests that certainly took longer."""
        within = (count for bound_ms, count in self.at_most if bound_ms >= round(slo_ms, 3))
        return self.requests - next(within, self.requests)

    def misses(self, slo_ms: float | None) -> bool:
        if not slo_ms:
            return False
        return self.mean_ms > slo_ms or self.late(slo_ms) > MISSED_SHARE * self.requests


def read_latency(values: Values, name: str) -> Latency:
    buckets = values.by(f"{name}_seconds_bucket", "le").items()
    at_most = sorted((round(float(bound) * 1e3, 3), count) for bound, count in buckets)
    requests = values.total(f"{name}_seconds_count")
    return Latency(requests, values.total(f"{name}_seconds_sum") * 1e3 / (requests or 1), at_most)
