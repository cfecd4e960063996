"""Which workers a request may be placed on."""

from collections.abc import Callable
from typing import NamedTuple

from splitserve.router.placement.facts import RequestFeatures, Worker
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.registry import WorkerRegistry


class Bounds(NamedTuple):
    revision: tuple[str, ...] | None = None
    quarantine_worker: str = ""  # a boot id: while that worker can serve, no other is used
    may_hand_off: bool = True


def candidates(
    registry: WorkerRegistry, features: RequestFeatures, bounds: Bounds, canary: bool = False
) -> dict[Worker, WorkerConnection]:
    """All of one track, so that no block passes between a canary and a stable worker."""
    connections = [
        each
        for each in registry.connections.values()
        if each.alive and each.is_canary == canary and bounds.revision in (None, each.revision)
    ]
    heard_s = registry.heard_since_s
    wishes: list[Callable[[WorkerConnection], bool]] = [
        lambda x: x.takes_work,
        lambda x: x.heard_s > heard_s,
    ]
    if bounds.quarantine_worker:
        wishes.append(lambda x: x.info.boot_id == bounds.quarantine_worker)
    fitting = _fitting(connections, features)
    for wish in wishes:  # each holds only if it leaves a worker that has room
        fitting = _fitting(list(filter(wish, fitting)), features) or fitting
    return {each.worker: each for each in fitting}


def ready_canaries(registry: WorkerRegistry, longest_tokens: int) -> list[WorkerConnection]:
    """Those that can generate so much now. Unlike a stable worker, none is a last resort."""
    heard_s = registry.heard_since_s
    connections = (
        x for x in registry.connections.values() if x.is_canary and x.worker.role != "prefill"
    )
    return [
        each
        for each in connections
        if each.takes_work and each.heard_s > heard_s and each.info.max_model_len >= longest_tokens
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
