"""The autoscaler on swinging traffic: simulated against every fixed split, and once for real."""

import asyncio
import multiprocessing
import time

from benchmarks.cpu.plan_accuracy import profiler_of
from benchmarks.cpu.servers import call, http_session, splitserve
from benchmarks.cpu.swings import Swings, reversals
from benchmarks.table import print_table
from splitserve.backends.checks.synthetic import LLAMA_8B
from splitserve.config import Config
from splitserve.loadtest.driver import drive
from splitserve.loadtest.targets.connect import open_target
from splitserve.tools.planner.goodput import Setup
from splitserve.tools.planner.hardware import Hardware
from splitserve.tools.planner.roofline import estimate

_WORKERS, _PHASE_S, _PHASES = 8, 240, 4
_GPU_KINDS, _CPU_KINDS = ("8000/50", "500/2000"), ("512/12", "16/128")


async def measure_autoscaler(model: str) -> None:
    cpu = (await _real_run(model)).model_copy(update={"contention": 0})
    cases = {"1 CPU core, measured": (_cpu_slos(cpu), cpu, _CPU_KINDS)}
    for handoff in ("auto", "always"):
        config = Config(ttft_slo_ms=4000, tpot_slo_ms=16, handoff=handoff)
        gpu = estimate("a100", LLAMA_8B, config)
        cases[f"A100, roofline, hand-off `{handoff}`"] = config, gpu, _GPU_KINDS
    header = ["worker", "SLOs, ms", "offered", "autoscaled", "best fixed split", "gain"]
    header += ["colocated", "moves", "reversals"]
    rows = ([name, *_against_fixed_splits(*case)] for name, case in cases.items())
    print_table("Simulated goodput, requests/s", header, rows)


def _cpu_slos(hardware: Hardware) -> Config:
    cost = hardware.step.cost()
    ttft_ms, tpot_ms = round(4 * cost.prompt_ms(0, 512, 512)), round(3 * cost.predict_ms(1, 0))
    return Config(ttft_slo_ms=ttft_ms, tpot_slo_ms=tpot_ms)


def _against_fixed_splits(config: Config, hardware: Hardware, kinds: tuple[str, str]) -> list[str]:
    swings = Swings(
        config=config,
        hardware=hardware,
        workers=_WORKERS,
        kinds=kinds,
        phase_s=_PHASE_S,
        phases=_PHASES,
    )
    even, splits = (
        Setup(_WORKERS // 2, _WORKERS // 2),
        [Setup(n, _WORKERS - n) for n in range(1, _WORKERS)],
    )
    tasks = [(even, True), (Setup(colocated=_WORKERS), False), *((s, False) for s in splits)]
    with multiprocessing.get_context("spawn").Pool() as pool:
        (scaled, moves), (colocated, _), *fixed = pool.starmap(swings.simulate, tasks, 1)
    best, split = max(zip((goodput for goodput, _ in fixed), splits, strict=True))
    return [
        f"{config.ttft_slo_ms:,.0f} and {config.tpot_slo_ms:.0f}",
        f"{len(swings.outlines()) / swings.duration_s:.2f}",
        f"{scaled:.2f}",
        f"{best:.2f} ({split.prefill} + {split.decode})",
        f"{scaled / best:.2f}x",
        f"{colocated:.2f}",
        str(len(moves)),
        str(reversals(moves, _PHASE_S, even)),
    ]


async def _real_run(model: str) -> Hardware:
    """Three workers, since each side keeps one. Gives the costs of a worker with its own core."""
    flags = ["--model", model, "--device", "cpu"]
    async with splitserve("up", *flags) as server, open_target(server.url) as target:
        hardware = await profiler_of(server, target).measure(60)
    config, first = _cpu_slos(hardware), Setup(1, 2)
    swings = Swings(
        config=config,
        hardware=hardware,
        workers=3,
        kinds=_CPU_KINDS,
        phase_s=60,
        phases=2,
        load=0.6,
    )
    flags += [f"--ttft-slo-ms={config.ttft_slo_ms}", f"--tpot-slo-ms={config.tpot_slo_ms}"]
    rows, seen = [], None
    async with (
        splitserve("up", *flags, "--prefill=1", "--decode=2", "--autoscale") as server,
        open_target(server.url) as target,
        http_session(server.url) as http,
    ):
        began_s = time.time()
        load = asyncio.create_task(drive(target, [o.fill("swings") for o in swings.outlines()]))
        while not (await asyncio.wait([load], timeout=1))[0]:
            move = (await call(http, "/admin/status"))["scaling"]["last_move"]
            if move != seen:
                seen = move
                split = f"{move['prefill']} + {move['decode']}"
                rows.append(["real", f"{move['unix_s'] - began_s:.0f}", split, move["reason"]])
        errors = [record.error for record in load.result() if record.error]
    for time_s, (split_to, reason) in swings.simulate(first, autoscale=True)[1]:
        rows.append(["simulated", f"{time_s:.0f}", "{} + {}".format(*split_to), reason])
    print_table("The autoscaler's moves, from 1 + 2", ["run", "at, s", "to", "reason"], rows)
    refused = sum("SLO" in error for error in errors)
    failed = len(errors) - refused
    print(f"\nOf {len(load.result())} requests, {refused} were refused, and {failed} failed.")
    return hardware
