"""Prints the tables of docs/performance.md. Run it from a checkout, on an idle machine."""

import argparse
import contextlib
import sys
from pathlib import Path

import uvloop

from benchmarks.cpu.agents import compare_eviction
from benchmarks.cpu.autoscaling import measure_autoscaler
from benchmarks.cpu.ceilings import measure_ceilings
from benchmarks.cpu.comparison import compare_goodput, compare_int8, compare_speed
from benchmarks.cpu.directory_cost import directory_rows
from benchmarks.cpu.feature_cost import feature_rows
from benchmarks.cpu.footprint import idle_rows, memory_rows
from benchmarks.cpu.handoff_cost import added_ttft_rows, transfer_rows
from benchmarks.cpu.homes import compare_homes
from benchmarks.cpu.large_cluster import measure_large_cluster
from benchmarks.cpu.long_turns import long_turn_rows
from benchmarks.cpu.neighbours import measure_neighbours
from benchmarks.cpu.overload import measure_overload
from benchmarks.cpu.pauses import pause_rows
from benchmarks.cpu.plan_accuracy import compare_with_real_runs
from benchmarks.cpu.plan_speed import plan_speed_rows
from benchmarks.cpu.policies import compare_policies
from benchmarks.cpu.quota_cost import quota_rows
from benchmarks.cpu.reuse import reuse_rows
from benchmarks.cpu.role_change import role_change_rows
from benchmarks.cpu.router_cost import router_rows
from benchmarks.cpu.router_processes import process_rows
from benchmarks.cpu.scheduler_cost import scheduler_rows
from benchmarks.cpu.servers import SPLIT, splitserve
from benchmarks.cpu.speculation_gain import eagle3_rows, speculation_rows
from benchmarks.table import print_figures, print_table
from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.loadtest.targets.connect import open_target
from splitserve.models.checkpoint import fetch_checkpoint
from splitserve.models.spec import load_spec
from splitserve.models.weight_checks import weight_files
from splitserve.telemetry.logs import configure_logging
from splitserve.worker.cores import usable_cores

_PARTS = (
    *("speed", "goodput", "quantisation", "features", "overheads", "cache", "policies"),
    *("directory", "pauses", "overload", "simulation", "planning", "fleet", "homes", "roles"),
    *("autoscaler", "neighbours", "speculation", "eagle3", "agents", "turns", "processes"),
    "router",
)


async def run(given: argparse.Namespace) -> None:
    model = given.model
    peers = dict(given.peer)
    parts = given.only or _PARTS
    for _, url in given.peer + given.int8_peer:
        async with open_target(url):  # fail now rather than minutes in
            pass
    folder = fetch_checkpoint(model, None)
    spec = load_spec(folder)
    block_bytes = 2 * spec.kv_values_per_token * Config().block_size
    if "speed" in parts:
        cores = usable_cores()
        ceilings = {count: measure_ceilings(cores[:count]) for count in sorted({1, len(cores)})}
        print_table(
            "Ceilings",
            ["cores", "read, GB/s", "multiply, GFLOP/s"],
            (
                [str(count), f"{c.bytes_per_s / 1e9:.1f}", f"{c.flops_per_s / 1e9:.0f}"]
                for count, c in ceilings.items()
            ),
        )
        await compare_speed(model, peers, spec, ceilings[len(cores)], rounds=3)
    if "goodput" in parts and peers:
        await compare_goodput(model, peers, given.goodput_requests)
    if "quantisation" in parts:
        await compare_int8(model, dict(given.int8_peer), rounds=3)
    if "features" in parts:
        print_figures("Features", await feature_rows(model))
    if "speculation" in parts:
        print_figures("Speed over plain decoding", await speculation_rows(model, given.large_model))
    if "eagle3" in parts and given.eagle3:
        print_figures("Speed over plain decoding", await eagle3_rows(model, given.eagle3))
    if "overheads" in parts:
        weight_bytes = sum((folder / name).stat().st_size for name in weight_files(folder))
        flags = "--device", "cpu", "--handoff", "always", *SPLIT
        async with splitserve("up", "--model", model, *flags) as split:
            rows = await idle_rows(split) + await added_ttft_rows(split)
            rows += await memory_rows(split, weight_bytes)
        rows += await transfer_rows(block_bytes) + scheduler_rows()
        print_figures("Overheads", rows)
    if "router" in parts:
        print_figures("A router", await router_rows(model))
    if "cache" in parts:
        print_figures("The global cache", await reuse_rows(model, given.mooncake))
    if "agents" in parts:
        await compare_eviction(model, block_bytes)
    if "turns" in parts:
        print_figures("A long conversation", await long_turn_rows(model))
    if "policies" in parts:
        await compare_policies(model, given.goodput_requests)
    if "directory" in parts:
        print_figures("A large fleet", await directory_rows())
    if "pauses" in parts:
        print_figures("Faults", await pause_rows(model))
    if "overload" in parts:
        await measure_overload(model)
        print_figures("Quotas across routers", await quota_rows())
    if "simulation" in parts:
        await compare_with_real_runs(model)
    if "planning" in parts and given.mooncake:
        print_figures("The planner's speed", await plan_speed_rows(given.mooncake))
    if "fleet" in parts:
        await measure_large_cluster(model)
    if "homes" in parts:
        compare_homes()
    if "processes" in parts:
        print_figures("A router of two processes", await process_rows(model))
    if "roles" in parts:
        print_figures("Role changes", await role_change_rows(model))
    if "autoscaler" in parts:
        await measure_autoscaler(model)
    if "neighbours" in parts:
        await measure_neighbours(model)


def main() -> None:
    def peer(text: str) -> tuple[str, str]:
        name, _, url = text.rpartition("=")
        return name or url, url

    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument(
        "--model", default=Config().model, help="16-bit, and the one the peers serve"
    )
    parser.add_argument(
        "--large-model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="--model drafts for it"
    )
    for flag in ("--peer", "--int8-peer"):
        parser.add_argument(flag, type=peer, action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--only", choices=_PARTS, action="append")
    parser.add_argument("--goodput-requests", type=int, default=60, help="the least at each rate")
    parser.add_argument("--mooncake", type=Path, metavar="TRACE", help="its conversation trace")
    parser.add_argument("--eagle3", metavar="HEAD", help="an EAGLE-3 head for --model")
    given = parser.parse_args()
    if "eagle3" in (given.only or ()) and not given.eagle3:
        parser.error("eagle3 needs --eagle3; `python -m benchmarks.eagle3` trains a head")
    if "goodput" in (given.only or ()) and not given.peer:
        parser.error("goodput takes its SLOs from the peers: give at least one --peer")
    if "planning" in (given.only or ()) and not given.mooncake:
        parser.error("planning needs --mooncake")
    configure_logging()
    try:
        with contextlib.suppress(KeyboardInterrupt):
            uvloop.run(run(given))
    except SplitserveError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
