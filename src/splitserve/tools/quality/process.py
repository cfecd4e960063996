"""Measures a side in a process of its own, whose end frees all the memory that the model took."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

from rich.console import Console
from rich.progress import Progress

from splitserve.core.errors import SplitserveError
from splitserve.telemetry.logs import configure_logging
from splitserve.tools.quality.sides import Side
from splitserve.tools.quality.work import Report, SideResult, Work

_EXIT_S = 30
_LINE_S = 15


def measure_apart(side: Side, work: Work, report: Report) -> SideResult:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()
    try:
        ours.send((side, work))
        while isinstance(message := ours.recv(), tuple):
            report(*message)
        process.join(_EXIT_S)
    except (EOFError, ConnectionError):
        process.join(_EXIT_S)
        hint = "; it may have run out of memory" if process.exitcode == -signal.SIGKILL else ""
        raise SplitserveError(f"its process ended with status {process.exitcode}{hint}") from None
    finally:
        process.kill()
        process.join()
        ours.close()
    if not isinstance(message, SideResult):
        raise SplitserveError(message)
    return message


def _serve(parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    os.dup2(2, 1)  # standard output is for the report, and native libraries write there
    configure_logging()
    from splitserve.tools.quality.measure import measure  # takes seconds to import

    with contextlib.suppress(EOFError, ConnectionError):  # an orphan ends at its next step
        side, work = parent.recv()
        try:
            parent.send(measure(side, work, lambda *progress: parent.send(progress)))
        except (SplitserveError, OSError) as error:
            parent.send(str(error))


@contextlib.contextmanager
def progress(side: str) -> Iterator[Report]:
    """Shows a bar on a terminal. Elsewhere it prints each phase, and a line now and again."""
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
                console.print(f"{side}: {phase}, {part:.0%}" if part > 0 else f"{side}: {phase}")

    with bar if console.is_terminal else contextlib.nullcontext():
        yield report
