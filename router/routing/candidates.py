"""Which workers a request may be placed on."""

from collections.abc import Callable
from typing import NamedTuple

from splitserve.router.routing.placement.facts import RequestFeatures, Worker
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.registry import WorkerRegistry


class Bounds(NamedTuple):
    revision: tuple[str, ...] | None = None
    refuge: str = ""  # a boot id: while that worker can serve, no other is used
    may_hand_off: bool = True


def candidates(
    fleet: WorkerRegistry, demand: RequestFeatures, bounds: Bounds, canary: bool = False
) -> dict[Worker, WorkerConnection]:
    """All of one track, so that no block passes between a canary and a stable worker."""
    links = [
        link
        for link in fleet.links.values()
        if link.alive and link.is_canary == canary and bounds.revision in (None, link.revision)
    ]
    heard_s = fleet.heard_since_s
    wishes: list[Callable[[WorkerConnection], bool]] = [
        lambda x: x.takes_work,
        lambda x: x.heard_s > heard_s,
    ]
    if bounds.refuge:
        wishes.append(lambda x: x.info.boot_id == bounds.refuge)
    fitting = _fitting(links, demand)
    for wish in wishes:  # each holds only if it leaves a worker that has room
        fitting = _fitting(list(filter(wish, fitting)), demand) or fitting
    return {link.worker: link for link in fitting}


def ready_canaries(fleet: WorkerRegistry, longest_tokens: int) -> list[WorkerConnection]:
    """Those that can generate so much now. Unlike a stable worker, none is a last resort."""
    heard_s = fleet.heard_since_s
    links = (x for x in fleet.links.values() if x.is_canary and x.worker.role != "prefill")
    return [
        link
        for link in links
        if link.takes_work and link.heard_s > heard_s and link.info.max_model_len >= longest_tokens
    ]


def _fitting(links: list[WorkerConnection], demand: RequestFeatures) -> list[WorkerConnection]:
    """Where another worker generates, a prefill worker needs room for the prompt alone."""
    longest = source = demand.longest_tokens
    if any(x.worker.role != "prefill" and x.worker.max_model_len >= longest for x in links):
        source = demand.prompt_tokens
    return [
        link
        for link in links
        if link.worker.max_model_len >= (source if link.worker.role == "prefill" else longest)
    ]
