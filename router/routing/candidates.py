"""Which workers a request may be placed on."""

import bisect
from collections.abc import Hashable
from typing import NamedTuple

from splitserve.router.placement.facts import RequestFeatures, Worker
from splitserve.router.placement.shortlist import WorkerIndex
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.registry import WorkerRegistry

_MAX_CACHED = 64


class Bounds(NamedTuple):
    revision: tuple[str, ...] | None = None
    quarantine_worker: str = ""  # a boot id: while that worker can serve, no other is used
    may_hand_off: bool = True


class Candidates:
    def __init__(self, connections: dict[Worker, WorkerConnection]) -> None:
        self.connections = connections
        self.index = WorkerIndex(connections)
        self.roots = {worker.kv_key: each for worker, each in connections.items()}  # one of each
        self.by_boot_id = {each.peer.boot_id: worker for worker, each in connections.items()}


class CandidateCache:
    """Scans the fleet when it has changed, and not for each request."""

    def __init__(self, registry: WorkerRegistry, canary: bool) -> None:
        self._registry, self._canary = registry, canary
        self._version = -1
        self._lengths: list[int] = []  # requests between the same two of these fit the same workers
        self._cached: dict[Hashable, Candidates] = {}

    def get(self, features: RequestFeatures, bounds: Bounds) -> Candidates:
        registry = self._registry
        if self._version != registry.version or len(self._cached) > _MAX_CACHED:
            self._version, self._cached = registry.version, {}
            self._lengths = sorted({x.worker.max_model_len for x in registry.connections.values()})
        key = (
            bounds.revision,
            bisect.bisect_left(self._lengths, features.prompt_tokens),
            bisect.bisect_left(self._lengths, features.longest_tokens),
        )
        if key not in self._cached:
            self._cached[key] = Candidates(self._scan(features, bounds.revision))
        found = self._cached[key]
        worker = found.by_boot_id.get(bounds.quarantine_worker)
        if worker and worker.max_model_len >= features.longest_tokens:
            return Candidates({worker: found.connections[worker]})
        return found

    def _scan(
        self, features: RequestFeatures, revision: tuple[str, ...] | None
    ) -> dict[Worker, WorkerConnection]:
        """All of one track, so that no block passes between a canary and a stable worker."""
        connections = [
            each
            for each in self._registry.connections.values()
            if each.alive and each.is_canary == self._canary and revision in (None, each.revision)
        ]
        fitting = _fitting(connections, features)
        # Each of these wishes holds only if it leaves a worker that has room.
        fitting = _fitting([each for each in fitting if each.takes_work], features) or fitting
        fitting = _fitting([each for each in fitting if not each.is_overdue], features) or fitting
        return {each.worker: each for each in fitting}


def ready_canaries(registry: WorkerRegistry, longest_tokens: int) -> list[WorkerConnection]:
    """Those that can generate so much now. Unlike a stable worker, none is a last resort."""
    return [
        each
        for each in registry.canaries
        if each.takes_work
        and not each.is_overdue
        and each.worker.role != "prefill"
        and each.info.max_model_len >= longest_tokens
    ]


def _fitting(
    connections: list[WorkerConnection], features: RequestFeatures
) -> list[WorkerConnection]:
    """Where another worker generates, a prefill worker needs room for the prompt alone."""
    longest = source = features.longest_tokens
    if any(x.worker.role != "prefill" and x.worker.max_model_len >= longest for x in connections):
        source = features.prompt_tokens
    return [
        each
        for each in connections
        if each.worker.max_model_len >= (source if each.worker.role == "prefill" else longest)
    ]
