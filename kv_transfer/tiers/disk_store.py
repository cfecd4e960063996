"""Blocks as files that outlive the worker. `_NAME` and `_HEADER` give the format."""

import contextlib
import fcntl
import itertools
import os
import re
import struct
import zlib
from pathlib import Path

from splitserve.config import Config
from splitserve.core.errors import StartupError
from splitserve.engine.eviction import CacheEntry
from splitserve.kv_transfer.tiers.tier import Store

FORMAT_VERSION = 1
_MAGIC = b"splitkv\0"
_HEADER = struct.Struct("<8sI32s32sI")  # magic, version, fingerprint, hash, CRC-32 of the rest
_NAME = re.compile(r"(\d+)-([0-9a-f]{64})-(after-)?([0-9a-f]{64}|first)")


def open_store(config: Config, root: bytes, block_bytes: int) -> Store | None:
    return DiskStore(Path(config.kv_disk_path), root, block_bytes) if config.kv_disk_path else None


class DiskStore(Store):
    """Takes the first folder of its fingerprint that no running worker has."""

    size_setting = "kv_disk_size"

    def __init__(self, path: Path, root: bytes, block_bytes: int) -> None:
        self._root = root
        self._block_bytes = block_bytes
        try:
            self._folder, self._lock = _claim(path.expanduser() / root.hex()[:16])
        except OSError as error:
            raise StartupError(f"kv_disk_path: cannot use {path}: {error.strerror}") from None
        except RuntimeError:
            raise StartupError(f"kv_disk_path: {path} is in no user's home") from None

    def found(self) -> list[CacheEntry]:
        entries = []
        for file in os.scandir(self._folder):
            if match := _NAME.fullmatch(file.name):
                follows = None if match[4] == "first" else bytes.fromhex(match[4])
                size = max(-(-(file.stat().st_size - _HEADER.size) // self._block_bytes), 1)
                block_hash, depth = bytes.fromhex(match[2]), int(match[1])
                entries.append(
                    CacheEntry(block_hash, follows, depth, 0, needs_chain=not match[3], size=size)
                )
        # A snapshot's parent has the snapshot's own depth, and a key that differs in its last byte.
        return sorted(entries, key=lambda e: (e.depth, (e.parent or b"")[:-1] == e.hash[:-1]))

    def write(self, entry: CacheEntry, data: memoryview) -> None:
        """Not synced: a file that a crash tears fails its checksum."""
        partial = self._folder / "partial"
        try:
            with open(partial, "wb") as file:
                file.write(self._header(entry, data))
                file.write(data)
            partial.replace(self._path(entry))
        finally:
            partial.unlink(missing_ok=True)

    def read(self, entry: CacheEntry) -> memoryview | None:
        content = memoryview(bytearray(_HEADER.size + entry.size * self._block_bytes))
        try:
            with open(self._path(entry), "rb") as file:
                content = content[: file.readinto(content)]
        except OSError:
            return None
        data = content[_HEADER.size :]
        return data if content[: _HEADER.size] == self._header(entry, data) else None

    def delete(self, entry: CacheEntry) -> None:
        with contextlib.suppress(OSError):
            self._path(entry).unlink()

    def close(self) -> None:
        os.close(self._lock)

    def _header(self, entry: CacheEntry, data: memoryview) -> bytes:
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, self._root, entry.hash, zlib.crc32(data))

    def _path(self, entry: CacheEntry) -> Path:
        parent = "first"
        if entry.follows:
            parent = ("" if entry.needs_chain else "after-") + entry.follows.hex()
        return self._folder / f"{entry.depth}-{entry.hash.hex()}-{parent}"


def _claim(parent: Path) -> tuple[Path, int]:
    for folder in (parent / str(number) for number in itertools.count()):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # KV gives its prompt away
        lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
        else:
            break
    return folder, lock
