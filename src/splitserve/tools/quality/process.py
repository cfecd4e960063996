"""Measures a side in a process of its own, whose end frees all the memory that the model took."""

import contextlib
import multiprocessing
import os
import signal
from multiprocessing.connection import Connection

from splitserve.core.errors import SplitserveError
from splitserve.telemetry.logs import configure_logging
from splitserve.tools.quality.sides import Side
from splitserve.tools.quality.work import Report, SideResult, Work

_EXIT_S = 30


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
        hint = "; it may have run out of memory" * (process.exitcode == -signal.SIGKILL)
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
