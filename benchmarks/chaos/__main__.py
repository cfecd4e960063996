"""Runs mixed requests on a cluster of its own, under kills, freezes, drains and network cuts.

It fails unless each gets the answer of one undisturbed float32 worker, and the cluster ends clean.
"""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.chaos.faults import Saboteur, Worker, frozen
from benchmarks.chaos.network import Network, proxied_cluster
from benchmarks.chaos.requests import Request, mixed_requests
from benchmarks.cpu.servers import COLOCATED, Server, call, http_session, redis, splitserve
from splitserve.client import AsyncClient
from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.core.outputs import Completion
from splitserve.telemetry.logs import configure_logging

_CUTS = ("router cut", "worker cut", "peer cut", "Redis cut", "controller cut")
_FAULTS = ("kill", "freeze", "drain", "Redis restart", *_CUTS)
_AIMED = ("kill", "freeze", "drain", "worker cut")  # at one worker
_TENANTS = {name: {"api_keys": [name], "priority": name} for name in ("normal", "low")}
_ADMIN_TOKEN = "chaos"
_WORKERS, _CONCURRENCY, _TIMEOUT_S = 3, 16, 600
# Taken in turn. The last of each is over before the timeout that the others outlast.
_DURATIONS_S = dict.fromkeys(("freeze", *_CUTS), (5, 8, 1)) | {"peer cut": (12, 3)}
Outcome = Completion | Exception


async def run(given: argparse.Namespace) -> bool:
    rng = random.Random(given.seed)
    requests = mixed_requests(given.requests, len(_TENANTS), rng)
    flags = ["--model", given.model, "--device", "cpu", "--dtype", "float32"]
    flags += ["--tenants", json.dumps(_TENANTS), "--admin-token", _ADMIN_TOKEN]
    _say("undisturbed, on one worker")
    async with splitserve("up", *flags, *COLOCATED) as server:
        expected = await _ask_all(server, requests, lambda _: asyncio.sleep(0))

    _say("under faults, on one prefill and two decode workers")
    flags += ["--decode", str(_WORKERS - 1), "--kv-blocks", "96", "--spec-method", "ngram"]
    flags += ["--handoff", "always"]  # or a cut between workers might meet no hand-off
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        directory = stack.enter_context(contextlib.ExitStack())
        redis_socket = Path(directory.enter_context(redis(folder)).removeprefix("unix://"))
        server, network = await stack.enter_async_context(proxied_cluster(flags, redis_socket))
        http = await stack.enter_async_context(http_session(server.url))
        saboteur = Saboteur(http, _ADMIN_TOKEN)
        faults = [_FAULTS[i % len(_FAULTS)] for i in range(given.faults)]
        rng.shuffle(faults)
        share, struck = given.requests // given.faults, Counter[str]()

        async def before(index: int) -> None:
            """It waits for workers early in a fault's share of the requests, and strikes late."""
            number, place = divmod(index, share)
            if number >= len(faults) or place not in (0, share - 1):
                return
            ready = await saboteur.wait_for(lambda ready: len(ready) > 1, "left a spare worker")
            if place < share - 1:
                return
            fault, turn = faults[number], struck[faults[number]]
            victim = rng.choice([worker for worker in ready if worker["running"]] or ready)
            struck[fault] += 1
            victims = [victim] if fault in _AIMED else []
            _say(" ".join([f"request {index}: {fault}", *(each["id"] for each in victims)]))
            if fault == "kill":
                saboteur.kill(victim)
            elif fault == "drain":
                await saboteur.drain(victim, by_signal=bool(turn % 2))
            elif fault == "Redis restart":
                directory.close()
                directory.enter_context(redis(folder))
            else:
                harm = _lasting_harm(fault, bool(turn % 2), victim, network, server.process.pid)
                if fault == "router cut":
                    victims = ready
                duration_s = _DURATIONS_S[fault][turn % len(_DURATIONS_S[fault])]
                lasting.create_task(saboteur.sustain(harm, duration_s, victims))

        async with asyncio.TaskGroup() as lasting:
            seen = await _ask_all(server, requests, before)
        print(", ".join(f"{fault}: {struck[fault]}" for fault in _FAULTS))
        cuts = (f"{count} to {part}" for part, count in network.cut_connections.items())
        print(f"connections held or reset: {', '.join(cuts)}")
        is_same = _compare(requests, expected, seen)
        await _check_clean(server, saboteur, http)
    print("the cluster ended clean")
    return is_same


