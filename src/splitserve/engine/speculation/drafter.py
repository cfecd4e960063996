"""What speculation needs from a source of guesses."""

from collections.abc import Mapping
from typing import Protocol

from splitserve.engine.sequence import Sequence


class Drafter(Protocol):
    """A wrong draft costs time and nothing else. Every call comes from the engine's thread."""

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        """The odds that the first draft is kept, that the first two are, and so on."""

    def cost_ms(self, sequences: int) -> float:
        """Of drafting one more token for each of that many sequences."""

    def draft(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to that many tokens for each. Their blocks have room for them."""

    def learn(self, sequence: Sequence, drafted: int, kept: int) -> None: ...

    def close(self) -> None: ...
