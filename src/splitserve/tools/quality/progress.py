"""Shows how far each side is, on standard error."""

import contextlib
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress

from splitserve.tools.quality.work import Report

_LINE_S = 15


@contextlib.contextmanager
def progress(side: str) -> Iterator[Report]:
    """A bar on a terminal; elsewhere, a line for each phase and then one now and again."""
    console = Console(stderr=True, markup=False, highlight=False)
    bar = Progress(console=console, transient=True)
    task = bar.add_task(f"{side}: starting", total=1)
    shown, shown_s = "", 0.0

    def report(phase: str, part: float) -> None:
        nonlocal shown, shown_s
        if phase != shown:
            bar.reset(task, description=f"{side}: {phase}")
        bar.update(task, completed=part)
        if phase != shown or time.monotonic() > shown_s + _LINE_S:
            shown, shown_s = phase, time.monotonic()
            if not console.is_terminal:
                console.print(f"{side}: {phase}" + f", {part:.0%}" * (part > 0))

    with bar if console.is_terminal else contextlib.nullcontext():
        yield report
