"""Tokenises a conversation turn by turn, and remembers the turns that it has seen.

A tokenizer finds its added tokens first, and then works on the text between them. So a prompt can
be cut before each token that ends a turn, and the segments' ids are those of the whole.
"""

import hashlib
import itertools
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping

from tokenizers import AddedToken

from splitserve.core.block_hash import PackedIds

_MAX_BYTES = 64 << 20  # some 250 conversations of 60,000 tokens
_ENTRY_BYTES = 256  # beside its ids

# Gives the ids of each text. It is told how many tokens the prompt has in its other segments.
EncodeAll = Callable[[list[str], int], list[list[int]]]


class SegmentCache:
    """For any thread."""

    def __init__(self, added: Mapping[int, AddedToken], end_ids: Collection[int]) -> None:
        texts = [token.content for token in added.values()]
        ends = (added[token_id] for token_id in end_ids if token_id in added)
        self._turn_ends = [token.content for token in ends if _always_splits(token, texts)]
        self._ids = OrderedDict[bytes, PackedIds]()  # the least recently used first
        self._bytes = 0
        self._lock = threading.Lock()

    def encode(self, text: str, cache_salt: str, encode_all: EncodeAll) -> PackedIds:
        """Only equal salts share segments, or the time taken would tell of others' prompts."""
        segments = self._split(text)
        salt = hashlib.sha256(cache_salt.encode()).digest()
        keys = [hashlib.sha256(salt + segment.encode()).digest() for segment in segments]
        found = list(map(self._look_up, keys))
        missing = [index for index, ids in enumerate(found) if ids is None]
        known_tokens = sum(len(ids) for ids in found if ids)
        encoded = encode_all([segments[index] for index in missing], known_tokens)
        for index, new_ids in zip(missing, encoded, strict=True):
            found[index] = ids = array("i", new_ids)
            self._remember(keys[index], ids)
        return array("i", b"".join(filter(None, found)))

    def _split(self, text: str) -> list[str]:
        cuts = {0, len(text)}
        for end in self._turn_ends:
            at = 0
            while (at := text.find(end, at + 1)) >= 0:
                cuts.add(at)
        return [text[start:stop] for start, stop in itertools.pairwise(sorted(cuts))]

    def _look_up(self, key: bytes) -> "PackedIds | None":
        with self._lock:
            if key in self._ids:
                self._ids.move_to_end(key)
            return self._ids.get(key)

    def _remember(self, key: bytes, ids: PackedIds) -> None:
        with self._lock:
            if key not in self._ids:
                self._ids[key] = ids
                self._bytes += _size(ids)
            while self._bytes > _MAX_BYTES:
                self._bytes -= _size(self._ids.popitem(last=False)[1])


def _size(ids: PackedIds) -> int:
    return _ENTRY_BYTES + ids.itemsize * len(ids)


def _always_splits(token: AddedToken, added_texts: list[str]) -> bool:
    """Whether its text is that token wherever it stands, and leaves the text before it alone."""
    text: str = token.content
    if token.normalized or token.lstrip or token.single_word or text[0] not in "<[":
        return False
    rests = (other[at:] for other in added_texts for at in range(1, len(other)))
    return not any(rest.startswith(text) or text.startswith(rest) for rest in rests)
