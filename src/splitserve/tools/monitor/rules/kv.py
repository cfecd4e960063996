"""KV pools that are too small, prefixes that are no longer found, and slow or failed transfers."""

import math
from collections.abc import Iterator

from splitserve.tools.monitor.finding import Finding, Goals, some_of
from splitserve.tools.monitor.sides import relief, smaller_kv
from splitserve.tools.monitor.window import Window, WorkerWindow, grown_total, hit_rate, ratio

_PREEMPTED_SHARE = 0.02  # of the requests that began
_MIN_REQUESTS = 10  # both in the window and before it
_MIN_FALL, _SIGMAS = 0.2, 3
_QUICK_TURNOVER_S = 300
_TOKENS = "prefix_tokens_total"
_FAILED_SHARE, _MIN_FAILURES = 0.1, 2
_SLOW_MS, _TTFT_SHARE = 50, 0.25
_MIN_PULLS = 3  # the first from a peer also connects


def full_pool(window: Window, goals: Goals) -> Iterator[Finding]:
    workers = [worker for worker in window.ready if worker.grown.total("preemptions_total")]
    count = grown_total(workers, "preemptions_total")
    if count <= _PREEMPTED_SHARE * window.ttft.requests:
        return
    worst = max(workers, key=lambda worker: worker.grown.total("preemptions_total"))
    side = "prefill" if worst.role == "prefill" else "decode"
    yield Finding(
        "full_pool",
        "preemption",
        "A KV pool is full: streams outgrow it, and are preempted and computed again",
        [
            f"{count:,.0f} preemptions on {some_of(worker.id for worker in workers)}, while "
            f"{window.ttft.requests:,.0f} requests began",
            f"{worst.id} was seen with {worst.peak_pool_use:.0%} of its {worst.blocks:,.0f} blocks "
            f"in use, and {worst.most_running:,.0f} requests running",
        ],
        "Raise --kv-blocks (or if that is unset, --gpu-memory-utilization or "
        f"--cpu-memory-utilization), lower --max-num-seqs, or {relief(window, side, goals.url)}. "
        f"With --kv-offloading-size, a preempted stream reloads its blocks.{smaller_kv(workers)}",
    )


def hit_rate_fell(window: Window, goals: Goals) -> Iterator[Finding]:
    before, grown = window.before, window.grown
    requests = min(values.total("queue_seconds_count") for values in (before, grown))
    was, rate = hit_rate(before), hit_rate(grown)
    if requests < _MIN_REQUESTS:
        return
    if was - rate < max(_MIN_FALL, _SIGMAS * math.sqrt(was * (1 - was) / requests)):
        return
    cold = [worker for worker in window.ready if worker.is_cold]
    computed = grown_total(window.ready, "step_tokens_total")
    turnover_s = _turnover_s(window)
    if newcomer := _new_traffic(window):
        label, value, share = newcomer
        cause, text = "new_traffic", f"requests with {label} {value!r} miss the cache"
        fact = f"they have {share:.0%} of the misses, and were rare before"
        step = "If it lasts, run `splitserve audit` on a sample of their prompts."
    elif grown_total(cold, "step_tokens_total") > _MIN_FALL * computed:
        cause, text = "cold_workers", "new workers have empty caches"
        fact = f"{some_of(worker.id for worker in cold)} began work in this window"
        step = "It returns as they fill. With --kv-disk-path, prefixes survive a restart."
    elif turnover_s < _QUICK_TURNOVER_S:
        cause, text = "eviction", "prefixes are evicted before they are used again"
        fact = f"the pools have no free blocks, and new tokens replace them in {turnover_s:,.0f} s"
        step = (
            "Keep more with --kv-offloading-size, --kv-disk-path or --kv-blocks. If that does not "
            "help, the prompts have changed: run `splitserve audit` on a sample."
        ) + smaller_kv(window.ready)
    else:
        cause, text = "prompts_changed", "prompts no longer begin alike"
        fact = "the pools have room to keep prefixes"
        step = (
            "Run `splitserve audit` on a sample, to find a timestamp or an id near their start. "
            f"If there is none, `splitserve doctor --url {goals.url}` checks Redis."
        )
    fall = f"the hit rate is {rate:.0%}, and was {was:.0%} since the router started"
    yield Finding("hit_rate_fell", cause, f"The hit rate fell: {text}", [fall, fact], step)


