"""The kinds of fault. Each is done from outside: by a signal, a cut, or the admin route."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import aiohttp
import psutil

from benchmarks.chaos.cluster import CONTROLLER_PORT, Cluster, Part, Router, Worker
from benchmarks.chaos.namespaces import CLIENTS_HOST, Cut
from benchmarks.chaos.traffic import Stream
from splitserve.control.children import ended

Lane = Literal["routers", "workers", "services"]  # faults overlap only if their lanes differ
_BRIEF_S = 0.4  # over before any timeout
_LONG_S = 3.0  # outlasts the clients' and the routers' timeouts


@dataclass
class Fault:
    kind: "Kind"
    turn: int  # among those of its kind
    cluster: Cluster
    router: Router  # this and the next are the victim, if the kind has one
    worker: Worker
    cut: Cut | None = None
    exposed: list[Stream] = field(default_factory=list)  # those under way when it struck

    @property
    def is_odd(self) -> bool:
        """Every other fault of a kind takes its second form, such as resets in place of drops."""
        return bool(self.turn % 2)

    @property
    def duration_s(self) -> float:
        return self.kind.durations_s[self.turn % len(self.kind.durations_s)]

    @property
    def met(self) -> list[Stream]:
        """The streams that it is known to have touched, once they have ended."""
        if self.kind.proof == "resumed":
            return [stream for stream in self.exposed if self.router in stream.routers[:-1]]
        if self.kind.proof == "moved":
            signs = f"resumed after {self.worker['id']}", f"moved from {self.worker['id']}"
            return [each for each in self.exposed if any(sign in each.reason for sign in signs)]
        return self.exposed if not self.cut or self.cut.packets else []


class Kind(NamedTuple):
    name: str
    lane: Lane
    weight: int  # in a hundred faults
    harm: Callable[[Fault], AbstractAsyncContextManager[None]]
    durations_s: Sequence[float]  # taken in turn
    # What shows that it met a stream: that went on at another router, or left the worker, or
    # was under way while packets were stopped or a process ended.
    proof: Literal["resumed", "moved", "open"]


@contextlib.asynccontextmanager
async def _kill_router(fault: Fault) -> AsyncIterator[None]:
    async with _restarted(fault.router):
        _signal(fault.router.family(), signal.SIGKILL)
        yield


@contextlib.asynccontextmanager
async def _stop_router(fault: Fault) -> AsyncIterator[None]:
    async with _restarted(fault.router):
        fault.router.process.terminate()
        yield


@contextlib.asynccontextmanager
async def _freeze_router(fault: Fault) -> AsyncIterator[None]:
    with _harmed(fault.router), frozen(fault.router.family()):
        yield


@contextlib.asynccontextmanager
async def _cut_from_clients(fault: Fault) -> AsyncIterator[None]:
    machine = fault.router.machine
    with _harmed(fault.router), machine.cut([CLIENTS_HOST], reset=fault.is_odd) as fault.cut:
        yield


@contextlib.asynccontextmanager
async def _cut_from_workers(fault: Fault) -> AsyncIterator[None]:
    """Refusals come from the workers' side, since it is the router that calls."""
    machine, hosts = fault.cluster.controller.machine, [fault.router.machine.host]
    with _harmed(fault.router), machine.cut(hosts, reset=fault.is_odd) as fault.cut:
        yield


@contextlib.asynccontextmanager
async def _unplug_router(fault: Fault) -> AsyncIterator[None]:
    with _harmed(fault.router), fault.router.machine.unplugged():
        yield


@contextlib.asynccontextmanager
async def _kill_worker(fault: Fault) -> AsyncIterator[None]:
    fault.cluster.harmed_pids.add(fault.worker["pid"])
    os.kill(fault.worker["pid"], signal.SIGKILL)
    yield


@contextlib.asynccontextmanager
async def _drain_worker(fault: Fault) -> AsyncIterator[None]:
    fault.cluster.harmed_pids.add(fault.worker["pid"])
    is_asked = False
    if fault.is_odd:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # that router was just harmed
            await fault.cluster.call(fault.router, "/admin/drain", {"worker": fault.worker["id"]})
            is_asked = True
    if not is_asked:
        _signal([psutil.Process(fault.worker["pid"])], signal.SIGTERM)
    yield


@contextlib.asynccontextmanager
async def _freeze_worker(fault: Fault) -> AsyncIterator[None]:
    with _harmed_worker(fault), frozen([psutil.Process(fault.worker["pid"])]):
        yield


