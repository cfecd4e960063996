"""A block's identity: a SHA-256 chain over the fingerprint, the cache salt and the tokens."""

import hashlib
import json
import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import TypeAlias

# A prompt in the router. As a list, a long one would take milliseconds at each copy and hash.
PackedIds: TypeAlias = "array[int]"


def extend_hashes(
    hashes: list[bytes], root: bytes, token_ids: Sequence[int], block_size: int
) -> list[bytes]:
    """Append to `hashes` one for each full block of `token_ids` that it does not cover yet."""
    rest = token_ids[len(hashes) * block_size :]
    packed = struct.pack(f"{len(rest)}i", *rest)
    hashes += chain_packed(hashes[-1] if hashes else root, packed, block_size)
    return hashes


def chain_packed(parent: bytes, packed: bytes, block_size: int) -> list[bytes]:
    """The hashes of the full blocks that follow `parent`."""
    hashes, width = [], 4 * block_size
    for end in range(width, len(packed) + 1, width):
        parent = hashlib.sha256(parent + packed[end - width : end]).digest()
        hashes.append(parent)
    return hashes


def reusable_blocks(tokens: int, block_size: int) -> int:
    """How many blocks may come from a cache: the last token is computed, for its logits."""
    return (tokens - 1) // block_size


def salted(root: bytes, salt: str) -> bytes:
    return hashlib.sha256(b"salt" + root + salt.encode()).digest() if salt else root


def chain_root(fingerprint: Mapping[str, str]) -> bytes:
    """Without the protocol, which a block does not depend on: one on disk outlives an upgrade."""
    parts = sorted(part for part in fingerprint.items() if part[0] != "protocol")
    return hashlib.sha256(json.dumps(parts).encode()).digest()