def _lasting_harm(
    fault: str, by_reset: bool, victim: Worker, network: Network, router_pid: int
) -> AbstractContextManager[None]:
    if fault == "freeze":
        return frozen(victim)
    if fault == "router cut":
        return network.cut_from_workers(router_pid)
    if fault == "worker cut":
        return network.isolate(victim["id"], victim["pid"], by_reset)
    if fault == "peer cut":
        return network.cut_between_workers(router_pid)
    if fault == "Redis cut":
        return network.redis.resetting() if by_reset else network.redis.holding()
    return network.controller.resetting()  # it is mostly silent, so a hold might pass unseen


async def _ask_all(
    server: Server, requests: list[Request], before: Callable[[int], Awaitable[None]]
) -> list[Outcome]:
    slots = asyncio.Semaphore(_CONCURRENCY)

    async def ask(request: Request) -> Outcome:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                return await clients[request.tenant].generate(request.prompt, **request.sampling)
        except (SplitserveError, TimeoutError) as error:
            return error
        finally:
            slots.release()

    async with contextlib.AsyncExitStack() as stack:
        opened = (AsyncClient(server.grpc_address, api_key=key) for key in _TENANTS)
        clients, tasks = [await stack.enter_async_context(client) for client in opened], []
        for index, request in enumerate(requests):
            await slots.acquire()
            await before(index)
            tasks.append(asyncio.create_task(ask(request)))
        return await asyncio.gather(*tasks)


def _compare(requests: list[Request], expected: list[Outcome], seen: list[Outcome]) -> bool:
    counts = Counter[str]()
    for index, (request, right, reply) in enumerate(zip(requests, expected, seen, strict=True)):
        if isinstance(right, Exception) or isinstance(reply, Exception):
            counts["failed"] += 1
            error = right if isinstance(right, Exception) else reply
            print(f"request {index} ({request.kind}) failed: {error!r}")
            continue
        if reply.choices != right.choices:
            counts["differed"] += 1
            print(f"request {index} ({request.kind}) differed: {reply.route.reason}")
        counts["resumed"] += "resumed after" in reply.route.reason
        counts["moved"] += "moved from" in reply.route.reason
    figures = (f"{counts[name]} {name}" for name in ("failed", "differed", "resumed", "moved"))
    print(f"{len(requests)} requests: {', '.join(figures)}")
    return not counts["failed"] + counts["differed"]


async def _check_clean(server: Server, saboteur: Saboteur, http: aiohttp.ClientSession) -> None:
    def is_clean(ready: list[Worker]) -> bool:
        held = (w["running"] or w["waiting"] or w["blocks"]["in_use"] for w in ready)
        return len(ready) == _WORKERS and not any(held)

    await saboteur.wait_for(is_clean, "clean")
    key = next(iter(_TENANTS))
    models = await call(http, "/v1/models", key=key)
    longest = models["data"][0]["max_model_len"]
    async with AsyncClient(server.grpc_address, api_key=key) as client:
        await client.generate([1] * (longest - 1), max_tokens=1, timeout_s=_TIMEOUT_S)


def _say(text: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {text}", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--model", default=Config().model)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=45)
    given = parser.parse_args()
    if not 1 <= given.faults <= given.requests // 2:
        parser.error("--faults must be from 1 to half of --requests")
    configure_logging()
    try:
        sys.exit(0 if uvloop.run(run(given)) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except SplitserveError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