@contextlib.asynccontextmanager
async def _cut_worker(fault: Fault) -> AsyncIterator[None]:
    """Neither a router nor a peer reaches it."""
    machine, port = fault.cluster.controller.machine, await fault.cluster.worker_ports()
    hosts, ports = [machine.host, *_router_hosts(fault)], [port[fault.worker["id"]]]
    with _harmed_worker(fault), machine.cut(hosts, ports, reset=fault.is_odd) as fault.cut:
        yield


@contextlib.asynccontextmanager
async def _cut_peers(fault: Fault) -> AsyncIterator[None]:
    machine, ports = fault.cluster.controller.machine, await fault.cluster.worker_ports()
    with machine.cut([machine.host], list(ports.values()), reset=fault.is_odd) as fault.cut:
        yield


@contextlib.asynccontextmanager
async def _restart_redis(fault: Fault) -> AsyncIterator[None]:
    async with _restarted(fault.cluster.redis):
        fault.cluster.redis.process.kill()
        yield


@contextlib.asynccontextmanager
async def _cut_redis(fault: Fault) -> AsyncIterator[None]:
    hosts = [fault.cluster.controller.machine.host, *_router_hosts(fault)]
    with fault.cluster.redis.machine.cut(hosts, reset=fault.is_odd) as fault.cut:
        yield


@contextlib.asynccontextmanager
async def _cut_controller(fault: Fault) -> AsyncIterator[None]:
    """It is mostly silent, so dropped packets might pass unseen."""
    machine = fault.cluster.controller.machine
    with machine.cut(_router_hosts(fault), [CONTROLLER_PORT], reset=True) as fault.cut:
        yield


_MIXED_S = (_LONG_S, _LONG_S, _BRIEF_S)
_GIVES_UP_S = 12.0  # after ten timeouts, a router that hears no worker gives them all up
KINDS = (
    Kind("router killed", "routers", 10, _kill_router, [0], "resumed"),
    Kind("router stopped", "routers", 6, _stop_router, [0], "open"),
    Kind("router frozen", "routers", 11, _freeze_router, _MIXED_S, "resumed"),
    Kind("router cut from clients", "routers", 11, _cut_from_clients, _MIXED_S, "resumed"),
    Kind(
        "router cut from workers",
        "routers",
        7,
        _cut_from_workers,
        [*_MIXED_S, _LONG_S, _GIVES_UP_S],
        "open",
    ),
    Kind("router cut from all", "routers", 10, _unplug_router, _MIXED_S, "resumed"),
    Kind("worker killed", "workers", 4, _kill_worker, [0], "moved"),
    Kind("worker drained", "workers", 4, _drain_worker, [0], "moved"),
    Kind("worker frozen", "workers", 7, _freeze_worker, _MIXED_S, "moved"),
    Kind("worker cut", "workers", 7, _cut_worker, _MIXED_S, "moved"),
    Kind("workers cut apart", "workers", 5, _cut_peers, [5, _LONG_S, _BRIEF_S], "open"),
    Kind("Redis restarted", "services", 6, _restart_redis, [_BRIEF_S], "open"),
    Kind("Redis cut", "services", 6, _cut_redis, _MIXED_S, "open"),
    Kind("controller cut", "services", 6, _cut_controller, [_LONG_S], "open"),
)


def schedule(count: int) -> list[Kind]:
    """One of each kind, and the rest in proportion to their weights."""
    later = [(n / kind.weight, i) for i, kind in enumerate(KINDS) for n in range(count)]
    return [KINDS[i] for _, i in sorted(later)[:count]]


@contextlib.contextmanager
def frozen(processes: Sequence[psutil.Process]) -> Iterator[None]:
    _signal(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal(processes, signal.SIGCONT)


def _signal(processes: Sequence[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def _harmed(part: Part) -> Iterator[None]:
    part.is_harmed = True
    yield
    part.is_harmed = False


@contextlib.contextmanager
def _harmed_worker(fault: Fault) -> Iterator[None]:
    fault.cluster.harmed_pids.add(fault.worker["pid"])
    yield
    fault.cluster.harmed_pids.remove(fault.worker["pid"])


@contextlib.asynccontextmanager
async def _restarted(part: Part) -> AsyncIterator[None]:
    with _harmed(part):
        yield
        await asyncio.wait_for(ended(part.process), 60)
        part.start()


def _router_hosts(fault: Fault) -> list[str]:
    return [router.machine.host for router in fault.cluster.routers]
