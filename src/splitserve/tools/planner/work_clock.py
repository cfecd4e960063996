"""The time that busy workers get, where they slow each other down by sharing a machine."""

import simpy


class WorkClock:
    def __init__(self, env: simpy.Environment, contention: float, workers: int) -> None:
        """With all the others at work, a step takes `contention` of its time longer."""
        self._env = env
        self._slowing = contention / max(workers - 1, 1)
        self._busy = 0
        self._pace = 1.0
        self._lost_ms = self._since_ms = 0.0

    def now_ms(self) -> float:
        now_ms = self._env.now
        return now_ms - self._lost_ms - (now_ms - self._since_ms) * (1 - self._pace)

    def count_busy(self, change: int) -> None:
        self._lost_ms, self._since_ms = self._env.now - self.now_ms(), self._env.now
        self._busy += change
        self._pace = 1 / (1 + self._slowing * max(self._busy - 1, 0))
