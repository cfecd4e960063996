"""The processes of a run, each on its machine, and what the routers know of the workers."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import psutil

from benchmarks.chaos.namespaces import Machine, new_machine
from benchmarks.chaos.requests import TENANTS
from splitserve.config import Config
from splitserve.control.children import child
from splitserve.core.errors import SplitserveError
from splitserve.rpc.channels import Channels
from splitserve.rpc.network import split_address
from splitserve.v1.controller_pb2 import WatchRequest
from splitserve.v1.controller_pb2_grpc import ControllerStub

Worker = dict[str, Any]  # an entry in a router's status
Found = TypeVar("Found")
ROUTERS, WORKERS, CONTROLLER_PORT = 3, 3, 7000
_WORKER_PORT, _RAY_PORT, _GRPC_PORT, _HTTP_PORT = 7001, 7002, 7003, 7004
_SPLITSERVE = [sys.executable, "-m", "splitserve"]
# A worker has a thread for each core that it starts on, and here they would wait for each other.
_CORES = os.sched_getaffinity(0)
_ON_ONE_CORE = ["taskset", "--cpu-list", str(max(_CORES))]
_SECRET = secrets.token_hex(16)
_ADMIN_TOKEN = "admin"
_RECOVERY_S = 300
_DISTURBED = {
    "prefill": 1,
    "decode": WORKERS - 1,
    "kv-blocks": 128,  # so that streams are preempted
    "spec-method": "ngram",
    "handoff": "always",  # or a cut between workers might meet no hand-off
    "liveness-timeout-s": 1,
    "peer-timeout-s": 2,
}


class Part:
    """A process that ends only when the run says so."""

    def __init__(self, name: str, machine: Machine, command: Sequence[str]) -> None:
        self.name, self.machine = name, machine
        self.is_harmed = False
        self._command = [*machine.prefix, *command]
        self._running = contextlib.ExitStack()
        self.start()

    def start(self) -> None:
        self.close()
        running = child(self._command, grace_s=30, stop=signal.SIGINT)
        self.process = self._running.enter_context(running)

    def family(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def close(self) -> None:
        self._running.close()


class Router(Part):
    def __init__(self, name: str, machine: Machine, flags: list[str]) -> None:
        own = {"host": machine.host, "grpc-port": _GRPC_PORT, "http-port": _HTTP_PORT}
        own["drain-timeout-s"] = 1  # or every stream would end before a stopping router does
        own["api-server-count"] = 1
        super().__init__(name, machine, [*_SPLITSERVE, "router", *flags, *_flags(own)])
        self.address, self.url = (
            f"{machine.host}:{_GRPC_PORT}",
            f"http://{machine.host}:{_HTTP_PORT}",
        )


class Cluster:
    redis: Part
    controller: Part  # the workers share its machine

    def __init__(self, stack: contextlib.AsyncExitStack, http: aiohttp.ClientSession) -> None:
        self.routers: list[Router] = []
        self.harmed_pids: set[int] = set()  # of workers, which a status may still call ready
        self.seen_pids: set[int] = set()
        self._parts: list[Part] = []
        self._stack, self._http = stack, http

    def add_machine(self) -> Machine:
        return self._stack.enter_context(new_machine())

    def add(self, part: Part) -> Part:
        self._stack.callback(part.close)
        self._parts.append(part)
        if isinstance(part, Router):
            self.routers.append(part)
        return part

    async def views(self) -> dict[Router, list[Worker]]:
        """For each unharmed router that answers, the unharmed workers that it calls ready."""
        listed = await asyncio.gather(*map(self._ready_workers, self.routers))
        for pid in {worker["pid"] for workers in listed for worker in workers} - self.seen_pids:
            self.seen_pids.add(pid)
            _allow_every_core(pid)
        return {
            router: [worker for worker in workers if worker["pid"] not in self.harmed_pids]
            for router, workers in zip(self.routers, listed, strict=True)
            if workers and not router.is_harmed
        }

    async def until(self, find: Callable[[], Awaitable[Found | None]], what: str) -> Found:
        deadline_s = time.monotonic() + _RECOVERY_S
        while not (found := await find()):
            for part in self._parts:
                if not part.is_harmed and (status := part.process.poll()) is not None:
                    raise SplitserveError(f"{part.name} ended by itself, with status {status}")
            if time.monotonic() > deadline_s:
                views = {router.name: seen for router, seen in (await self.views()).items()}
                raise SplitserveError(f"after {_RECOVERY_S} s the cluster is not {what}: {views}")
            await asyncio.sleep(0.2)
        return found

    async def until_clean(self, workers: int) -> list[Worker]:
        """Until every router hears so many workers, and none has a request or a block in use."""

        async def find() -> list[Worker] | None:
            views = await self.views()
            listed = [worker for seen in views.values() for worker in seen]
            is_busy = any(w["running"] or w["waiting"] or w["blocks"]["in_use"] for w in listed)
            return None if is_busy or len(listed) != workers * len(self.routers) else listed

        return await self.until(find, "whole and clean")

    async def call(
        self, router: Router, path: str, body: object = None, key: str = _ADMIN_TOKEN
    ) -> Any:
        method, url = "GET" if body is None else "POST", f"{router.url}{path}"
        headers = {"authorization": f"Bearer {key}"}
        async with self._http.request(method, url, json=body, headers=headers) as reply:
            return await reply.json()

    async def worker_ports(self) -> dict[str, int]:
        channels = Channels(Config(cluster_secret=_SECRET))
        async with channels.channel(f"{self.controller.machine.host}:{CONTROLLER_PORT}") as channel:
            call = ControllerStub(channel).Watch(WatchRequest(), metadata=channels.metadata)
            members = (await anext(aiter(call))).members
        return {each.id: split_address(each.address)[1] for each in members if each.address}

    async def _ready_workers(self, router: Router) -> list[Worker]:
        if not router.is_harmed:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                listed = (await self.call(router, "/admin/status"))["workers"]
                return [worker for worker in listed if worker["state"] == "ready"]
        return []


@contextlib.asynccontextmanager
async def undisturbed_cluster(model: str) -> AsyncIterator[Cluster]:
    """One worker, with no speculation, and one router."""
    async with _empty_cluster() as cluster:
        machine, flags = cluster.add_machine(), _common_flags(model)
        worker = [*_SPLITSERVE, "worker", *flags, "--port", str(_WORKER_PORT)]
        cluster.add(Part("the undisturbed worker", machine, [*_ON_ONE_CORE, *worker]))
        flags += ["--worker-addresses", f"127.0.0.1:{_WORKER_PORT}"]
        cluster.add(Router("the undisturbed router", machine, flags))
        await cluster.until_clean(1)
        yield cluster


@contextlib.asynccontextmanager
async def disturbed_cluster(model: str, folder: Path) -> AsyncIterator[Cluster]:
    """A machine for each router, one for Redis, and one for Ray, the controller and the workers."""
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=_SECRET)
    async with _empty_cluster() as cluster:
        store, back = cluster.add_machine(), cluster.add_machine()
        redis = {"bind": store.host, "protected-mode": "no", "save": "", "dir": folder}
        cluster.redis = cluster.add(Part("Redis", store, ["redis-server", *_flags(redis)]))
        ray_address, ray_is_up = f"{back.host}:{_RAY_PORT}", folder / "ray-is-up"
        head = [sys.executable, "-m", "benchmarks.chaos.ray_head", ray_address, str(ray_is_up)]
        cluster.add(Part("Ray's head", back, [*_ON_ONE_CORE, *head]))
        await cluster.until(lambda: asyncio.to_thread(ray_is_up.exists), "started")
        places = {"redis-url": f"redis://{store.host}", "ray-address": ray_address}
        places["controller-address"] = f"{back.host}:{CONTROLLER_PORT}"
        flags = [*_common_flags(model), *_flags(_DISTURBED), *_flags(places)]
        controller = Part("the controller", back, [*_SPLITSERVE, "controller", *flags])
        cluster.controller = cluster.add(controller)
        for number in range(ROUTERS):
            cluster.add(Router(f"router-{number}", cluster.add_machine(), flags))
        await cluster.until_clean(WORKERS)
        yield cluster


@contextlib.asynccontextmanager
async def _empty_cluster() -> AsyncIterator[Cluster]:
    http = aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout(2))
    async with http, contextlib.AsyncExitStack() as stack:
        yield Cluster(stack, http)


def _allow_every_core(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for thread in psutil.Process(pid).threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, _CORES)


def _common_flags(model: str) -> list[str]:
    tenants = {name: {"api_keys": [name], "priority": name} for name in TENANTS}
    settings = {"model": model, "served-model-name": "chaos", "device": "cpu", "dtype": "float32"}
    settings |= {"tenants": json.dumps(tenants), "admin-token": _ADMIN_TOKEN}
    return _flags(settings | {"cluster-secret": _SECRET})


def _flags(settings: dict[str, Any]) -> list[str]:
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]
