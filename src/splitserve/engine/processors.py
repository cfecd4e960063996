"""What changes a sequence's logits before a draw. Each derives its state from the tokens alone."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol


class ProcessorError(Exception):
    """This sequence cannot go on. The rest of its batch can."""


class StateLostError(ProcessorError):
    """A new processor could go on, but it would take too long to build one inside a step."""


class Entries:
    """Values for some tokens, in the form that a batch takes them in."""

    def __init__(self, token_ids: Iterable[int] = (), value: float = 0) -> None:
        self.token_ids = array("i", token_ids)
        self.values = array("f", [value]) * len(self.token_ids)


@dataclass(slots=True)
class Row:
    """The changes to one sample's logits; see `SamplingBatch`."""

    penalties: list[Entries] = field(default_factory=list)
    shifts: list[Entries] = field(default_factory=list)
    mask: bytes | None = None
    wanted: bool = True  # if not, a processor may leave it as it is
    usable: bool = True  # if not, the draft before it cannot be kept


def mask_bytes(vocab_size: int) -> int:
    """The length of a row's mask, which has a bit for each token, in whole 32-bit words."""
    return 4 * -(-vocab_size // 32)


class Processor(Protocol):
    def edit(self, tokens: list[int], drafts: list[int], rows: list[Row]) -> None:
        """`rows[i]` is for the token after `tokens + drafts[:i]`. `tokens` only ever grows."""


class LogitBias:
    def __init__(self, bias: Mapping[int, float]) -> None:
        self._entries = Entries(bias)
        self._entries.values = array("f", bias.values())

    def edit(self, tokens: list[int], drafts: list[int], rows: list[Row]) -> None:
        for row in rows:
            row.shifts.append(self._entries)


class MinTokens:
    def __init__(self, stop_token_ids: Iterable[int], min_length: int) -> None:
        self._bans = Entries(stop_token_ids, -math.inf)
        self._min_length = min_length

    def edit(self, tokens: list[int], drafts: list[int], rows: list[Row]) -> None:
        for row in rows[: max(self._min_length - len(tokens), 0)]:
            row.shifts.append(self._bans)


class AllowedTokens:
    def __init__(self, mask: bytes) -> None:
        self._mask = mask

    def edit(self, tokens: list[int], drafts: list[int], rows: list[Row]) -> None:
        for row in rows:
            row.mask = self._mask


class BadWords:
    """Bans the last token of each word wherever the output ends in the rest of that word."""

    def __init__(self, words: Iterable[tuple[int, ...]], prompt_tokens: int) -> None:
        endings = defaultdict[tuple[int, ...], list[int]](list)
        for word in words:
            endings[word[:-1]].append(word[-1])
        self._bans = {start: Entries(ids, -math.inf) for start, ids in endings.items()}
        self._lengths = sorted(set(map(len, endings)))
        self._prompt_tokens = prompt_tokens

    def edit(self, tokens: list[int], drafts: list[int], rows: list[Row]) -> None:
        first = max(len(tokens) - self._lengths[-1], self._prompt_tokens)
        recent = (*tokens[first:], *drafts)
        for end, row in enumerate(rows, len(recent) - len(drafts)):
            for length in self._lengths:
                if length <= end and (bans := self._bans.get(recent[end - length : end])):
                    row.shifts.append(bans)


class RepetitionPenalty:
    """On every token of the prompt and the output, once."""

    def __init__(self, penalty: float) -> None:
        self._penalty = penalty
        self._entries = Entries()
        self._seen: set[int] = set()
        self._read = 0

    def edit(self, tokens: list[int], drafts: list[int], rows: list[Row]) -> None:
        if fresh := set(tokens[self._read :]) - self._seen:
            self._seen |= fresh
            self._entries.token_ids.extend(fresh)
            self._entries.values.fromlist([self._penalty] * len(fresh))
        self._read = len(tokens)
        for row in rows:
            row.penalties.append(self._entries)
        for count in range(1, len(rows)):
            rows[count].penalties.append(Entries(set(drafts[:count]) - self._seen, self._penalty))


class CountPenalty:
    """OpenAI's frequency and presence penalties, which count the output alone."""

    def __init__(self, frequency: float, presence: float, prompt_tokens: int) -> None:
        self._frequency, self._presence = frequency, presence
        self._entries = Entries()
        self._places: dict[int, int] = {}  # of each token among the entries
        self._counts: list[int] = []
        self._read = prompt_tokens

    def edit(self, tokens: list[int], drafts: list[int], rows: list[Row]) -> None:
        for token in tokens[self._read :]:
            self._count(token, 1)
        self._read = len(tokens)
        # A draft is counted as a token is, so that both round alike, and then taken back.
        for draft, row in zip(drafts, rows, strict=False):
            row.shifts.append(self._snapshot())
            self._count(draft, 1)
        rows[-1].shifts.append(self._snapshot() if drafts else self._entries)
        for draft in drafts:
            self._count(draft, -1)

    def _count(self, token: int, change: int) -> None:
        place = self._places.setdefault(token, len(self._counts))
        if place == len(self._counts):
            self._counts.append(0)
            self._entries.token_ids.append(token)
            self._entries.values.append(0)
        count = self._counts[place] = self._counts[place] + change
        self._entries.values[place] = -(count * self._frequency + bool(count) * self._presence)

    def _snapshot(self) -> Entries:
        copy = Entries()
        copy.token_ids, copy.values = self._entries.token_ids[:], self._entries.values[:]
        return copy
