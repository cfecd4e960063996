"""KV blocks that arrive late, or not at all."""

from collections.abc import Iterator

from splitserve.tools.monitor.finding import Finding, Goals, some_of
from splitserve.tools.monitor.precision import smaller_kv
from splitserve.tools.monitor.window import Window, WorkerWindow, grown_total, ratio

_FAILED_SHARE, _MIN_FAILURES = 0.1, 2
_SLOW_MS, _TTFT_SHARE = 50, 0.25
_MIN_PULLS = 3  # the first from a peer also connects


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
