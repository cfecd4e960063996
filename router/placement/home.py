"""Which workers of a large fleet a router sends most of its requests to: its home.

A router that spread its streams over all workers would pay for a message with each token, and
would need news of every worker's load. Each worker ranks its routers at random, and a router's
home is the workers that rank it highest. So homes cover the fleet evenly, and no router need know
another. They overlap, so load can flow from one to the next.
"""

import math
from collections.abc import Collection

from splitserve.router.placement.facts import Worker
from splitserve.router.placement.shortlist import SMALL_GROUP, grouped

_OVERLAP = 3  # homes that a worker is in, if routers are equally busy
_PRIOR_STREAMS, _PRIOR_PROMPT_SHARE = 8, 0.5  # added to each router's, so idle ones count as equal
_SLACK = 1.25  # a breadth changes only by more than this factor, since workers must be told


def next_breadth(workers: Collection[Worker], routers: int, breadth: float, now_ms: float) -> float:
    """The part of the fleet that this router's share of the load calls for."""
    streams = prompts = other_streams = other_prompts = 0.0
    for worker in workers:
        account = worker.account
        streams += account.streams
        prompts += account.prompt_share(now_ms)
        if others := account.others:
            other_streams += others.streams
            other_prompts += others.prompt_share
    share = max(
        (streams + _PRIOR_STREAMS) / (streams + other_streams + routers * _PRIOR_STREAMS),
        (prompts + _PRIOR_PROMPT_SHARE) / (prompts + other_prompts + routers * _PRIOR_PROMPT_SHARE),
    )
    wanted = min(_OVERLAP * share, 1)
    return breadth if wanted < 1 and breadth / _SLACK < wanted < breadth * _SLACK else wanted


def mark_home(workers: Collection[Worker], breadth: float) -> bool:
    """Sets each account's `is_home`, and tells whether any has changed."""
    has_changed = False
    for group in grouped(workers):
        size = max(math.ceil(breadth * len(group)), SMALL_GROUP)
        for place, worker in enumerate(sorted(group, key=lambda worker: worker.account.rank)):
            has_changed |= worker.account.is_home != (place < size)
            worker.account.is_home = place < size
    return has_changed
