"""An engine with no model, and its status, for the real decode service to run on."""

import asyncio
import time
from dataclasses import dataclass, field

from splitserve.config import Role
from splitserve.engine.port import Listener
from splitserve.engine.sequence import Score, Sequence, Token
from splitserve.engine.step import SchedulerLimits
from splitserve.v1 import decode_pb2 as pb

TICK_S = 0.01
REPORT = pb.WorkerReport(
    cost=pb.CostFit(
        ms_by_tokens={2**i: 8 + 2**i / 40 for i in range(14)},
        ms_per_attended_token=5e-5,
        prompt_share=0.9,
        ms_per_prompt_pair=1e-6,
    ),
    blocks=pb.BlockCounts(total=30_000, in_use=10_000, spare=10_000),
    pull_block_ms=0.1,
    reload_block_ms={"host": 0.1},
    counters={f"as_many_as_a_real_one_{i}": i for i in range(16)},
)


@dataclass
class Pace:
    first_s: float = 0.0  # until a job's first token
    step_s: float = TICK_S
    step_tokens: int = 1  # for each job, after its first


@dataclass
class InstantStatus:
    info: pb.WorkerInfo
    profiles: dict[Role, SchedulerLimits] = field(default_factory=dict)
    draining: asyncio.Event = field(default_factory=asyncio.Event)
    routers: int = 0

    @property
    def state(self) -> str:
        return "draining" if self.draining.is_set() else ""

    def current_info(self) -> pb.WorkerInfo:
        return self.info

    def report(self) -> pb.WorkerReport:
        return pb.WorkerReport(state=self.state, cost=REPORT.cost) if self.state else REPORT


class InstantEngine:
    def __init__(self, pace: Pace) -> None:
        self.jobs = 0  # that it has been given
        self._pace = pace
        self._waiting: dict[Sequence, asyncio.TimerHandle] = {}
        self._running: dict[Sequence, Listener] = {}
        self._stepping: asyncio.Task[None] | None = None

    def submit(self, sequence: Sequence, listener: Listener) -> None:
        self.jobs += 1
        sequence.admitted_ms = time.monotonic() * 1e3
        loop = asyncio.get_running_loop()
        self._waiting[sequence] = loop.call_later(
            self._pace.first_s, self._start, sequence, listener
        )

    def release(self, sequence: Sequence) -> None:
        self._running.pop(sequence, None)
        if timer := self._waiting.pop(sequence, None):
            timer.cancel()

    ignore = release

    def _start(self, sequence: Sequence, listener: Listener) -> None:
        del self._waiting[sequence]
        self._running[sequence] = listener
        _generate(sequence, listener, 1)
        if self._running and not self._stepping:
            self._stepping = asyncio.create_task(self._step())

    async def _step(self) -> None:
        due_s = time.monotonic()
        while self._running:
            due_s += self._pace.step_s
            await asyncio.sleep(due_s - time.monotonic())
            for sequence, listener in list(self._running.items()):
                _generate(sequence, listener, self._pace.step_tokens)
        self._stepping = None


def _generate(sequence: Sequence, listener: Listener, most: int) -> None:
    params, tokens = sequence.params, sequence.tokens
    assert params
    score = None if params.num_top_logprobs is None else _score(params.num_top_logprobs)
    left = sequence.prompt_tokens + params.max_tokens - len(tokens)
    for to_come in range(left, max(left - most, 0), -1):
        tokens.append(1000 + to_come)
        listener(Token(sequence, 1000 + to_come, None if to_come > 1 else "length", score))


def _score(count: int) -> Score:
    logprobs = [-(rank + 1) / 3 for rank in range(count)]
    return Score(-1 / 3, list(range(1000, 1000 + count)), logprobs)
