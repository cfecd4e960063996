"""How far a stream's client has come. It gives each event the token that resumes after it.

A resume is the same request run again. Its chunks begin at the start of its answers, so that a
protocol's writer regains its state, and the cursor says which of their events the client lacks.
"""

import hashlib
import time
import zlib
from array import array
from typing import NamedTuple

from splitserve.router.admission.request import ValidRequest
from splitserve.router.streams.resume_token import (
    ResumePoint,
    ResumeTokens,
    StreamIdentity,
    head_of,
    resume_error,
)

_MOST_ATTEMPT = 2**32 - 1
_CHECKSUMS = 2**32


class KnownOutput(NamedTuple):
    """The unfinished output of a stream with one answer, if its adapter has stored that."""

    token_ids: list[int]
    revision: tuple[str, ...]  # of the workers that made it


class Cursor:
    def __init__(
        self, request: ValidRequest, tokens: ResumeTokens, resumed: ResumePoint | None
    ) -> None:
        kind, _, _ = request.context.request_id.partition("-")
        # The workers keep its outputs under this key. A request's fingerprint has its tenant.
        self.key = hashlib.sha256(kind.encode() + request.fingerprint()).digest()[:16]
        self.stream = _identity(request, int.from_bytes(self.key[:4]), resumed)
        self.resumed = resumed
        self.reply_id = f"{kind}-{self.stream.id.hex()}"
        self.created_s = self.stream.created_s
        self.events = resumed.progress.events if resumed else 0  # that the client has been given
        self.revision: tuple[str, ...] = ()  # of its first answer's workers, once that has begun
        self._tokens = tokens
        self._head = head_of(self.stream)
        self._table = array("I", bytes(8 * request.answers))  # each one's position and worker
        self._checksums = list(range(request.answers))
        self._checksum = checksum_of([[]] * request.answers)
        self._last_index = self._last_start = self._last_events = 0
        # What the client has had: whole chunks, and then some events of one more.
        self._had_ahead = sum(resumed.positions) if resumed else 0
        self._had_events = resumed.progress.last_events if resumed else 0

    @property
    def last(self) -> str:
        """The latest event's token again, for an event that a resume need not repeat."""
        if self.resumed and (self._had_ahead or self._last_events < self._had_events):
            point = self.resumed
            rows = zip(point.positions, point.worker_tags, strict=True)
            table = array("I", [number for row in rows for number in row])
            return self._tokens.write(self._head, point.progress, table)
        return self._write()

    def advance(self, index: int, position: int, token_ids: list[int], worker_tag: int) -> bool:
        """A chunk has taken that answer to this position. Says whether the client has had it."""
        table = self._table
        start, table[2 * index], table[2 * index + 1] = table[2 * index], position, worker_tag
        self._last_index, self._last_start, self._last_events = index, start, 0
        before = self._checksums[index]
        self._checksums[index] = after = _extend(before, token_ids)
        self._checksum = (self._checksum + after - before) % _CHECKSUMS
        if self._had_ahead:
            self._had_ahead -= position - start
            return True
        self._had_events = 0
        return False

    def mark(self) -> str | None:
        """Call it for each event in turn. It gives the event's token, or None if that was sent."""
        self._last_events += 1
        if self._had_ahead or self._last_events <= self._had_events:
            return None
        self.events += 1
        return self._write()

    def _write(self) -> str:
        last = self._last_index, self._last_start, self._last_events
        progress = int(time.time()), self.events, self._checksum, *last
        return self._tokens.write(self._head, progress, self._table)


def checksum_of(outputs: list[list[int]]) -> int:
    """Of each answer's token ids. They are added, since with XOR equal answers would cancel."""
    return sum(_extend(index, token_ids) for index, token_ids in enumerate(outputs)) % _CHECKSUMS


def _identity(request: ValidRequest, digest: int, resumed: ResumePoint | None) -> StreamIdentity:
    now_s = time.time()
    if not resumed:
        return StreamIdentity(request.stream_id, int(now_s), 0, digest, request.answers)
    stream = resumed.stream
    if (digest, request.answers) != (stream.request_digest, stream.answers):
        raise resume_error("belongs to another request")
    # By the clock, so that two resumes with one token have an order too.
    attempt = max(round((now_s - stream.created_s) * 1e3), stream.attempt + 1)
    return stream._replace(attempt=min(attempt, _MOST_ATTEMPT))


def _extend(checksum: int, token_ids: list[int]) -> int:
    return zlib.crc32(array("i", token_ids).tobytes(), checksum)
