"""A long run that keeps a summary of each interval and a fixed sample of its requests."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from splitserve.loadtest.driver import Pacing, Watch, send
from splitserve.loadtest.load.outline import PlannedRequest
from splitserve.loadtest.record import Record
from splitserve.loadtest.summary import ERROR_KINDS, Interval, Slo, Summary, summarize_window
from splitserve.loadtest.targets.target import Target

SAMPLE_REQUESTS = 2_000


class Soak:
    def __init__(self, slo: Slo, warmup_s: float, interval_s: float) -> None:
        self.sample: list[Record] = []
        self.intervals: list[Interval] = []  # whole ones only, while load was still being sent
        self._recent: list[Record] = []
        self._interval_s = interval_s
        self._slo = slo
        self._warmup_s = self._ended_s = warmup_s
        self._rng = random.Random(0)
        self._causes: Counter[str] = Counter()
        self._requests = self._errors = self._clipped = self._good = self._output_tokens = 0

    async def run(
        self, target: Target, requests: Iterable[PlannedRequest], pacing: Pacing, watch: Watch
    ) -> None:
        closing = asyncio.create_task(self._close_intervals(target, pacing.duration_s, watch))
        try:
            await send(target, requests, pacing, watch, self._add)
            # The last request may end just before the last interval does.
            if (len(self.intervals) + 2) * self._interval_s <= pacing.duration_s:
                closing.cancel()
            await watch.until_stopped(closing)
        finally:
            closing.cancel()

    async def _close_intervals(self, target: Target, duration_s: float, watch: Watch) -> None:
        began_s = time.perf_counter()
        start_s = 0.0
        while (due_s := (len(self.intervals) + 1) * self._interval_s) <= duration_s + 1e-9:
            await asyncio.sleep(max(0.0, due_s - (time.perf_counter() - began_s)))
            end_s = time.perf_counter() - began_s
            summary = summarize_window(self._recent, self._slo, end_s - start_s)
            self._recent.clear()
            self.intervals.append(Interval(end_s, summary, await target.gauges()))
            watch.on_interval(self.intervals[-1])
            start_s = end_s

    def _add(self, record: Record) -> None:
        self._recent.append(record)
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
            if record.error in self._causes or len(self._causes) < ERROR_KINDS:
                self._causes[record.error] += 1
        if len(self.sample) < SAMPLE_REQUESTS:
            self.sample.append(record)
        elif (place := self._rng.randrange(self._requests)) < SAMPLE_REQUESTS:
            self.sample[place] = record

    def summary(self) -> Summary:
        """Counts and rates are exact. Percentiles and the hit rate are the sample's."""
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
