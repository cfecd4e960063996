"""A long run that keeps a summary of each interval and a fixed sample of its requests."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from splitserve.loadtest.driver import Pacing, Watch, send
from splitserve.loadtest.plan import PlannedRequest
from splitserve.loadtest.record import Record
from splitserve.loadtest.summary import Slo, Summary, summarize_window
from splitserve.loadtest.targets.target import Target
from splitserve.loadtest.timeline import Interval

SAMPLE_REQUESTS = 2_000
_ERROR_KINDS = 5


@dataclass(frozen=True, slots=True)
class Soak:
    summary: Summary  # counts and rates are exact; percentiles and hit rate are the sample's
    sample: list[Record]
    intervals: list[Interval]  # whole ones only, while load was still being sent


async def soak(
    target: Target,
    requests: Iterable[PlannedRequest],
    slo: Slo,
    pacing: Pacing,
    *,
    interval_s: float = 60.0,
    warmup_s: float = 0.0,
    watch: Watch | None = None,
    on_interval: Callable[[Interval], None] = lambda interval: None,
) -> Soak:
    watch, totals = watch or Watch(), _Totals(slo, warmup_s)
    notify, began_s = watch.on_record, time.perf_counter()
    recent: list[Record] = []
    intervals: list[Interval] = []

    def keep(record: Record) -> None:
        recent.append(record)
        totals.add(record)
        notify(record)

    async def close_intervals() -> None:
        start_s = 0.0
        while (due_s := (len(intervals) + 1) * interval_s) <= pacing.duration_s + 1e-9:
            await asyncio.sleep(max(0.0, due_s - (time.perf_counter() - began_s)))
            end_s = time.perf_counter() - began_s
            summary = summarize_window(recent, slo, end_s - start_s)
            recent.clear()
            intervals.append(Interval(end_s, summary, await target.gauges()))
            on_interval(intervals[-1])
            start_s = end_s

    closing = asyncio.create_task(close_intervals())
    try:
        await send(target, requests, pacing, replace(watch, on_record=keep))
        # The last request may end just before the last interval does.
        if not watch.stop.is_set() and (len(intervals) + 2) * interval_s > pacing.duration_s:
            stopped = asyncio.create_task(watch.stop.wait())
            await asyncio.wait([closing, stopped], return_when=asyncio.FIRST_COMPLETED)
            stopped.cancel()
    finally:
        closing.cancel()
        await asyncio.wait([closing])
    if not closing.cancelled():
        closing.result()
    return Soak(totals.summary(), totals.sample, intervals)


class _Totals:
    def __init__(self, slo: Slo, warmup_s: float) -> None:
        self.sample: list[Record] = []
        self._slo = slo
        self._warmup_s = self._ended_s = warmup_s
        self._rng = random.Random(0)
        self._causes: Counter[str] = Counter()
        self._requests = self._errors = self._clipped = self._good = self._output_tokens = 0

    def add(self, record: Record) -> None:
        if record.planned_s < self._warmup_s:
            return
        self._requests += 1
        self._ended_s = record.ended_s
        self._clipped += record.clipped
        self._good += self._slo.met_by(record)
        if record.error is None:
            self._output_tokens += record.output_tokens
        else:
            self._errors += 1
            if record.error in self._causes or len(self._causes) < _ERROR_KINDS:
                self._causes[record.error] += 1
        if len(self.sample) < SAMPLE_REQUESTS:
            self.sample.append(record)
        elif (place := self._rng.randrange(self._requests)) < SAMPLE_REQUESTS:
            self.sample[place] = record

    def summary(self) -> Summary:
        window_s = self._ended_s - self._warmup_s
        sampled = summarize_window(self.sample, self._slo, window_s)
        if not self._requests:
            return sampled
        return replace(
            sampled,
            requests=self._requests,
            errors=self._errors,
            error_causes=dict(self._causes.most_common()),
            clipped=self._clipped,
            requests_per_s=(self._requests - self._errors) / window_s,
            output_tokens_per_s=self._output_tokens / window_s,
            attainment=self._good / self._requests,
            goodput_per_s=self._good / window_s,
        )
