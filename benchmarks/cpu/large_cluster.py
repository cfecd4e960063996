"""Where routers and the directory saturate: simulated traffic, at their measured costs."""

import bisect
import math
from collections import Counter
from dataclasses import asdict
from typing import NamedTuple

from benchmarks.cpu.front_costs import FrontCosts
from benchmarks.table import print_table
from splitserve.backends.checks.synthetic import LLAMA_8B
from splitserve.config import Config
from splitserve.loadtest.load.workload import Load, Workload
from splitserve.tools.planner.cluster import VirtualCluster
from splitserve.tools.planner.deployment import Setting
from splitserve.tools.planner.requests import Sample
from splitserve.tools.planner.roofline import estimate
from splitserve.tools.planner.worker import Process

_WORKERS, _REQUESTS_PER_WORKER_S, _KIND = 1000, 1.5, "8000/300"
_FROM_S, _TO_S = 8, 12  # by the first, batches are full
_REPORTS_PER_S, _PUBLISHES_PER_S = 4, 20  # of a worker; the second is a busy one's
_MOST = 100_000


class Rates(NamedTuple):
    """Rates for each worker and second."""

    requests: float
    prompt_tokens: float
    output_tokens: float
    messages: float  # steps that give tokens
    block_changes: float

    def router_share(self, costs: FrontCosts, workers: int, routers: int) -> float:
        """The share of a core at each router. A step reaches each router with a stream in it."""
        own_ms = self.requests * (costs.request_ms + workers * costs.candidate_ms)
        own_ms += self.prompt_tokens * costs.prompt_token_ms
        own_ms += self.output_tokens * costs.output_token_ms
        told = 1 - math.pow(1 - 1 / routers, self.output_tokens / self.messages)
        heard_ms = self.messages * told * costs.message_ms + _REPORTS_PER_S * costs.report_ms
        return workers * (own_ms / routers + heard_ms) / 1e3

    def redis_share(self, costs: FrontCosts, workers: int) -> float:
        lookups_ms = self.requests * (costs.lookup_ms + workers * costs.lookup_worker_ms)
        changes_ms = self.block_changes * costs.publish_block_ms
        return workers * (lookups_ms + _PUBLISHES_PER_S * costs.publish_ms + changes_ms) / 1e3


def print_saturation(costs: FrontCosts) -> None:
    rates = _simulate()
    print_table("Measured costs", ["", "ms"], ([k, f"{v:.2g}"] for k, v in asdict(costs).items()))
    totals = [f"{_WORKERS * rate:,.0f}" for rate in rates]
    print_table(f"{_WORKERS:,} simulated workers, each second", Rates._fields, [totals])
    counts = range(1, _MOST)

    def routers_for(workers: int) -> str:
        fewest = 1 + bisect.bisect(
            counts, -1.0, key=lambda n: -rates.router_share(costs, workers, n)
        )
        return f"{fewest:,}" if fewest < _MOST else "none suffice"

    rows = [
        [
            f"{workers:,}",
            f"{rates.router_share(costs, workers, 1):.0%}",
            routers_for(workers),
            f"{workers * _REPORTS_PER_S * costs.report_ms / 1e3:.0%}",
            f"{rates.redis_share(costs, workers):.0%}",
        ]
        for workers in (16, 64, 256, _WORKERS)
    ]
    header = "workers", "a lone router", "routers needed", "reports, at each router", "Redis"
    print_table("Shares of one core", header, rows)
    router = bisect.bisect(counts, 1.0, key=lambda workers: rates.router_share(costs, workers, 1))
    redis = bisect.bisect(counts, 1.0, key=lambda workers: rates.redis_share(costs, workers))
    print(f"\nOne router saturates at {router:,} workers, and Redis at {redis:,}.")


def _simulate() -> Rates:
    config = Config(prefill=_WORKERS // 2, decode=_WORKERS // 2)
    load = Load(mix={_KIND: 1}, rate_per_s=_WORKERS * _REQUESTS_PER_WORKER_S, duration_s=_TO_S)
    sample = Sample.of(list(Workload(load).outlines()), config.block_size)
    hardware = estimate("h100", LLAMA_8B, config)
    cluster = VirtualCluster(Setting(config, hardware, sample.block_tokens))
    tallies = list[Counter[str]]()

    def count() -> Process:
        for time_s in (_FROM_S, _TO_S):
            yield cluster.env.timeout(1e3 * time_s - cluster.env.now)
            tallies.append(sum((worker.tally for worker in cluster.deployment.started), Counter()))

    cluster.env.process(count())
    sent = [record for record in cluster.run(sample.requests) if record.sent_s >= _FROM_S]
    heard, prompt_tokens = tallies[1] - tallies[0], sum(r.prompt_tokens or 0 for r in sent)
    changes = heard["block_changes"] * sample.block_tokens / config.block_size
    totals = len(sent), prompt_tokens, heard["output_tokens"], heard["messages"], changes
    return Rates(*(total / _WORKERS / (_TO_S - _FROM_S) for total in totals))
