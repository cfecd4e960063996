"""The undisturbed run, the run under faults, and the verdict."""

import random
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks.chaos.cluster import WORKERS, Cluster, disturbed_cluster, undisturbed_cluster
from benchmarks.chaos.faults import KINDS, Fault, schedule
from benchmarks.chaos.model import write_tiny_model
from benchmarks.chaos.requests import TENANTS, mixed_requests
from benchmarks.chaos.saboteur import Saboteur, say
from benchmarks.chaos.traffic import Stream, Traffic
from splitserve.client import AsyncClient
from splitserve.core.errors import SplitserveError


async def run(model: str | None, seed: int, request_count: int, fault_count: int) -> bool:
    rng = random.Random(seed)
    requests, kinds = mixed_requests(request_count, rng), schedule(fault_count)
    rng.shuffle(kinds)
    with tempfile.TemporaryDirectory() as folder:
        model = model or write_tiny_model(Path(folder, "model"))
        say("undisturbed, on one worker")
        async with undisturbed_cluster(model) as cluster:
            expected = Traffic(cluster.routers, rng)
            async with expected.running():
                expected.send(enumerate(requests))
        for stream in expected.streams:
            if isinstance(stream.outcome, Exception):
                raise SplitserveError(f"undisturbed, {_name(stream)} failed: {stream.outcome!r}")

        say("under faults, on three routers, one prefill worker and two decode workers")
        async with disturbed_cluster(model, Path(folder)) as cluster:
            traffic = Traffic(cluster.routers, rng)
            saboteur = Saboteur(cluster, traffic, rng)
            try:
                async with traffic.running():
                    await saboteur.run(kinds, requests)
            except* SplitserveError as errors:
                raise _first(errors) from None
            is_same = compare(expected.streams, traffic.streams)
            have_met = report_faults(saboteur.faults)
            await _check_clean(cluster)
    print("the cluster ended clean")
    return is_same and have_met


def compare(expected: Sequence[Stream], seen: Sequence[Stream]) -> bool:
    counts, resumed = Counter[str](), Counter[str]()
    for stream in seen:
        right, answer = expected[stream.number].outcome, stream.outcome
        path = f"through {[router.name for router in stream.routers]} ({stream.reason})"
        if not (isinstance(answer, dict) and isinstance(right, dict)):
            counts["failed"] += 1
            print(f"{_name(stream)} failed {path}: {answer!r}")
        elif answer != right:
            counts["differed"] += 1
            part = next(key for key in right | answer if right.get(key) != answer.get(key))
            print(f"{_name(stream)} differed {path} in {part}:")
            print(f"  expected {right.get(part)!a}\n  got      {answer.get(part)!a}")
        resumed[stream.request.protocol] += len(stream.routers) > 1
        counts["lost"] += "resumed after" in stream.reason
        counts["moved"] += "moved from" in stream.reason
        counts["refused"] += stream.refusals > 0
    print(f"{len(seen)} requests: {counts['failed']} failed, {counts['differed']} differed")
    by_protocol = ", ".join(f"{count} {protocol}" for protocol, count in sorted(resumed.items()))
    print(f"{resumed.total()} resumed mid-stream on another router: {by_protocol}")
    print(f"at least {counts['lost']} lost a worker, and {counts['moved']} left a draining one")
    print(f"{counts['refused']} were refused for load at first, and sent again")
    return not counts["failed"] + counts["differed"]


def report_faults(faults: Sequence[Fault]) -> bool:
    print(f"{f'{len(faults)} faults':<24}{'struck':>8}{'met a stream':>14}{'streams met':>13}")
    unmet = []
    for kind in KINDS:
        met = [len(fault.met) for fault in faults if fault.kind is kind]
        print(f"{kind.name:<24}{len(met):>8}{sum(map(bool, met)):>14}{sum(met):>13}")
        unmet += [] if any(met) else [kind.name]
    if unmet:
        print(f"these never met a stream, so the run does not test them: {', '.join(unmet)}")
    return not unmet


async def _check_clean(cluster: Cluster) -> None:
    """No worker holds a block or has crashed, and each router serves the longest request."""
    living = {worker["pid"] for worker in await cluster.until_clean(WORKERS)}
    if crashed := cluster.seen_pids - cluster.harmed_pids - living:
        raise SplitserveError(f"workers that were not killed or drained have ended: pids {crashed}")
    for router in cluster.routers:
        longest = (await cluster.call(router, "/v1/models", key=TENANTS[0]))["data"][0]
        async with AsyncClient(router.address, api_key=TENANTS[0]) as client:
            prompt = [1] * (longest["max_model_len"] - 1)
            await client.generate(prompt, max_tokens=1, timeout_s=60)


def _name(stream: Stream) -> str:
    return f"request {stream.number} ({stream.request.kind}, {stream.request.protocol})"


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
