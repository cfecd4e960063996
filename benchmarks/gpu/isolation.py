"""Runs each part in a process of its own, so that a fault or a hang costs only that part.

After an illegal memory access, every later CUDA call in the same process would fail.
"""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from multiprocessing.connection import Connection

from benchmarks.gpu.results import Result
from splitserve.core.check import Check

Part = Callable[[], Iterable[Result]]


def run_parts(parts: Mapping[str, Part], limit_s: float) -> Iterator[tuple[str, Result]]:
    """Each may take a third of the time that is left, and the last two may share all of it."""
    end_s = time.monotonic() + limit_s
    for done, (name, part) in enumerate(parts.items()):
        allowed_s = (end_s - time.monotonic()) / min(3, len(parts) - done)
        with contextlib.closing(_run(name, part, allowed_s)) as results:
            for result in results:
                yield name, result


def _run(name: str, part: Part, allowed_s: float) -> Generator[Result, None, None]:
    deadline_s = time.monotonic() + allowed_s
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(name, part, theirs))
    process.start()
    theirs.close()
    try:
        while (left_s := deadline_s - time.monotonic()) > 0 and ours.poll(left_s):
            if (result := ours.recv()) is None:
                return
            yield result
        advice = "run this part alone, or give more --minutes"
        yield Check(name, "warn", f"stopped after {max(allowed_s, 0):.0f} s; {advice}")
    except EOFError:
        process.join(1)
        yield Check(name, "fail", f"its process ended with status {process.exitcode}")
    finally:
        assert process.pid
        process.kill()  # it may not have made its group yet
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def _report(name: str, part: Part, pipe: Connection) -> None:
    os.setpgid(0, 0)  # so that the processes that it starts end with it
    try:
        for result in part():
            pipe.send(result)
    except Exception as error:
        traceback.print_exc()
        pipe.send(Check(name, "fail", repr(error)))
    pipe.send(None)
