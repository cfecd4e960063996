"""Finds several setups' goodputs side by side, in a process for each core."""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

from splitserve.core.errors import SplitserveError
from splitserve.tools.planner.goodput import Outcome, Setup, Simulator
from splitserve.worker.cores import usable_cores

Task = tuple[Setup, int, float, bool]  # the arguments of `Simulator.find_goodput`
CarryOut = Callable[[list[Task]], Iterable[Outcome | None]]
_MAX_PROCESSES = 16
_adopted: list[Simulator] = []  # by each process, so that the sample is sent once


@contextlib.contextmanager
def processes(simulator: Simulator) -> Iterator[CarryOut]:
    count, context = min(len(usable_cores()), _MAX_PROCESSES), multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(count, context, _adopt, (simulator,))
    try:
        yield lambda tasks: pool.map(_find_goodput, tasks)
    except BrokenProcessPool:
        raise SplitserveError("a simulation was killed; for memory, lower --requests") from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _adopt(simulator: Simulator) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _adopted.append(simulator)
    gc.freeze()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _find_goodput(task: Task) -> Outcome | None:
    return _adopted[0].find_goodput(*task)
