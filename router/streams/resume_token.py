"""A resume token: a place in a stream, signed for its tenant. Any router of the cluster reads it.

It holds no text and no token ids. Its size grows with the stream's answers, and not with their
length.
"""

import binascii
import hashlib
import hmac
import struct
import time
import zlib
from array import array
from typing import NamedTuple

from splitserve.core.errors import InvalidRequestError

LIFETIME_S = 3600
_VERSION = 1
_IDENTITY = struct.Struct("<B16sIIIH")
_PROGRESS = struct.Struct("<IIIHIH")
_SIGNATURE_BYTES = 8
_PLAIN_ANSWERS = 8  # the table of more answers than this is compressed


class StreamIdentity(NamedTuple):
    id: bytes
    created_s: int
    attempt: int  # 0 at first; a later resume has a higher one
    request_digest: int
    answers: int


class Progress(NamedTuple):
    """What a client has had. An answer's position counts its echo's chunks, and then its tokens."""

    issued_s: int
    events: int
    checksum: int  # of every answer's token ids
    last_index: int  # the answer of the last chunk, which may have made several events
    last_start: int  # that answer's position before the chunk
    last_events: int  # of that chunk's events, those that the client has had


class ResumePoint(NamedTuple):
    stream: StreamIdentity
    progress: Progress
    positions: list[int]  # of each answer
    worker_tags: list[int]  # of the workers that keep their outputs


def resume_error(problem: str) -> InvalidRequestError:
    message = f"the resume token {problem}; send the request without it to start again"
    return InvalidRequestError(message, "resume_token")


class ResumeTokens:
    """Writes and reads one tenant's tokens."""

    def __init__(self, cluster_secret: str | None, tenant: str) -> None:
        key = hashlib.sha256(f"resume\n{tenant}\n{cluster_secret or ''}".encode()).digest()
        self._signer = hashlib.blake2s(key=key, digest_size=_SIGNATURE_BYTES)

    def write(self, head: bytes, progress: tuple[int, ...], table: "array[int]") -> str:
        """`head` is from `head_of`. `table` has each answer's position and then its worker."""
        rows = table.tobytes() if len(table) <= 2 * _PLAIN_ANSWERS else zlib.compress(table, 1)
        body = head + _PROGRESS.pack(*progress) + rows
        return binascii.b2a_base64(body + self._signature(body), newline=False).decode()

    def read(self, token: str) -> ResumePoint:
        try:
            signed = binascii.a2b_base64(token, strict_mode=True)
            body, signature = signed[:-_SIGNATURE_BYTES], signed[-_SIGNATURE_BYTES:]
            if not hmac.compare_digest(signature, self._signature(body)):
                raise ValueError
            point = _unpack(body)
        except (ValueError, struct.error, zlib.error):
            raise resume_error("is not one that this cluster gave to this tenant") from None
        if time.time() > point.progress.issued_s + LIFETIME_S:
            raise resume_error(f"is stale: it is over {LIFETIME_S // 60} minutes old")
        return point

    def _signature(self, body: bytes) -> bytes:
        signer = self._signer.copy()
        signer.update(body)
        return signer.digest()


def head_of(stream: StreamIdentity) -> bytes:
    return _IDENTITY.pack(_VERSION, *stream)


def _unpack(body: bytes) -> ResumePoint:
    """Without a cluster secret anyone can sign, so a signed body is checked all the same."""
    version, *fields = _IDENTITY.unpack_from(body)
    if version != _VERSION:
        raise resume_error("is from another release")
    stream = StreamIdentity(*fields)
    progress = Progress(*_PROGRESS.unpack_from(body, _IDENTITY.size))
    rows = body[_IDENTITY.size + _PROGRESS.size :]
    if stream.answers > _PLAIN_ANSWERS:
        rows = zlib.decompressobj().decompress(rows, 8 * stream.answers)
    table = array("I", rows).tolist()
    if len(table) != 2 * stream.answers or progress.last_index >= stream.answers:
        raise ValueError
    return ResumePoint(stream, progress, table[::2], table[1::2])
