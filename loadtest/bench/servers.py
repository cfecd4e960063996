"""Starts the splitserve processes that a benchmark measures."""

import asyncio
import contextlib
import random
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import httpx
import psutil

from splitserve.control.children import child
from splitserve.errors import StartupError
from splitserve.network import check_port

COLOCATED = ("--prefill", "0", "--decode", "0", "--colocated", "1")
SPLIT = ("--prefill", "1", "--decode", "1")


@dataclass(frozen=True)
class Server:
    url: str
    grpc_address: str
    process: psutil.Process
    ready_s: float


def free_port() -> int:
    """Not one of the kernel's choosing, which Ray may be given too before the router binds it."""
    while True:
        with contextlib.suppress(StartupError):
            return check_port("127.0.0.1", random.randrange(20_000, 32_768), "")


@contextlib.asynccontextmanager
async def splitserve(command: str, *flags: str) -> AsyncIterator[Server]:
    http_port, grpc_port, began_s = free_port(), free_port(), time.monotonic()
    ports = ["--http-port", str(http_port), "--grpc-port", str(grpc_port)]
    url = f"http://127.0.0.1:{http_port}"
    with child(
        [sys.executable, "-m", "splitserve", command, *flags, *ports], grace_s=60
    ) as process:
        async with httpx.AsyncClient(trust_env=False) as http:
            while True:
                if process.poll() is not None:
                    raise StartupError(f"splitserve {command} ended before it was ready")
                with contextlib.suppress(httpx.TransportError):
                    if (await http.get(f"{url}/readyz")).is_success:
                        break
                await asyncio.sleep(0.1)
        ready_s = time.monotonic() - began_s
        yield Server(url, f"127.0.0.1:{grpc_port}", psutil.Process(process.pid), ready_s)
