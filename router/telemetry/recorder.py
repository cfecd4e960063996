"""Appends a router's traffic to a trace file: times, lengths and keyed block ids, and no text."""

import contextlib
import logging
import os
import queue
import secrets
import stat
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from splitserve.core.block_hash import extend_hashes, salted
from splitserve.core.errors import StartupError
from splitserve.core.tenancy import Tenancy

logger = logging.getLogger(__name__)
_VERSION = 1
_MAGIC = b'{"splitserve_trace":'
_BLOCK_TOKENS = 64
_BACKLOG_TOKENS = 2**21  # that may wait to be written; each keeps up to 40 bytes alive
_ENTRY_TOKENS = 16  # what an entry weighs beside its prompt
_CLOSE_S = 5


class TraceEntry(NamedTuple):
    arrived_s: float  # on the monotonic clock
    tenancy: Tenancy
    outcome: str
    prompt_ids: Sequence[int] = ()  # none if it was refused before it was read
    output_tokens: int = 0  # of each answer
    answers: int = 1
    cache_salt: str = ""


class TraceOrigin(NamedTuple):
    """What a router's processes share, so that they write one trace."""

    secret: bytes  # of the block ids
    started_s: float  # on the monotonic clock


def begin_trace(path: str) -> TraceOrigin:
    """Writes the header for all of a router's processes."""
    recorder = TraceRecorder(path, ())
    recorder.close()
    return recorder.origin


class TraceRecorder:
    """Its own thread hashes and writes. What cannot be written is counted, and harms no request."""

    def __init__(self, path: str, tenants: Iterable[str], begun: TraceOrigin | None = None) -> None:
        self._path = path
        self._file = _open(path)
        self.origin = begun or TraceOrigin(secrets.token_bytes(32), time.monotonic())
        self._tenants = {name: number for number, name in enumerate(sorted(tenants))}
        self._epoch_s = time.time() - time.monotonic()
        self._entries = queue.SimpleQueue[TraceEntry | None]()
        self._added_tokens = self._skipped = 0  # only the caller's thread changes these
        self._taken_tokens = self._unwritten = self._noted = 0  # and only the writer's these
        self._has_header, self._is_failing = bool(begun), False
        self._writer = threading.Thread(target=self._run, name="recorder", daemon=True)
        self._writer.start()

    def add(self, entry: TraceEntry) -> None:
        if self._added_tokens - self._taken_tokens >= _BACKLOG_TOKENS:
            if not self._skipped:
                logger.warning("%s is written too slowly, and will lack requests", self._path)
            self._skipped += 1
        else:
            self._added_tokens += _ENTRY_TOKENS + len(entry.prompt_ids)
            self._entries.put(entry)

    def close(self) -> None:
        """Blocks until the backlog is written, unless the disk hangs."""
        self._entries.put(None)
        self._writer.join(_CLOSE_S)

    def _run(self) -> None:
        self._write()
        while entry := self._entries.get():
            try:
                self._write(self._describe(entry))
            except Exception:  # or the thread would end, and nothing more be recorded
                logger.exception("cannot record a request")
                self._unwritten += 1
            self._taken_tokens += _ENTRY_TOKENS + len(entry.prompt_ids)
        self._write()
        with contextlib.suppress(OSError):
            os.close(self._file)

    def _describe(self, entry: TraceEntry) -> dict[str, Any]:
        line = {
            "arrived_ms": self._unix_ms(entry.arrived_s),
            "tenant": self._tenants.get(entry.tenancy.name, 0),
            "outcome": entry.outcome,
        }
        if not entry.prompt_ids:
            return line
        return line | {
            "prompt_tokens": len(entry.prompt_ids),
            "output_tokens": entry.output_tokens,
            "n": entry.answers,
            "block_ids": _block_ids(salted(self.origin.secret, entry.cache_salt), entry.prompt_ids),
        }

    def _unix_ms(self, monotonic_s: float) -> int:
        return round((self._epoch_s + monotonic_s) * 1e3)

    def _write(self, request: dict[str, Any] | None = None) -> None:
        """After the header and the count of lost requests, if the file lacks them."""
        try:
            if not (self._has_header and os.fstat(self._file).st_size):  # it may have been emptied
                started = {"started_ms": self._unix_ms(self.origin.started_s)}
                self._append(
                    {"splitserve_trace": _VERSION, "block_tokens": _BLOCK_TOKENS} | started
                )
                self._has_header = True
            if lost := self._skipped + self._unwritten - self._noted:
                self._append({"lost": lost})
                self._noted += lost
            if request:
                self._append(request)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                logger.warning("cannot record in %s: %s", self._path, error.strerror)
            self._is_failing = True
            self._unwritten += bool(request)

    def _append(self, fields: dict[str, Any]) -> None:
        """In one write, so that routers can share a file, and never onto a torn line."""
        data, size = orjson.dumps(fields) + b"\n", os.fstat(self._file).st_size
        if size and os.pread(self._file, 1, size - 1) != b"\n":
            data = b"\n" + data
        while data:  # after a short write, the next raises the cause
            data = data[os.write(self._file, data) :]


def _open(path: str) -> int:
    try:
        with contextlib.ExitStack() as on_error:
            file = os.open(Path(path).expanduser(), os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
            on_error.callback(os.close, file)
            if not stat.S_ISREG(os.fstat(file).st_mode):
                raise StartupError(f"record_trace: {path} is not a regular file")
            if not _MAGIC.startswith(os.pread(file, len(_MAGIC), 0).strip().partition(b"\n")[0]):
                raise StartupError(f"record_trace: {path} is not a recording; name another file")
            os.fchmod(file, 0o600)
            on_error.pop_all()
            return file
    except OSError as error:
        raise StartupError(f"record_trace: cannot write {path}: {error.strerror}") from None


def _block_ids(root: bytes, token_ids: Sequence[int]) -> list[int]:
    """Only 53 bits of each hash, which every JSON reader keeps, and which do not give the next."""
    hashes = extend_hashes([], root, token_ids, _BLOCK_TOKENS)
    if tail := token_ids[len(hashes) * _BLOCK_TOKENS :]:
        hashes += extend_hashes([], hashes[-1] if hashes else root, tail, len(tail))
    return [int.from_bytes(block_hash[:7]) >> 3 for block_hash in hashes]
