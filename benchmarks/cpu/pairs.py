"""Times the same work in two ways, in turns, so that a drifting machine favours neither."""

import contextlib
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Unpack

from benchmarks.cpu.servers import COLOCATED, Server, splitserve
from splitserve.client import AsyncClient, Prompt, Sampling

Trial = Callable[[int], Awaitable[float]]  # a round's number, to its time in seconds


async def paired_ratio(name: str, above: Trial, below: Trial, rounds: int) -> tuple[str, float]:
    """The median over pairs, which take turns to go first, after one pair to warm up."""
    print(f"measuring {name}", file=sys.stderr)
    ratios = []
    for number in range(rounds + 1):
        times_s = {trial: await trial(number) for trial in (above, below)[:: (-1) ** number]}
        ratios.append(times_s[above] / times_s[below])
    ratios = sorted(ratios[1:])
    outer = max(int(rounds / 2 - rounds**0.5), 0)  # about a 95% interval, from 6 pairs on
    return f"{name} ({ratios[outer]:.2f} to {ratios[-1 - outer]:.2f})", statistics.median(ratios)


async def time_s(client: AsyncClient, prompt: Prompt, **sampling: Unpack[Sampling]) -> float:
    began_s = time.perf_counter()
    await client.generate(prompt, **sampling)
    return time.perf_counter() - began_s


def serve(model: str, *flags: str) -> contextlib.AbstractAsyncContextManager[Server]:
    """One colocated worker, unless the flags say otherwise."""
    return splitserve("up", "--model", model, "--device", "cpu", *COLOCATED, *flags)


@contextlib.asynccontextmanager
async def client_of(model: str, *flags: str) -> AsyncIterator[AsyncClient]:
    async with serve(model, *flags) as server, AsyncClient(server.grpc_address) as client:
        yield client
