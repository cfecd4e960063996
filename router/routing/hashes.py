"""A prompt's block hashes. A conversation's earlier turns are not hashed again."""

import functools

from splitserve.core.block_hash import PackedIds, chain_packed

_STRETCH_TOKENS, _STRETCH_BLOCKS = 1024, 64  # at most, so that a stretch takes under 10 KB
_REMEMBERED_STRETCHES = 8192


def hash_prompt(root: bytes, token_ids: PackedIds, blocks: int, block_size: int) -> list[bytes]:
    """The hashes of its first so many blocks."""
    packed = token_ids[: blocks * block_size].tobytes()
    width = 4 * min(_STRETCH_TOKENS, _STRETCH_BLOCKS * block_size)
    chain: list[bytes] = []
    for start in range(0, len(packed), width):
        stretch = packed[start : start + width]
        hash_stretch = _remembered if len(stretch) == width else chain_packed
        chain += hash_stretch(chain[-1] if chain else root, stretch, block_size)
    return chain


_remembered = functools.lru_cache(_REMEMBERED_STRETCHES)(chain_packed)
