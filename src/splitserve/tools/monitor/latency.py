"""A latency's histogram over a window."""

import math
from typing import NamedTuple

from splitserve.tools.monitor.reading import Values

MISSED_SHARE = 0.1  # an SLO is for the 90th percentile


class Latency(NamedTuple):
    requests: float
    mean_ms: float
    at_most: list[tuple[float, float]]  # each bound in ms, and the requests within it

    def percentile_ms(self, share: float) -> float:
        """Interpolated within its bucket."""
        rank, lower_ms, below = share * self.requests, 0.0, 0.0
        for bound_ms, count in self.at_most:
            if count >= rank > 0 and bound_ms < math.inf:
                return lower_ms + (bound_ms - lower_ms) * (rank - below) / (count - below)
            lower_ms, below = bound_ms if bound_ms < math.inf else lower_ms, count
        return lower_ms if rank else 0

    def late(self, slo_ms: float) -> float:
        """The requests that certainly took longer."""
        within = (count for bound_ms, count in self.at_most if bound_ms >= round(slo_ms, 3))
        return self.requests - next(within, self.requests)

    def misses(self, slo_ms: float | None) -> bool:
        if not slo_ms:
            return False
        return self.mean_ms > slo_ms or self.late(slo_ms) > MISSED_SHARE * self.requests


def read_latency(values: Values, name: str) -> Latency:
    buckets = values.by(f"{name}_seconds_bucket", "le").items()
    at_most = sorted((round(float(bound) * 1e3, 3), count) for bound, count in buckets)
    requests = values.total(f"{name}_seconds_count")
    return Latency(requests, values.total(f"{name}_seconds_sum") * 1e3 / (requests or 1), at_most)
