"""Fills Numba's cache of the CPU kernels once, however many processes start together.

`up` runs this module, so that they compile while the weights download and Ray starts.
"""

import contextlib
import sys
from pathlib import Path

import filelock
import numpy as np
import torch

from splitserve.backends.cpu.program import EMPTY_STEP, OP_RECORD, Model
from splitserve.backends.cpu.replay import new_counters, replay
from splitserve.backends.cpu.sampler import Drawn
from splitserve.engine.batch import greedy_sampling

_WAIT_S = 300  # several times a compile, so the holder of the lock must have been suspended


def is_cold() -> bool:
    """False where no cache folder can be written: each process then compiles for itself."""
    folder = replay.stats.cache_path
    build = f"*.{replay.__qualname__}-*.py{sys.version_info.major}{sys.version_info.minor}*.nbc"
    return bool(folder) and not any(Path(folder).glob(build))


def fill() -> None:
    """Compiles, or waits for the process that does. If that one dies, the next takes over."""
    lock = filelock.FileLock(Path(replay.stats.cache_path, f"{replay.__qualname__}.lock"))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a timeout too; the lock only saves work
            stack.enter_context(lock.acquire(_WAIT_S))
        if is_cold():
            _replay_nothing()


def _replay_nothing() -> None:
    """With the types that a runner passes, since Numba compiles for each set of types."""
    ops, ended_ns, sampling = np.zeros(0, OP_RECORD), np.zeros(0, np.int64), greedy_sampling(0)
    model = Model._make([0] * len(Model._fields))._replace(norm_eps=0.0)
    step = EMPTY_STEP, sampling, Drawn.room_for(sampling), new_counters(0, 1), ended_ns
    replay(ops, ops, model, *step, 0, 0, 0, 0)


if __name__ == "__main__" and is_cold():
    (device,) = sys.argv[1:]
    if device == "cpu" or not torch.cuda.is_available():
        fill()
