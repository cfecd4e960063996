"""What was seen of one request. Times are seconds from the start of its run."""

from dataclasses import dataclass, field
from itertools import pairwise


@dataclass(slots=True)
class Record:
    label: str
    tenant: int
    planned_s: float
    sent_s: float
    ended_s: float = 0.0
    # Of the first answer, where a request asks for several.
    chunk_s: list[float] = field(default_factory=list)
    chunk_tokens: list[int] = field(default_factory=list)
    output_tokens: int = 0  # of all its answers
    prompt_tokens: int | None = None  # as the server counts them
    cached_tokens: int | None = None
    clipped: bool = False
    error: str | None = None

    @property
    def ttft_ms(self) -> float | None:
        return (self.chunk_s[0] - self.planned_s) * 1e3 if self.chunk_s else None

    @property
    def tpot_ms(self) -> float | None:
        later_tokens = sum(self.chunk_tokens) - 1
        if later_tokens < 1:
            return None
        return (self.chunk_s[-1] - self.chunk_s[0]) * 1e3 / later_tokens

    @property
    def gaps_ms(self) -> list[float]:
        return [(after - before) * 1e3 for before, after in pairwise(self.chunk_s)]

    @property
    def total_ms(self) -> float:
        return (self.ended_s - self.planned_s) * 1e3
