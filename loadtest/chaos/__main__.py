"""Runs mixed requests on a cluster of its own, under kills, freezes, drains and Redis restarts.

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
from pathlib import Path

import httpx
import uvloop

from splitserve.client import AsyncClient
from splitserve.config import Config
from splitserve.errors import SplitserveError
from splitserve.loadtest.bench.servers import COLOCATED, Server, redis, splitserve
from splitserve.loadtest.chaos.faults import Saboteur, Worker
from splitserve.loadtest.chaos.requests import Request, mixed_requests
from splitserve.logs import configure_logging
from splitserve.outputs import Completion

_FAULTS = ("kill", "freeze", "drain", "Redis restart")
_TENANTS = {name: {"api_keys": [name], "priority": name} for name in ("normal", "low")}
_ADMIN_TOKEN = "chaos"
_WORKERS, _CONCURRENCY, _TIMEOUT_S = 3, 16, 600
_FREEZES_S = (5, 8, 1)  # the last is over before a router minds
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
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        directory = stack.enter_context(contextlib.ExitStack())
        flags += ["--redis-url", directory.enter_context(redis(folder))]
        server = await stack.enter_async_context(splitserve("up", *flags))
        headers = {"authorization": f"Bearer {_ADMIN_TOKEN}"}
        http = httpx.AsyncClient(base_url=server.url, headers=headers, trust_env=False, timeout=60)
        saboteur = Saboteur(await stack.enter_async_context(http))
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
            _say(f"request {index}: {fault}" + f" {victim['id']}" * (fault in _FAULTS[:3]))
            if fault == "kill":
                saboteur.kill(victim)
            elif fault == "freeze":
                freezes.create_task(saboteur.freeze(victim, _FREEZES_S[turn % len(_FREEZES_S)]))
            elif fault == "drain":
                await saboteur.drain(victim, by_signal=bool(turn % 2))
            else:
                directory.close()
                directory.enter_context(redis(folder))

        async with asyncio.TaskGroup() as freezes:
            seen = await _ask_all(server, requests, before)
        print(", ".join(f"{fault}: {struck[fault]}" for fault in _FAULTS))
        is_same = _compare(requests, expected, seen)
        await _check_clean(server, saboteur, http)
    print("the cluster ended clean")
    return is_same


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


async def _check_clean(server: Server, saboteur: Saboteur, http: httpx.AsyncClient) -> None:
    def is_clean(ready: list[Worker]) -> bool:
        held = (w["running"] or w["waiting"] or w["blocks"]["in_use"] for w in ready)
        return len(ready) == _WORKERS and not any(held)

    await saboteur.wait_for(is_clean, "clean")
    key = next(iter(_TENANTS))
    models = await http.get("/v1/models", headers={"authorization": f"Bearer {key}"})
    longest = models.json()["data"][0]["max_model_len"]
    async with AsyncClient(server.grpc_address, api_key=key) as client:
        await client.generate([1] * (longest - 1), max_tokens=1, timeout_s=_TIMEOUT_S)


def _say(text: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {text}", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m splitserve.loadtest.chaos", description=__doc__)
    parser.add_argument("--model", default=Config().model)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=32)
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
