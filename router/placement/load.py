"""The work that routers have placed on a worker and not yet seen done."""

import math
import operator
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from splitserve.core.tenancy import Tenancy
from splitserve.core.traffic import RATE_WINDOW_MS

_Key = TypeVar("_Key")
_ANYONE = Tenancy()
_OVERDUE_SHARE = 0.1  # of prompts that should be done by now, and are not
_OVERHEAD_RATE, _OVERHEAD_STEP_MS = 0.3, 3.0  # the cap makes it follow the median


class WorkerLoad(NamedTuple):
    streams: float = 0
    context_tokens: float = 0  # of those streams, halfway through their answers
    output_tokens: float = 0  # that they are expected to give after their first
    blocks: float = 0  # that they add to the pool
    backlog_ms: float = 0  # of prompts to compute
    prompts_per_ms: float = 0  # that arrive to be computed
    prompt_share: float = 0  # of the worker's time, which those take
    short_prompt_ms: float = 0  # of the backlog: the prompts that overtake long ones
    late_streams: float = 0  # of the streams: those whose long prompts are not yet computed
    late_context_tokens: float = 0

    def plus(self, other: "WorkerLoad") -> "WorkerLoad":
        return WorkerLoad(*map(operator.add, self, other))


class Account:
    """The load that one router has reserved on a worker. It is added at once, so bursts spread."""

    def __init__(self) -> None:
        self.others: WorkerLoad | None = None  # the other routers' together, if there are any
        self.others_ms = math.inf  # when they were heard, if their backlog is not kept current
        self.rank = 0.0  # of this router among the worker's, from 0, the first, up to 1
        self.is_home = True
        self.turn = 0  # the number of the last placement that chose this worker
        # Of a TTFT here, what is spent outside steps: without a hand-off, and with one.
        self.overhead_ms = [0.0, 0.0]
        self.prefixes: dict[bytes, float] = {}  # by its last block: the streams that share it
        self._streams = WorkerLoad()
        self._prompts_ms: dict[object, tuple[float, Tenancy]] = {}  # oldest first
        self._tenant_ms: dict[Tenancy, float] = {}
        self._tenant_streams: dict[Tenancy, float] = {}
        self._short_prompt_ms: dict[object, float] = {}
        self._total_ms = 0.0
        self._working_since_ms = 0.0
        self._rates = (0.0, 0.0, 0.0)  # prompts_per_ms, prompt_share, and when

    @property
    def streams(self) -> float:
        return self._streams.streams

    def prompt_share(self, now_ms: float) -> float:
        _, share, then_ms = self._rates
        return share and share * math.exp((then_ms - now_ms) / RATE_WINDOW_MS)

    def own(self, now_ms: float) -> WorkerLoad:
        left_ms = self._total_ms - (now_ms - self._working_since_ms)
        backlog_ms = max(left_ms, _OVERDUE_SHARE * self._total_ms)
        rate, share, then_ms = self._rates
        fade = math.exp((then_ms - now_ms) / RATE_WINDOW_MS)
        short_prompt_ms = sum(self._short_prompt_ms.values())
        prompts = backlog_ms, rate * fade, share * fade, short_prompt_ms
        return WorkerLoad(*self._streams[:4], *prompts, *self._streams[8:])

    def load(self, now_ms: float) -> WorkerLoad:
        if not (others := self.others):
            return self.own(now_ms)
        if others.backlog_ms and now_ms > self.others_ms:
            left_ms = others.backlog_ms - (now_ms - self.others_ms)
            others = others._replace(backlog_ms=max(left_ms, _OVERDUE_SHARE * others.backlog_ms))
        return self.own(now_ms).plus(others)

    def backlog_ahead(self, tenancy: Tenancy, work_ms: float) -> float:
        """The part of the backlog that is served before so much more of this tenant's."""
        return _part_ahead(self._tenant_ms, tenancy, work_ms)

    def streams_of(self, tenancy: Tenancy) -> float:
        return self._tenant_streams.get(tenancy, 0)

    def streams_ahead(self, tenancy: Tenancy) -> float:
        return _part_ahead(self._tenant_streams, tenancy, 1)

    def learn_overhead(self, handed_off: bool, late_ms: float) -> None:
        step_ms = min(max(_OVERHEAD_RATE * late_ms, -_OVERHEAD_STEP_MS), _OVERHEAD_STEP_MS)
        self.overhead_ms[handed_off] = max(self.overhead_ms[handed_off] + step_ms, 0)

    def add_stream(self, stream: WorkerLoad, tenancy: Tenancy = _ANYONE) -> None:
        """Its figures are whole numbers, so that `end_stream` leaves no remainder."""
        self._streams = self._streams.plus(stream)
        _add(self._tenant_streams, tenancy, stream.streams)

    def end_stream(self, stream: WorkerLoad, tenancy: Tenancy = _ANYONE) -> None:
        self._streams = WorkerLoad(*map(operator.sub, self._streams, stream))
        _add(self._tenant_streams, tenancy, -stream.streams)

    def share_prefix(self, last_block: bytes, more_streams: int) -> None:
        _add(self.prefixes, last_block, more_streams)

    def add_prompt(
        self,
        key: object,
        work_ms: float,
        now_ms: float,
        is_short_prompt: bool = False,
        tenancy: Tenancy = _ANYONE,
    ) -> None:
        load = self.own(now_ms)
        rate, share = load.prompts_per_ms, load.prompt_share
        self._rates = rate + 1 / RATE_WINDOW_MS, share + work_ms / RATE_WINDOW_MS, now_ms
        # Time in which it had nothing left to do is no progress on this one.
        self._working_since_ms = max(self._working_since_ms, now_ms - self._total_ms)
        self._prompts_ms[key] = work_ms, tenancy
        _add(self._tenant_ms, tenancy, work_ms)
        self._total_ms += work_ms
        if is_short_prompt:
            self._short_prompt_ms[key] = work_ms

    def end_prompt(self, key: object, now_ms: float) -> None:
        """Calling it again does nothing."""
        if key in self._prompts_ms:
            was_oldest = next(iter(self._prompts_ms)) is key
            work_ms, tenancy = self._prompts_ms.pop(key)
            _add(self._tenant_ms, tenancy, -work_ms)
            self._short_prompt_ms.pop(key, None)
            self._total_ms = self._total_ms - work_ms if self._prompts_ms else 0.0
            since_ms = now_ms if was_oldest else self._working_since_ms + work_ms
            self._working_since_ms = min(since_ms, now_ms)


def _add(amounts: dict[_Key, float], key: _Key, change: float) -> None:
    if (amount := amounts.pop(key, 0) + change) > 1e-6:
        amounts[key] = amount


def _part_ahead(amounts: Mapping[Tenancy, float], tenancy: Tenancy, more: float) -> float:
    """Workers share fairly, so no tenant gets more, for its weight, than this one meanwhile."""
    if not amounts.keys() - {tenancy}:
        return 1
    level = (amounts.get(tenancy, 0) + more) / tenancy.weight
    ahead = sum(min(amount, level * other.weight) for other, amount in amounts.items())
    return ahead / sum(amounts.values())
