"""Runs one load on two servers, in alternating rounds."""

import secrets
from collections.abc import Callable, Iterable

from splitserve.loadtest.driver import Pacing, Watch, drive
from splitserve.loadtest.load.outline import token_ids
from splitserve.loadtest.plan import PlannedRequest
from splitserve.loadtest.record import Record
from splitserve.loadtest.targets.target import Target

_PROBE_TOKENS = 300  # over a block of any usual size
_CHANCE_HIT_TOKENS = 4


async def alternate(
    a: Target,
    b: Target,
    workload: Callable[[str], Iterable[PlannedRequest]],
    rounds: int,
    pacing: Pacing,
    watch: Watch,
) -> list[tuple[list[Record], list[Record]]]:
    """Whole rounds only, in the order AB, BA, AB. `workload` makes its prompts from a salt."""
    shared = await _may_share_a_cache(a, b, pacing, watch)
    finished: list[tuple[list[Record], list[Record]]] = []
    for number in range(1, rounds + 1):
        salt, records = secrets.token_hex(8), {}
        for side, target in [("A", a), ("B", b)][:: 1 if number % 2 else -1]:
            watch.on_start(f"{side}, round {number} of {rounds}")
            requests = workload(salt + side if shared else salt)
            records[side] = await drive(target, requests, pacing, watch)
            if watch.stop.is_set():
                return finished
        finished.append((records["A"], records["B"]))
    return finished


async def _may_share_a_cache(a: Target, b: Target, pacing: Pacing, watch: Watch) -> bool:
    """Two URLs can lead to one cluster, where the same prompts would favour the second to run."""
    workers_a, workers_b = ({(w["id"], w["pid"]) for w in t.info.workers} for t in (a, b))
    if a.info.url == b.info.url or workers_a & workers_b:
        return True
    tokens = min(_PROBE_TOKENS, *((t.info.max_model_len or _PROBE_TOKENS) - 1 for t in (a, b)))
    probe = [PlannedRequest(0, token_ids(secrets.token_hex(8), tokens), 1)]
    quiet = Watch(watch.stop)
    records = [record for t in (a, b) for record in await drive(t, probe, pacing, quiet)]
    return any(r.error or (r.cached_tokens or 0) > _CHANCE_HIT_TOKENS for r in records)
