"""A request's wish that its prefix be kept, because another will begin the same way."""

from typing import NamedTuple

SHORT_KEEP_S = 300.0
LONGEST_KEEP_S = 86_400.0


class Retention(NamedTuple):
    keep_s: float = 0.0
    tokens: int = 0  # how much of the prompt; 0 is all of it, and the reply too
