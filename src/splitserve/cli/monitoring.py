"""The commands that watch a router's metrics."""

import contextlib
import json
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from splitserve.cli.admin import AdminToken, CaCerts, NoRouterError, Url, fetch_metrics, router_url
from splitserve.core.errors import SplitserveError, UnavailableError
from splitserve.tools.monitor.finding import Goals

if TYPE_CHECKING:
    from rich.console import RenderableType

    from splitserve.tools.monitor.reading import Reading
    from splitserve.tools.monitor.window import Window

_TIMEOUT_S = 10.0
_READINGS = 20  # in a window at most, for the gauges' averages
_REPORT_S = 0.25  # workers report no more often


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("must be a number above 0")
    return value


Slo = Annotated[float | None, typer.Option(callback=_positive, help="Default: the router's.")]


def _seconds(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(callback=_positive, max=3600, help=text)
    return option


def top(
    url: Url = "",
    admin_token: AdminToken = "",
    ca_certs: CaCerts = None,
    ttft_slo_ms: Slo = None,
    tpot_slo_ms: Slo = None,
    interval_s: Annotated[float, _seconds("Between two frames.")] = 2.0,
    window_s: Annotated[float, _seconds("What rates and latencies are taken over.")] = 10.0,
    once: Annotated[bool, typer.Option("--once", help="Print one interval, and exit.")] = False,
) -> None:
    """Show both pools live: queues, pool use, hit rate, latencies and the bottleneck."""
    from rich.console import Console
    from rich.live import Live

    from splitserve.tools.monitor.screen import frame

    goals = Goals(router_url(url, ca_certs), ttft_slo_ms, tpot_slo_ms)
    read = _reader(goals.url, admin_token, ca_certs)
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    if once:
        return console.print(frame(_watch(read, interval_s), goals))

    def frames() -> Iterator["RenderableType"]:
        for seen in _follow(read, first, interval_s, window_s):
            if isinstance(seen, UnavailableError):
                yield console.render_str(f"Trying again: {seen}", style="bold red", markup=False)
            else:
                yield frame(seen, goals, console.height if console.is_interactive else None)

    first = read()
    with contextlib.suppress(KeyboardInterrupt):
        if console.is_interactive:
            with Live("Measuring...", console=console, screen=True, auto_refresh=False) as live:
                live.refresh()
                for each in frames():
                    live.update(each, refresh=True)
        else:
            for each in frames():
                console.print(time.strftime("%Y-%m-%d %H:%M:%S"), each, "", sep="\n")


def diagnose(
    url: Url = "",
    admin_token: AdminToken = "",
    ca_certs: CaCerts = None,
    ttft_slo_ms: Slo = None,
    tpot_slo_ms: Slo = None,
    tokens_per_s: Annotated[
        float | None, typer.Option(callback=_positive, help="The output rate that you expect.")
    ] = None,
    interval_s: Annotated[float, _seconds("How long to watch.")] = 10.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Name what ails a cluster, and the next step. Exits with 1 on a finding, and 2 on an error."""
    from splitserve.tools.monitor import diagnosis

    try:
        goals = Goals(router_url(url, ca_certs), ttft_slo_ms, tpot_slo_ms, tokens_per_s)
        if sys.stderr.isatty():
            print(f"Watching {goals.url} for {interval_s:g} s", file=sys.stderr)
        window = _watch(_reader(goals.url, admin_token, ca_certs), interval_s)
    except SplitserveError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    found = diagnosis.diagnose(window, goals)
    print(json.dumps(found.as_json(), indent=2) if as_json else found.as_text())
    raise typer.Exit(int(bool(found.findings)))


def _reader(url: str, admin_token: str, ca_certs: Path | None) -> Callable[[], "Reading"]:
    from splitserve.tools.monitor.reading import parse_reading

    def read() -> "Reading":
        text = fetch_metrics(url, admin_token, ca_certs, _TIMEOUT_S)
        try:
            return parse_reading(text)
        except ValueError:
            raise NoRouterError(f"{url} is not a splitserve router of this release") from None

    return read


def _watch(read: Callable[[], "Reading"], interval_s: float) -> "Window":
    from splitserve.tools.monitor.window import Window

    readings = [read()]
    end_s = time.monotonic() + interval_s
    while (left_s := end_s - time.monotonic()) > 0 or len(readings) < 2:
        time.sleep(min(max(interval_s / _READINGS, _REPORT_S), max(left_s, 0)))
        readings.append(read())
    if readings[0].boot_id == readings[-1].boot_id:
        return Window(readings)
    raise UnavailableError("the router restarted, or --url leads to several: name one of them")


def _follow(
    read: Callable[[], "Reading"], first: "Reading", interval_s: float, window_s: float
) -> Iterator["Window | UnavailableError"]:
    from splitserve.tools.monitor.window import Window

    readings = deque([first], maxlen=math.ceil(window_s / interval_s) + 1)
    while True:
        time.sleep(interval_s)
        try:
            readings.append(read())
        except UnavailableError as error:
            readings.clear()
            yield error
        else:
            if (window := Window(readings)).seconds:
                yield window
