"""Runs checks so that one's failure does not spoil the next."""

import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from queue import SimpleQueue

import torch

from splitserve.core.check import Check


def run_check(name: str, check: Callable[[], None]) -> Check:
    try:
        check()
    except Exception as error:
        return Check(name, "fail", repr(error))
    torch.cuda.empty_cache()  # or each process would keep the memory of its largest check
    return Check(name, "ok", "")


def run_apart(checks: Mapping[str, Callable[[], None]], processes: int) -> Iterator[Check]:
    """In the order in which they end.

    A process is replaced after a failure, since a fault on a GPU fails all its later calls.
    """
    idle = SimpleQueue[ProcessPoolExecutor]()
    for _ in range(processes):
        idle.put(_new_process())

    def run(name: str) -> Check:
        process = idle.get()
        try:
            outcome = process.submit(run_check, name, checks[name]).result()
        except Exception as error:  # the process has crashed
            outcome = Check(name, "fail", repr(error))
        if outcome.status == "fail":
            process.shutdown()
            process = _new_process()
        idle.put(process)
        return outcome

    threads = ThreadPoolExecutor(processes)
    try:
        for future in as_completed([threads.submit(run, name) for name in checks]):
            yield future.result()
    finally:
        threads.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get().shutdown()


def _new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)


def _prepare() -> None:
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")  # no TF32, as in a worker
