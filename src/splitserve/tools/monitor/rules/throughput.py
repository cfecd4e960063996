"""Work that does not reach the devices, although nothing queues for them."""

from collections.abc import Iterator

from splitserve.tools.monitor.finding import Finding, Goals, some_of
from splitserve.tools.monitor.reading import MISSED_SHARE
from splitserve.tools.monitor.sides import bottleneck, has_queues
from splitserve.tools.monitor.window import Window, WorkerWindow

_BUSY_ROUTER = 0.9  # of a core
_HOST_SHARE = 0.5  # of the window
_LIMITS = {
    "rate": "the tenant's tokens_per_s in --tenants",
    "concurrency": "the tenant's max_requests in --tenants",
    "queue": "--max-queued-requests",
}


def low_throughput(window: Window, goals: Goals) -> Iterator[Finding]:
    """Light traffic is no fault, so it counts only against a rate that was asked for."""
    if has_queues(window) or not window.ready:
        return
    rate = window.per_s(window.output_tokens)
    grown = window.grown
    refused = {cause: grown.total("refusals_total", cause=cause) for cause in _LIMITS}
    limit = max(refused, key=refused.__getitem__)
    router_share = window.per_s(grown.most("event_loop_seconds_total"))
    host_bound = [w for w in window.ready if window.per_s(_host_seconds(w)) >= _HOST_SHARE]
    if refused[limit] > MISSED_SHARE * (refused[limit] + window.ttft.requests):
        tenants = [t for t, n in grown.by("refusals_total", "tenant", cause=limit).items() if n]
        cause, text = "quota", "the router turns requests away"
        fact = f"{refused[limit]:,.0f} requests of {some_of(tenants)} were refused for {limit}"
        step = f"Raise {_LIMITS[limit]}, unless that limit is meant."
    elif router_share >= _BUSY_ROUTER:
        cause, text = "router", "the router is saturated"
        fact = f"its busiest process uses {router_share:.0%} of a core"
        step = (
            "Raise --api-server-count or start another `splitserve router`. A connection stays "
            "with one process, so clients need several."
        )
    elif host_bound:
        share = window.per_s(max(map(_host_seconds, host_bound)))
        cause, text = "step_overhead", "workers spend their time around the model, not in it"
        names = some_of(worker.id for worker in host_bound)
        fact = f"preparing and finishing steps takes up to {share:.0%} of the time on {names}"
        step = (
            "Give those workers faster or unshared cores. Grammars, penalties and logprobs add to "
            "this work; --pools can keep structured requests apart."
        )
    elif goals.tokens_per_s and rate < goals.tokens_per_s and not bottleneck(window):
        cause, text = "few_requests", "clients send too few requests at once"
        fact = f"{goals.tokens_per_s:,g} tokens a second were expected"
        step = (
            "Raise the clients' concurrency, and look for a connection limit on the way. "
            f"`splitserve loadtest {goals.url}` shows what the cluster can do."
        )
    else:
        return
    summary = f"Throughput is low with empty queues: {text}"
    yield Finding("low_throughput", cause, summary, [describe_use(window), fact], step)


def describe_use(window: Window) -> str:
    workers = window.generators or window.ready
    return (
        f"{window.per_s(window.output_tokens):,.0f} output tokens a second, from "
        f"{sum(w.running for w in workers):,.1f} of {sum(w.slots for w in workers):,.0f} seats"
    )


def _host_seconds(worker: WorkerWindow) -> float:
    """CPU time around the model's steps, or 0 if the model takes longer and so hides it."""
    phases = worker.grown.by("step_seconds_total", "phase")
    host_s = sum(phases.get(phase, 0) for phase in ("prepare", "update", "send"))
    return host_s if host_s > phases.get("forward", 0) + phases.get("sample", 0) else 0
