"""What happened between some readings of one router."""

from collections.abc import Sequence
from statistics import fmean

from splitserve.tools.monitor.reading import Reading, Values, read_latency


def ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0


class WorkerWindow:
    """A worker's state at the end of a window, and what its current process did within it."""

    def __init__(self, worker_id: str, readings: Sequence[Reading]) -> None:
        self.id, self.role = worker_id, readings[-1].roles[worker_id]
        self.now = now = readings[-1].workers[worker_id]
        info = now.info("info")
        self.state, self.pool, self.transport = (
            info.get(label, "") for label in ("state", "pool", "transport")
        )
        self._seen = [
            values
            for reading in readings
            if (values := reading.workers.get(worker_id))
            and values.info("info").get("boot_id") == info.get("boot_id")
        ]
        self.ranks = int(now.info("settings_info").get("tensor_parallel_size") or 1)
        first = self._seen[0]
        self.grown = now.minus(first)
        self.is_cold = len(self._seen) < len(readings) or not first.total("steps_total")
        self.running, self.waiting = self.mean("running_requests"), self.mean("waiting_requests")
        held = [v.total("running_requests") + v.total("waiting_requests") for v in self._seen]
        self.crowd = ratio(sum(n * n for n in held), sum(held))  # as a mean request finds it
        if self.role == "prefill":  # prompts that share a step wait for each other too
            self.waiting = max(self.waiting, fmean(max(n - 1, 0) for n in held))
        self.blocks = now.total("kv_blocks")
        self.slots = now.total("limit", name="max_num_seqs")
        most_in_use = max(values.total("kv_blocks", state="in_use") for values in self._seen)
        self.peak_pool_use = ratio(most_in_use, self.blocks)
        self.most_running = max(values.total("running_requests") for values in self._seen)
        self.least_waiting = min(values.total("waiting_requests") for values in self._seen)

    def mean(self, name: str, /, **labels: str) -> float:
        return fmean(values.total(name, **labels) for values in self._seen)


class Window:
    def __init__(self, readings: Sequence[Reading]) -> None:
        """Readings of a router other than the last one's are left out."""
        readings = [each for each in readings if each.boot_id == readings[-1].boot_id]
        first, last = readings[0], readings[-1]
        self.seconds = last.uptime_s - first.uptime_s
        self.before, self.now = first.router, last.router  # totals since the router started
        self.grown = grown = last.router.minus(first.router)
        self.workers = [WorkerWindow(worker_id, readings) for worker_id in last.workers]
        self.ready = [worker for worker in self.workers if worker.state == "ready"]
        self.prefills = [worker for worker in self.ready if worker.role == "prefill"]
        self.generators = [worker for worker in self.ready if worker.role != "prefill"]
        self.ttft, self.tpot = read_latency(grown, "ttft"), read_latency(grown, "tpot")
        self.output_tokens = grown.total("streamed_tokens_total")
        if not self.tpot.requests:  # streams can outlast the window
            gaps_ms = grown.total("token_gap_seconds_sum") * 1e3
            mean_ms = ratio(gaps_ms, grown.total("token_gap_tokens_total"))
            self.tpot = self.tpot._replace(mean_ms=mean_ms)

    @property
    def is_idle(self) -> bool:
        return not (
            self.output_tokens
            or self.grown.total("refusals_total")
            or any(worker.running or worker.waiting for worker in self.ready)
        )

    @property
    def local_prompt_share(self) -> float:
        """The share of prompt tokens among those that decode and colocated workers computed."""
        prompt_tokens = self.grown.total("local_prompt_tokens_total")
        return ratio(prompt_tokens, prompt_tokens + self.output_tokens)

    def per_s(self, amount: float) -> float:
        return ratio(amount, self.seconds)

    def slo_ms(self, latency: str) -> float | None:
        return self.now.total("slo_seconds", latency=latency) * 1e3 or None


def hit_rate(values: Values, **labels: str) -> float:
    tokens = values.total("prefix_tokens_total", **labels)
    return ratio(tokens - values.total("prefix_tokens_total", tier="miss", **labels), tokens)


def grown_total(workers: Sequence[WorkerWindow], name: str, /, **labels: str) -> float:
    return sum(worker.grown.total(name, **labels) for worker in workers)
