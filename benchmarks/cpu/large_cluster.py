"""A router in a fleet of 1,000 stand-in workers, and the cores that such a fleet would need."""

import statistics

from benchmarks.cpu import servers
from benchmarks.cpu.directory_cost import redis_cost
from benchmarks.cpu.fleet_cost import (
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    Costs,
    count_served,
    fleet_of,
    measure_costs,
)
from benchmarks.cpu.instant_engine import Pace
from benchmarks.cpu.instant_worker import Arrangement
from benchmarks.table import figure, print_figures, print_table
from splitserve.backends.checks.synthetic import LLAMA_8B
from splitserve.config import Config
from splitserve.loadtest.load.workload import Load, Workload
from splitserve.tools.planner.cluster import VirtualCluster
from splitserve.tools.planner.deployment import Setting
from splitserve.tools.planner.requests import Sample
from splitserve.tools.planner.roofline import estimate

_FEW, _MANY, _ROUTERS, _REQUESTS_PER_S = 16, 1000, 24, 1500
_SIMULATED_WORKERS, _SIMULATED_S = 64, 20


async def measure_large_cluster(model: str) -> None:
    """The router gets one router's part of the requests. The other routers are only acted."""
    pace, among_others = _simulate()
    alone, per_s = Arrangement(is_split=True), _REQUESTS_PER_S / _ROUTERS
    with servers.redis() as redis_url:
        async with fleet_of(model, _FEW, redis_url) as fleet:
            few = await measure_costs(fleet, alone, pace, per_s)
        async with fleet_of(model, _MANY, redis_url) as fleet:
            connected, served, requests = await count_served(fleet)
            print(f"\nOf {_MANY:,} workers, {connected:,} were connected to one router,", end=" ")
            print(f"and {served:,} served some of its {requests:,} requests.", flush=True)
            many = await measure_costs(fleet, alone, pace, per_s)
            shared = await measure_costs(fleet, among_others, pace, per_s)
    fleets = {
        f"{_FEW} workers": few,
        f"{_MANY:,} workers": many,
        f"{_MANY:,} workers, as one of {_ROUTERS} routers": shared,
    }
    _print_costs(fleets, few, pace, per_s)
    redis = await redis_cost(_MANY)
    cores = _REQUESTS_PER_S / 1e3
    rows = [
        figure("routers, for prompts as token ids", cores * shared.long_ms, "", 1),
        figure("routers, for prompts as text", cores * (shared.long_ms + shared.text_ms), "", 1),
        figure("Redis", cores * redis.request_ms + _MANY * redis.idle_worker_ms / 1e3, ""),
    ]
    title = f"Cores for {_MANY:,} workers at {_REQUESTS_PER_S:,} requests/s"
    print_figures(f"{title}, estimated from those costs", rows)


def _print_costs(fleets: dict[str, Costs], few: Costs, pace: Pace, per_s: float) -> None:
    long = f"{PROMPT_TOKENS:,} in, {OUTPUT_TOKENS} out"
    header = "fleet", "idle", "32 in, 1 out", long, "tokens a chunk", "more for text"
    rows = [
        [
            name,
            f"{costs.idle_share:.1%} of a core",
            f"{costs.short_ms:.2f} ms ({costs.short_ms / few.short_ms:.2f}x)",
            f"{costs.long_ms:.1f} ms ({costs.long_ms / few.long_ms:.2f}x)",
            f"{costs.chunk_tokens:.1f}",
            f"{costs.text_ms:.1f} ms",
        ]
        for name, costs in fleets.items()
    ]
    print_table("A router's CPU for a request over HTTP, with its idle cost", header, rows)
    print(f"\nThe long requests came at {per_s:.1f}/s, with a simulated H100's", end=" ")
    print(f"TTFT of {pace.first_s * 1e3:.0f} ms and TPOT of {pace.step_s * 1e3:.1f} ms.")


def _simulate() -> tuple[Pace, Arrangement]:
    """How fast GPU workers would answer at this load, and what the other routers put on them."""
    half, per_worker_s = _SIMULATED_WORKERS // 2, _REQUESTS_PER_S / _MANY
    config = Config(prefill=half, decode=half)
    mix = {f"{PROMPT_TOKENS}/{OUTPUT_TOKENS}": 1.0}
    load = Load(mix=mix, rate_per_s=_SIMULATED_WORKERS * per_worker_s, duration_s=_SIMULATED_S)
    sample = Sample.of(list(Workload(load).outlines()), config.block_size)
    hardware = estimate("h100", LLAMA_8B, config)
    cluster = VirtualCluster(Setting(config, hardware, sample.block_tokens))
    steady = [record for record in cluster.run(sample.requests) if record.sent_s > _SIMULATED_S / 3]
    first_s = statistics.median(record.ttft_ms or 0 for record in steady) / 1e3
    step_s = statistics.median(record.tpot_ms or 0 for record in steady) / 1e3
    others_per_s = 2 * per_worker_s * (_ROUTERS - 1) / _ROUTERS  # on each worker of a role
    prefill_s = cluster.placer.traffic.prefill_ms / len(sample.requests) / 1e3
    streams = others_per_s * (first_s + OUTPUT_TOKENS * step_s)
    return Pace(first_s, step_s), Arrangement(True, _ROUTERS - 1, streams, others_per_s * prefill_s)
