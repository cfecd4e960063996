"""What requests have asked of each side of a cluster, and how many of them missed the SLOs."""

import operator
from typing import NamedTuple

RATE_WINDOW_MS = 20_000  # in which the rate of prompts that reach a worker fades to 1/e


class Traffic(NamedTuple):
    """Totals. Milliseconds of need for each one that passes are the workers that a side needs."""

    prefill_ms: float = 0  # of one worker's time, with requests that were refused as too late
    decode_ms: float = 0  # the same, as a share of the largest batch that TPOT and pool allow
    requests: float = 0  # that finished, or were refused for the SLOs
    missed: float = 0  # of those

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(operator.add, self, other))

    def minus(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(operator.sub, self, other))
