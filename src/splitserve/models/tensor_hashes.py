"""Hashes a checkpoint's tensors, and keeps the hashes so that a restart need not read them again.

The cache only saves work: whatever is wrong with it, the tensors are hashed instead.
"""

import contextlib
import hashlib
import json
import os
import time
import uuid
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

from splitserve.core.errors import StartupError

_THREADS = 8
_READ_BYTES = 1 << 20
_SMALLEST_CACHED_BYTES = 8 << 20  # a smaller file is hashed in milliseconds
# File systems stamp times as coarsely as this, so a file as new could change and look the same.
_SETTLED_NS = 2_000_000_000
_WAIT_S = 300  # several times what a shard takes, so the holder of the lock must be suspended


def hash_tensors(wanted: Mapping[Path, Collection[str]]) -> dict[Path, dict[str, str]]:
    """The SHA-256 of the bytes of each of these tensors of each file, in hex.

    Workers that start together share the work: each skips the files that another is hashing, and
    comes back for their hashes.
    """
    hashes: dict[Path, dict[str, str]] = {}
    for wait_s in (0, _WAIT_S):
        for path, names in wanted.items():
            if path not in hashes and (found := _of_file(path, names, wait_s)) is not None:
                hashes[path] = found
    return hashes


def _of_file(path: Path, names: Collection[str], wait_s: float) -> dict[str, str] | None:
    """None if another process is hashing it, and this one is not to wait."""
    if path.stat().st_size < _SMALLEST_CACHED_BYTES:
        return _hash(path, names)
    entry = _CacheEntry(path)
    if (known := entry.read()).keys() >= set(names):
        return known
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(entry.lock().acquire(wait_s))
        except filelock.Timeout:
            if not wait_s:
                return None
        except (OSError, NotImplementedError):  # nothing can be written, or nothing locked
            pass
        known = entry.read()
        if missing := [name for name in names if name not in known]:
            known |= _hash(path, missing)
            entry.write(known)
    return known


def _hash(path: Path, names: Collection[str]) -> dict[str, str]:
    """By reads, since a mapped tensor would stay resident, and one may hold all of the experts."""
    with path.open("rb") as file, ThreadPoolExecutor(_THREADS) as threads:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))

        def of_tensor(name: str) -> str:
            at, end = (8 + header_bytes + offset for offset in header[name]["data_offsets"])
            digest = hashlib.sha256()
            while at < end:
                if not (content := os.pread(file.fileno(), min(_READ_BYTES, end - at), at)):
                    raise StartupError(f"{path} was cut short while it was being read")
                digest.update(content)
                at += len(content)
            return digest.hexdigest()

        return dict(zip(names, threads.map(of_tensor, names), strict=True))


class _CacheEntry:
    """The hashes of one file, as it was when this was made."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._version = self._stat()
        self._is_settled = time.time_ns() - self._path.stat().st_ctime_ns > _SETTLED_NS
        name = hashlib.sha256(os.fsencode(self._path)).hexdigest()
        self._places = [folder / f"{name}.json" for folder in _cache_folders()]

    def read(self) -> dict[str, str]:
        known: dict[str, str] = {}
        for place in self._places:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                stored = json.loads(place.read_bytes())
                if stored["check"] == self._check(stored["hashes"]):
                    known |= stored["hashes"]
        return known

    def write(self, hashes: dict[str, str]) -> None:
        if not self._is_settled or self._stat() != self._version:
            return
        content = {"file": str(self._path), "check": self._check(hashes), "hashes": hashes}
        with contextlib.suppress(OSError):
            place = self._writable_place()
            draft = place.with_suffix(f".{uuid.uuid4().hex}")
            try:
                draft.write_text(json.dumps(content))
                draft.replace(place)
            finally:
                draft.unlink(missing_ok=True)

    def lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self._writable_place().with_suffix(".lock"))

    def _writable_place(self) -> Path:
        for place in self._places:
            with contextlib.suppress(OSError):
                place.parent.mkdir(parents=True, exist_ok=True)
                if os.access(place.parent, os.W_OK):
                    return place
        raise PermissionError("no cache folder can be written")

    def _stat(self) -> list[int]:
        stat = self._path.stat()
        return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]

    def _check(self, hashes: object) -> str:
        """Differs if either the weights' file or the entry has changed."""
        content = json.dumps([str(self._path), self._version, hashes])
        return hashlib.sha256(content.encode()).hexdigest()


def _cache_folders() -> list[Path]:
    """`HF_HOME` comes first: where it is set, it is the volume that outlasts a container."""
    homes = [os.environ.get("HF_HOME"), os.environ.get("XDG_CACHE_HOME") or "~/.cache"]
    expanded = [os.path.expanduser(home) for home in homes if home]
    return [Path(home, "splitserve", "digests") for home in expanded if not home.startswith("~")]
