"""Starts the splitserve processes that a benchmark measures."""

import asyncio
import contextlib
import random
import shutil
import sys
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from splitserve.control.children import child
from splitserve.core.errors import StartupError
from splitserve.launch.private_redis import private_redis
from splitserve.rpc.network import check_port
from splitserve.worker.cores import split_cores, usable_cores

COLOCATED = ("--prefill", "0", "--decode", "0", "--colocated", "1")
SPLIT = ("--prefill", "1", "--decode", "1")


@dataclass(frozen=True)
class Server:
    url: str
    grpc_address: str
    process: psutil.Process
    ready_s: float


def http_session(url: str) -> aiohttp.ClientSession:
    """Its calls raise an error for any status that is not a success."""
    return aiohttp.ClientSession(url, raise_for_status=True, timeout=aiohttp.ClientTimeout(60))


async def call(http: aiohttp.ClientSession, path: str, body: object = None, key: str = "") -> Any:
    """The JSON reply to a GET, or to a POST if there is a body."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    method = "GET" if body is None else "POST"
    async with http.request(method, path, json=body, headers=headers) as response:
        return await response.json()


def free_port() -> int:
    """A port outside the kernel's own range, in which Ray might get it before the router does."""
    while True:
        with contextlib.suppress(StartupError):
            return check_port("127.0.0.1", random.randrange(20_000, 32_768), "")


@contextlib.asynccontextmanager
async def splitserve(command: str, *flags: str) -> AsyncIterator[Server]:
    http_port, grpc_port, began_s = free_port(), free_port(), time.monotonic()
    ports = ["--http-port", str(http_port), "--grpc-port", str(grpc_port)]
    if "--api-server-count" not in flags:  # or the figures would follow the machine's cores
        flags += "--api-server-count", "1"
    url = f"http://127.0.0.1:{http_port}"
    with child(
        [sys.executable, "-m", "splitserve", command, *flags, *ports], grace_s=60
    ) as process:
        async with http_session(url) as http:
            while True:
                if process.poll() is not None:
                    raise StartupError(f"splitserve {command} ended before it was ready")
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    async with http.get("/readyz"):
                        break
                await asyncio.sleep(0.1)
        ready_s = time.monotonic() - began_s
        yield Server(url, f"127.0.0.1:{grpc_port}", psutil.Process(process.pid), ready_s)


@contextlib.contextmanager
def redis(folder: Path | None = None) -> Iterator[str]:
    if not (program := shutil.which("redis-server")):
        raise StartupError("this benchmark needs redis-server on PATH")
    with private_redis(program, folder) as url:
        yield url


@contextlib.contextmanager
def workers(model: str, each_role: int, *flags: str) -> Iterator[list[str]]:
    """Placed on cores as `up` does. Gives the flags for routers, which can take turns."""
    names = [(role, f"{role}-{i}") for role in ("prefill", "decode") for i in range(each_role)]
    with contextlib.ExitStack() as stack:
        common = ["--model", model, "--device", "cpu", "--redis-url", stack.enter_context(redis())]
        addresses = []
        for (role, name), cores in zip(names, split_cores(usable_cores(), len(names)), strict=True):
            addresses.append(f"127.0.0.1:{(port := free_port())}")
            own = ["--role", role, "--name", name, "--port", str(port)]
            command = [sys.executable, "-m", "splitserve", "worker", *common, *own, *flags]
            psutil.Process(stack.enter_context(child(command)).pid).cpu_affinity(list(cores))
        yield [*common, "--worker-addresses", ",".join(addresses)]
