"""The undisturbed run, the run under faults, and the verdict."""

import contextlib
import random
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from benchmarks.chaos.cluster import WORKERS, Cluster, disturbed_cluster, undisturbed_cluster
from benchmarks.chaos.faults import KINDS, Fault, schedule
from benchmarks.chaos.model import write_tiny_model
from benchmarks.chaos.requests import TENANTS, mixed_requests
from benchmarks.chaos.saboteur import Saboteur, say
from benchmarks.chaos.traffic import Stream, Traffic
from splitserve.client import AsyncClient
from splitserve.core.errors import SplitserveError

_CLIENTS, _UNDISTURBED_CLIENTS = 32, 48


async def run(model: str | None, seed: int, request_count: int, fault_count: int) -> bool:
    rng = random.Random(seed)
    requests, kinds = mixed_requests(request_count, rng), schedule(fault_count)
    rng.shuffle(kinds)
    verdicts = Counter[str]()

    def judge_at_once(stream: Stream) -> None:
        verdicts[judge(expected.streams[stream.number], stream)] += 1

    with tempfile.TemporaryDirectory() as folder, _one_error():
        model = model or write_tiny_model(Path(folder, "model"))
        say("undisturbed, on one worker")
        async with undisturbed_cluster(model) as cluster:
            expected = Traffic(cluster.routers, rng, _require_an_answer)
            async with expected.running(_UNDISTURBED_CLIENTS):
                expected.send(enumerate(requests))

        say("under faults, on three routers, one prefill worker and two decode workers")
        async with disturbed_cluster(model, Path(folder)) as cluster:
            traffic = Traffic(cluster.routers, rng, judge_at_once)
            saboteur = Saboteur(cluster, traffic, rng)
            async with traffic.running(_CLIENTS):
                await saboteur.run(kinds, requests)
            failed, differed = verdicts["failed"], verdicts["differed"]
            print(f"{len(traffic.streams)} requests: {failed} failed, {differed} differed")
            _report_streams(traffic.streams)
            have_met = report_faults(saboteur.faults)
            await _check_clean(cluster)
    print("the cluster ended clean")
    return have_met and not failed + differed


def judge(expected: Stream, seen: Stream) -> Literal["same", "failed", "differed"]:
    right, answer = expected.outcome, seen.outcome
    path = f"through {[router.name for router in seen.routers]} ({seen.reason})"
    if not (isinstance(answer, dict) and isinstance(right, dict)):
        say(f"{_name(seen)} failed {path}: {answer!r}")
        return "failed"
    if answer == right:
        return "same"
    part = next(key for key in right | answer if right.get(key) != answer.get(key))
    say(f"{_name(seen)} differed {path} in {part}: {answer.get(part)!a}, not {right.get(part)!a}")
    return "differed"


def _require_an_answer(stream: Stream) -> None:
    if isinstance(stream.outcome, Exception):
        raise SplitserveError(f"undisturbed, {_name(stream)} failed: {stream.outcome!r}")


def _report_streams(streams: Sequence[Stream]) -> None:
    resumed = Counter(stream.request.protocol for stream in streams if len(stream.routers) > 1)
    by_protocol = ", ".join(f"{count} {protocol}" for protocol, count in sorted(resumed.items()))
    print(f"{resumed.total()} resumed mid-stream on another router: {by_protocol}")
    lost = sum("resumed after" in stream.reason for stream in streams)
    moved = sum("moved from" in stream.reason for stream in streams)
    print(f"at least {lost} lost a worker, and {moved} left a draining one")
    refused = sum(stream.refusals > 0 for stream in streams)
    print(f"{refused} were refused for load at first, and sent again")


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


@contextlib.contextmanager
def _one_error() -> Iterator[None]:
    try:
        yield
    except ExceptionGroup as errors:
        first: Exception = errors
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        raise first from None
