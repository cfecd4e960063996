"""Reads an in-process cluster's metrics while a test loads it."""

import asyncio
import contextlib
import itertools
import time

from splitserve.tools.monitor.reading import parse_reading
from splitserve.tools.monitor.window import Window
from support.clusters import GREEDY, random_prompt
from support.waiting import until

_seeds = itertools.count()


def fresh_prompt(tokens):
    return random_prompt(tokens, f"watched {next(_seeds)}")


def slow_down(target, method, delay_s):
    original = getattr(target, method)

    def slow(*arguments):
        time.sleep(delay_s)
        return original(*arguments)

    setattr(target, method, slow)


def slow_steps(cluster, name, delay_s):
    slow_down(cluster.workers[name].engine._engine.runner, "launch", delay_s)


async def ask(cluster, requests=1, prompt_tokens=20, max_tokens=4, **options):
    """All at once, each with a prompt of its own."""
    options = GREEDY | options | {"max_tokens": max_tokens}
    generate = cluster.front.client.generate
    asked = (generate(fresh_prompt(prompt_tokens), **options) for _ in range(requests))
    return await asyncio.gather(*asked)


async def read(cluster):
    return parse_reading((await cluster.front.http.get("/metrics")).text)


async def settled(cluster):
    """A reading with all that the workers have done."""

    def is_reported():
        return all(
            connection.report.counters.get("steps", 0) == host.engine.counters["steps"]
            and not (connection.report.running or connection.report.waiting)
            for connection in cluster.front.router.registry.connections.values()
            if (host := cluster.workers.get(connection.info.id))
        )

    await cluster.idle()
    await until(is_reported)
    return await read(cluster)


async def watch(cluster, load):
    """The window in which that awaitable ran."""
    readings, task = [await settled(cluster)], asyncio.ensure_future(load)
    while not (await asyncio.wait([task], timeout=0.15))[0]:
        readings.append(await read(cluster))
    task.result()
    return Window([*readings, await settled(cluster)])


@contextlib.asynccontextmanager
async def steady_load(cluster, clients, **options):
    async def client():
        while not ended.is_set():
            await ask(cluster, **options)

    ended = asyncio.Event()
    async with asyncio.TaskGroup() as group:
        for _ in range(clients):
            group.create_task(client())
        yield
        ended.set()
