"""Makes one router's metrics out of its processes', as they come and go."""

import time
import uuid
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import ProcessCollector
from prometheus_client.core import Metric

from splitserve.router.telemetry.catalog import REVISIONS, ROUTER

_Series = tuple[str, str, tuple[tuple[str, str], ...]]  # a family, a sample's name, its labels
_Values = dict[_Series, float]
_UPTIME, _EVENT_LOOP = (ROUTER.prefix + name for name in ("uptime_seconds", "event_loop_seconds"))
# The other gauges are amounts, which add up.
_TAKEN_ONCE = ("splitserve_slo_seconds", "vllm:kv_cache_usage_perc", "process_start_time_seconds")
_LINGER_S = 600  # of a revision's series that no process has


class MergedMetrics:
    """A counter grows by what each process's has grown, so it outlives the process."""

    def __init__(self) -> None:
        self._boot_id, self._started_s = uuid.uuid4().hex, time.monotonic()
        self._parent = ProcessCollector(registry=None)
        self._families: dict[str, Metric] = {}  # for their names, types and help
        self._totals: _Values = {}
        self._seen_s: dict[_Series, float] = {}
        self._latest: dict[int | None, _Values] = {}  # by process, the oldest first
        self._update(None, self._parent.collect())

    def update(self, number: int, families: Iterable[Metric]) -> None:
        self._update(number, (each for each in families if each.name != _UPTIME))

    def note_end(self, number: int) -> None:
        self._latest.pop(number, None)

    def collect(self) -> Iterator[Metric]:
        self._update(None, self._parent.collect())
        self._forget_revisions()
        merged = {n: Metric(n, f.documentation, f.type) for n, f in self._families.items()}
        for (family, name, labels), value in (self._totals | self._gauges()).items():
            merged[family].add_sample(name, dict(labels), value)
        yield from merged.values()
        uptime = ROUTER.families()["uptime_seconds"]
        uptime.add_metric([self._boot_id], time.monotonic() - self._started_s)
        yield uptime

    def _update(self, number: int | None, families: Iterable[Metric]) -> None:
        before, now_s = self._latest.get(number, {}), time.monotonic()
        values = self._latest[number] = {}
        for family in families:
            self._families.setdefault(family.name, family)
            own = {"process": str(number)} if family.name == _EVENT_LOOP else {}
            for name, labels, value, *_ in family.samples:
                series = family.name, name, _key({**labels, **own})
                values[series] = value
                if family.type in ("counter", "histogram"):
                    self._seen_s[series] = now_s
                    self._count(series, before.get(series, 0), value)

    def _count(self, series: _Series, before: float, value: float) -> None:
        if series[1].endswith("_created"):
            self._totals.setdefault(series, value)
        else:
            grown = value - before if value >= before else value
            self._totals[series] = self._totals.get(series, 0) + grown

    def _gauges(self) -> _Values:
        gauges: _Values = {}
        sources: dict[str, int | None] = {}  # of each family that is taken from one process
        for number, values in self._latest.items():
            for series, value in values.items():
                name, kind = series[0], self._families[series[0]].type
                if kind == "info" or name in _TAKEN_ONCE:
                    if sources.setdefault(name, number) == number:
                        gauges[series] = value
                elif kind == "gauge":
                    gauges[series] = gauges.get(series, 0) + value
        return gauges

    def _forget_revisions(self) -> None:
        since_s = time.monotonic() - _LINGER_S
        for series, seen_s in list(self._seen_s.items()):
            if series[0].startswith(REVISIONS.prefix) and seen_s < since_s:
                del self._seen_s[series], self._totals[series]


def _key(labels: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    return tuple(sorted(labels.items()))
