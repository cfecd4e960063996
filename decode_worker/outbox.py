"""What is to go to one router. Whatever happens between two writes goes out in one message."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from splitserve.v1 import decode_pb2 as pb
from splitserve.v1.score_pb2 import Score

_MAX_HOLD_S = 0.05


class Outbox:
    """A busy router's tokens are held, so that each message brings it a run for each job."""

    def __init__(self, before_send: Callable[[pb.AttachResponse], None]) -> None:
        self.message = pb.AttachResponse()
        self._before_send = before_send
        self._takes_runs = False
        self._hold_s = 0.0
        self._tokens: dict[int, list[int]] = {}  # by job, as are their scores
        self._scores: dict[int, list[Score]] = {}
        self._urgent: set[int] = set()  # jobs whose tokens are not to be held
        self._released_s = 0.0  # when the held tokens last went
        self._is_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._has_news = asyncio.Event()

    @property
    def is_holding(self) -> bool:
        """If so, a message will soon go anyway."""
        return self._timer is not None

    def accept(self, terms: pb.Terms) -> None:
        self._takes_runs, self._hold_s = True, min(terms.hold_ms / 1e3, _MAX_HOLD_S)

    def add_token(self, job_id: int, token_id: int, score: Score | None = None) -> None:
        if run := self._tokens.get(job_id):
            run.append(token_id)
        else:
            self._tokens[job_id] = [token_id]
        if score is not None:
            self._scores.setdefault(job_id, []).append(score)
        if not (self._is_due or self._timer):
            # Counted from the last release, so that steps longer than the hold are not delayed.
            if (wait_s := self._released_s + self._hold_s - time.monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(wait_s, self._release)
            else:
                self._release()

    def hurry(self, job_id: int) -> None:
        """That job has begun or ended. The others' tokens stay held."""
        self._urgent.add(job_id)
        self.wake()

    def wake(self) -> None:
        self._has_news.set()

    async def send(self, write: Callable[[pb.AttachResponse], Awaitable[None]]) -> None:
        while await self._has_news.wait():
            self._has_news.clear()
            message, self.message = self.message, pb.AttachResponse()
            self._pack_tokens(message)
            self._before_send(message)
            if message.ByteSize():
                await write(message)

    def _release(self) -> None:
        self._timer, self._is_due, self._released_s = None, True, time.monotonic()
        self.wake()

    def _pack_tokens(self, message: pb.AttachResponse) -> None:
        if self._is_due:
            runs, self._tokens = self._tokens, {}
        else:
            runs = {job: self._tokens.pop(job) for job in self._urgent if job in self._tokens}
        self._is_due = False
        self._urgent.clear()
        token_ids = [token_id for run in runs.values() for token_id in run]
        message.token_ids.extend(token_ids)
        if self._takes_runs and len(token_ids) > len(runs):
            message.job_ids.extend(runs)
            message.run_lengths.extend(map(len, runs.values()))
        else:
            message.job_ids.extend([job_id for job_id, run in runs.items() for _ in run])
        for job_id in self._scores.keys() & runs if self._scores else ():
            for score in self._scores.pop(job_id):
                message.scores.add(job_id=job_id, score=score)
