"""Request metrics by the configuration version and the track of the worker that took them."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from splitserve.router.telemetry.catalog import REVISIONS
from splitserve.router.workers.registry import WorkerRegistry

_LINGER_S = 600  # so that the last counts of a version are scraped


class Revision(NamedTuple):
    config_version: str
    track: str


class RevisionMetrics(Collector):
    def __init__(
        self, workers: WorkerRegistry, ttft_buckets: Sequence[float], tpot_buckets: Sequence[float]
    ) -> None:
        self._workers = workers
        self._requests = REVISIONS.instrument("requests", None)
        self._ttft = REVISIONS.instrument("ttft_seconds", None, buckets=ttft_buckets)
        self._tpot = REVISIONS.instrument("tpot_seconds", None, buckets=tpot_buckets)
        self._used_s: dict[Revision, float] = {}
        self._outcomes: dict[Revision, set[str]] = {}

    def count(self, revision: Revision, outcome: str) -> None:
        self._use(revision)
        self._outcomes[revision].add(outcome)
        self._requests.labels(*revision, outcome).inc()

    def observe_ttft(self, revision: Revision, seconds: float) -> None:
        self._use(revision)
        self._ttft.labels(*revision).observe(seconds)

    def observe_tpot(self, revision: Revision, seconds: float) -> None:
        self._use(revision)
        self._tpot.labels(*revision).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        self._forget_gone()
        for family in (self._requests, self._ttft, self._tpot):
            yield from family.collect()

    def _use(self, revision: Revision) -> None:
        if revision not in self._used_s:
            self._forget_gone()  # there may be no scrapes to do it
            self._outcomes[revision] = set()
            for histogram in (self._ttft, self._tpot):
                histogram.labels(*revision)
        self._used_s[revision] = time.monotonic()

    def _forget_gone(self) -> None:
        present = {each.info.config_version for each in self._workers.connections.values()}
        for revision, used_s in list(self._used_s.items()):
            if revision.config_version not in present and time.monotonic() - used_s > _LINGER_S:
                del self._used_s[revision]
                for outcome in self._outcomes.pop(revision):
                    self._requests.remove(*revision, outcome)
                self._ttft.remove(*revision)
                self._tpot.remove(*revision)
