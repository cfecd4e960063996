"""Keeps each answer's output, so that a stream whose router is lost can go on at another.

An orphaned stream computes nothing and holds no block. Its KV stays in the prefix cache.
"""

import asyncio
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from splitserve.v1.decode_pb2 import Job, JobStart
from splitserve.v1.score_pb2 import Score

KEEP_S = 60.0  # after a stream's router has closed it, or has gone
_MAX_SCORE_BYTES = 256 << 20  # token ids need no limit: a minute of them is a few megabytes


class TakenOverError(Exception):
    """The stream's client has resumed it since this job's router had it."""


@dataclass(slots=True, eq=False)
class Output:
    """One answer's, from its first token."""

    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    scores: list[bytes] = field(default_factory=list)  # a `Score` for each token, if it is scored
    start: bytes = b""  # the `JobStart` that came with its first token here
    has_prompt_scores: bool = False
    score_bytes: int = 0
    is_kept: bool = True
    on_takeover: Callable[[], None] | None = None  # while a job adds to it


@dataclass(slots=True, eq=False)
class _Stream:
    attempt: int
    holder: object = None  # the session of the router that serves it
    outputs: dict[tuple[int, int], Output] = field(default_factory=dict)  # by prompt and choice
    was_counted: bool = False
    expiry: asyncio.TimerHandle | None = None


class KeptOutputs:
    def __init__(self) -> None:
        self._streams: dict[bytes, _Stream] = {}
        self._held: dict[object, set[bytes]] = {}  # the keys of each holder's streams
        self._score_bytes = 0

    def __len__(self) -> int:
        return len(self._streams)

    def open(self, job: Job, holder: object) -> Output | None:
        """The output that the job adds to. It may already be longer than the job's own.

        None if it cannot be whole, because another worker scored its first tokens.
        """
        outputs = self._hold(job.keep.key, job.keep.attempt, holder).outputs
        known = array("i", job.token_ids[job.prompt_tokens :])
        output = Output(known, has_prompt_scores=job.score_prompt)
        if earlier := outputs.pop((job.keep.prompt, job.choice), None):
            has_all_scores = earlier.has_prompt_scores or not job.score_prompt
            if has_all_scores and earlier.token_ids[: len(known)] == known and earlier.token_ids:
                output = Output(earlier.token_ids[:], earlier.scores[:], earlier.start)
                output.has_prompt_scores = earlier.has_prompt_scores
                self._count(output, earlier.score_bytes)
            self._drop(earlier)
        if job.HasField("num_top_logprobs") and len(output.scores) < len(output.token_ids):
            return None
        outputs[job.keep.prompt, job.choice] = output
        return output

    def was_counted(self, key: bytes) -> bool:
        return self._streams[key].was_counted

    def add_start(self, output: Output, start: JobStart) -> None:
        if not output.start and self._has_room(output, start.ByteSize()):
            output.start = start.SerializeToString()

    def add_score(self, output: Output, score: Score) -> None:
        if self._has_room(output, score.ByteSize()):
            output.scores.append(score.SerializeToString())

    def note_counted(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if stream := self._streams.get(key):
                stream.was_counted = True

    def close(self, key: bytes, attempt: int, holder: object) -> None:
        """It does nothing if the stream has been resumed since, even at that same router."""
        stream = self._streams.get(key)
        if stream and stream.holder is holder and stream.attempt == attempt:
            self._let_go(key, stream)
            stream.expiry = asyncio.get_running_loop().call_later(KEEP_S, self._forget, key)

    def close_all(self, holder: object) -> None:
        for key in list(self._held.get(holder, ())):
            self.close(key, self._streams[key].attempt, holder)

    def _hold(self, key: bytes, attempt: int, holder: object) -> _Stream:
        stream = self._streams.setdefault(key, _Stream(attempt))
        if attempt < stream.attempt and stream.holder:
            raise TakenOverError
        if attempt > stream.attempt:
            for output in stream.outputs.values():
                if output.on_takeover:
                    output.on_takeover()
        self._let_go(key, stream)
        stream.attempt, stream.holder = attempt, holder
        self._held.setdefault(holder, set()).add(key)
        return stream

    def _let_go(self, key: bytes, stream: _Stream) -> None:
        if stream.expiry:
            stream.expiry.cancel()
        if keys := self._held.get(stream.holder):
            keys.discard(key)
            if not keys:
                del self._held[stream.holder]
        stream.holder = stream.expiry = None

    def _forget(self, key: bytes) -> None:
        stream = self._streams.pop(key)
        self._let_go(key, stream)
        for output in stream.outputs.values():
            self._drop(output)

    def _has_room(self, output: Output, more_bytes: int) -> bool:
        """Closed streams give way first. An output that still does not fit is not kept."""
        if output.is_kept and self._score_bytes + more_bytes > _MAX_SCORE_BYTES:
            for key, stream in list(self._streams.items()):
                if stream.expiry and any(each.scores for each in stream.outputs.values()):
                    self._forget(key)
            if self._score_bytes + more_bytes > _MAX_SCORE_BYTES:
                self._drop(output)
        if output.is_kept:
            self._count(output, more_bytes)
        return output.is_kept

    def _count(self, output: Output, more_bytes: int) -> None:
        output.score_bytes += more_bytes
        self._score_bytes += more_bytes

    def _drop(self, output: Output) -> None:
        self._count(output, -output.score_bytes)
        output.is_kept, output.start = False, b""
        output.scores.clear()
        del output.token_ids[:]
