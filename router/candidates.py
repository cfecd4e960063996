"""Which workers a request may be placed on."""

import time
from typing import NamedTuple

from splitserve.router.fleet import Fleet
from splitserve.router.link import Link
from splitserve.router.placement.facts import Demand, Worker

_QUIET_SHARE = 1 / 3  # of the liveness timeout: a worker that is silent so long is probably lost


class Bounds(NamedTuple):
    revision: tuple[str, ...] | None = None
    refuge: str = ""  # a boot id: while that worker can serve, no other is used
    may_hand_off: bool = True


def candidates(fleet: Fleet, demand: Demand, bounds: Bounds) -> dict[Worker, Link]:
    links = [x for x in fleet.links.values() if x.alive and bounds.revision in (None, x.revision)]
    heard_s = time.monotonic() - _QUIET_SHARE * fleet.timeout_s
    links = [link for link in links if link.takes_work and link.heard_s > heard_s] or links
    if bounds.refuge:
        links = [link for link in links if link.info.boot_id == bounds.refuge] or links
    # Where another worker generates, a prefill worker needs room for the prompt alone.
    longest = source = demand.longest_tokens
    if any(x.worker.role != "prefill" and x.worker.max_model_len >= longest for x in links):
        source = demand.prompt_tokens
    return {
        link.worker: link
        for link in links
        if link.worker.max_model_len >= (source if link.worker.role == "prefill" else longest)
    }
