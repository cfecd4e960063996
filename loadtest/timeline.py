"""A run cut into intervals. A request belongs to the interval in which it ended."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from splitserve.loadtest.record import Record
from splitserve.loadtest.summary import Slo, Summary, summarize_window

_MAX_INTERVALS = 30
_REQUESTS_PER_INTERVAL = 8


@dataclass(frozen=True, slots=True)
class Interval:
    end_s: float
    summary: Summary
    gauges: dict[str, float] = field(default_factory=dict)

    def is_warm(self, warmup_s: float) -> bool:
        return self.end_s - self.summary.window_s / 2 > warmup_s


def cut(records: Sequence[Record], slo: Slo) -> list[Interval]:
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
