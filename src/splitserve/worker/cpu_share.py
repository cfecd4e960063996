"""Tells how much of a core the engine gets, so that a busy machine is not taken for a hang."""

import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

_THREAD_NAMES = ("engine", "compute-")  # the step loop, and the CPU kernels' helpers


class CpuShare:
    def __init__(self, other_ranks: Sequence[int]) -> None:
        """Of the other ranks, given by process id, it looks at the main threads."""
        self._other_ranks = list(other_ranks)
        self._used_s: dict[int, float] = {}
        self._measured_s = time.monotonic()

    def measure(self) -> float:
        """Since the last call, the least share among the threads that want a core now.

        It is 1 if none wants one: a thread that sleeps is not kept from its work by the machine.
        """
        own = (t.native_id for t in threading.enumerate() if t.name.startswith(_THREAD_NAMES))
        now_s, shares = time.monotonic(), [1.0]
        for thread_id in filter(None, (*own, *self._other_ranks)):
            is_runnable, used_s = _read_thread(thread_id)
            if is_runnable and thread_id in self._used_s:
                shares.append((used_s - self._used_s[thread_id]) / (now_s - self._measured_s))
            self._used_s[thread_id] = used_s
        self._measured_s = now_s
        return min(shares)


def _read_thread(thread_id: int) -> tuple[bool, float]:
    """Whether it is running or waiting for a core, and its CPU time. psutil lacks the former."""
    try:
        text = Path(f"/proc/{thread_id}/task/{thread_id}/stat").read_text()
    except OSError:  # it has ended, or this is not Linux
        return False, 0
    state, *numbers = text.rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, numbers[10:12])
    return state == "R", (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")
