"""Shows a run as it goes, on standard error."""

import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from splitserve.loadtest.record import Record
from splitserve.loadtest.report.display import number
from splitserve.loadtest.summary import Interval


class RunProgress:
    """A bar on a terminal; elsewhere, a line for each run."""

    def __init__(self, duration_s: float) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False)
        self._duration_s = duration_s
        self._name = "starting"
        self._began_s = time.monotonic()
        self._done = self._errors = 0
        # Drawing takes the GIL from the streams that are being timed, so it is rare.
        self._live = Live(
            get_renderable=self._bar, console=self._console, refresh_per_second=2, transient=True
        )

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def start(self, name: str) -> None:
        self._name = name
        self._began_s = time.monotonic()
        self._done = self._errors = 0
        if not self._console.is_terminal:
            self._console.print(f"{name}: sending for {self._duration_s:g} s")

    def count(self, record: Record) -> None:
        self._done += 1
        self._errors += record.error is not None

    def show(self, interval: Interval) -> None:
        summary = interval.summary
        parts = [
            f"{summary.requests:,} requests",
            f"{summary.errors:,} errors",
            f"TTFT P99 {number(summary.latency_ms('ttft_ms', 'p99'))} ms",
            f"TPOT P99 {number(summary.latency_ms('tpot_ms', 'p99'))} ms",
            *(f"{name} {number(value)}" for name, value in interval.gauges.items()),
        ]
        self._console.print(f"[{number(interval.end_s)} s] {', '.join(parts)}", soft_wrap=True)

    def _bar(self) -> Table:
        elapsed_s = time.monotonic() - self._began_s
        clock = f"{elapsed_s:.0f}/{self._duration_s:.0f} s"
        line = Table.grid(padding=(0, 1))
        line.add_row(
            self._name,
            ProgressBar(total=self._duration_s, completed=elapsed_s, width=24),
            clock if elapsed_s < self._duration_s else "finishing",
            f"{self._done:,} done, {self._errors:,} errors",
        )
        return line