def _new_traffic(window: Window) -> tuple[str, str, float] | None:
    """A label's value that has most of the misses, and under half that share of earlier tokens."""
    for label in ("prompt_version", "tenant", "shape"):
        misses = window.grown.by(_TOKENS, label, tier="miss")
        value = max(misses, key=misses.__getitem__)
        share = ratio(misses[value], sum(misses.values()))
        earlier = window.before.by(_TOKENS, label)
        if share > 0.5 and ratio(earlier.get(value, 0), sum(earlier.values())) < share / 2:
            return label, value, share
    return None


def _turnover_s(window: Window) -> float:
    """How long new tokens take to replace the full pools, if those did most of the work."""
    full = [w for w in window.ready if w.now.total("kv_blocks", state="free") < 0.1 * w.blocks]
    tokens = grown_total(full, "step_tokens_total")
    if tokens <= grown_total(window.ready, "step_tokens_total") / 2:
        return math.inf
    held = sum(w.blocks * int(w.now.info("fingerprint_info")["block_size"]) for w in full)
    return held / window.per_s(tokens)


def slow_transfers(window: Window, goals: Goals) -> Iterator[Finding]:
    workers = window.ready
    pulls = grown_total(workers, "transfers_total")
    failures = grown_total(workers, "transfer_failures_total")
    parts = window.grown.by("ttft_part_seconds_total", "part")
    share = ratio(parts.get("transfer", 0), sum(parts.values()))
    slow = [worker for worker in workers if _pull_ms(worker) >= _SLOW_MS]
    degraded = [w.id for w in workers if w.now.total("transport_degraded") and _pull_ms(w)]
    step = f"Run `splitserve doctor --url {goals.url}` for each pair's transport and bandwidth."
    if failures >= max(_MIN_FAILURES, _FAILED_SHARE * (pulls + failures)):
        names = some_of(w.id for w in workers if w.grown.total("transfer_failures_total"))
        cause, text = "failures", "they fail, and the prompts are computed again"
        evidence = [f"{failures:,.0f} of {pulls + failures:,.0f} failed, on {names}"]
        step += " Those workers' logs give each reason; a time-out is --peer-timeout-s."
    elif degraded:
        cause, text = "tcp", "they have fallen from RDMA to TCP"
        evidence = [f"RDMA devices are present on {some_of(degraded)}, but reads used TCP"]
        step += " --require-rdma ends a worker when this happens."
    elif grown_total(slow, "transfers_total") >= _MIN_PULLS and share >= _TTFT_SHARE:
        cause, text = "bandwidth", "reading blocks holds up first tokens"
        seconds = grown_total(slow, "transfer_seconds_total")
        evidence = [
            f"transfers take {share:.0%} of TTFT",
            f"a pull takes up to {max(map(_pull_ms, slow)):,.0f} ms on "
            f"{some_of(worker.id for worker in slow)}, at "
            f"{grown_total(slow, 'transfer_bytes_total') / seconds / 1e6:,.1f} MB/s over "
            f"{some_of({worker.transport for worker in slow})}",
        ]
        if any(worker.transport.startswith("grpc") for worker in slow):
            step += " Set --transport ucx."
        step += " With --handoff auto, the router avoids hand-offs that do not pay."
        step += smaller_kv(slow)
    else:
        return
    yield Finding("slow_transfers", cause, f"Transfers are slow: {text}", evidence, step)


def _pull_ms(worker: WorkerWindow) -> float:
    grown = worker.grown
    return ratio(grown.total("transfer_seconds_total") * 1e3, grown.total("transfers_total"))
