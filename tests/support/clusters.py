"""Workers and a router in the test's own event loop, joined by real gRPC and UCX."""

import collections
import contextlib
import functools
import gc
import itertools
import random
import threading
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

from splitserve.client import AsyncClient
from splitserve.config import Config
from splitserve.router.routing.assignment import clock_ms
from splitserve.router.server import running_router
from splitserve.rpc.network import join_address, reachable_host
from splitserve.text.tokenizer import Tokenizer
from splitserve.worker.loading import load_engine
from splitserve.worker.server import running_worker
from splitserve.worker.slot import WorkerSlot
from support.checkpoints import assert_greedy
from support.costs import SteadyCost
from support.waiting import until

GREEDY = {"temperature": 0, "ignore_eos": True}
DEFAULTS = {"dtype": "float32", "handoff": "always", "kv_blocks": 64, "max_num_batched_tokens": 48}
DEFAULTS |= {"grpc_port": 0, "http_port": 0, "served_model_name": "tiny", "device": "cpu"}
DEFAULTS |= {"liveness_timeout_s": 60}  # or a Brake would count as a stall
_TLS_CONTEXT = httpx.create_ssl_context()  # or each client would read the authorities anew


def random_prompt(length, seed):
    return random.Random(seed).choices(range(256), k=length)


async def samples(front, name, *labels):
    """A metric, summed by some of its labels."""
    counts = collections.Counter()
    for family in text_string_to_metric_families((await front.http.get("/metrics")).text):
        for sample in family.samples:
            if sample.name == f"splitserve_{name}":
                counts[tuple(sample.labels[label] for label in labels)] += sample.value
    return counts


async def hit_tokens(front, *labels):
    return await samples(front, "prefix_tokens_total", *labels)


class Brake:
    """Holds a worker's engine still after some steps, so that a test need not race it."""

    def __init__(self, host, after_steps):
        runner, steps, released = host.engine._engine.runner, itertools.count(), threading.Event()
        launch, self.release = runner.launch, released.set

        def braked(batch):
            assert next(steps) < after_steps or released.wait(60)
            return launch(batch)

        runner.launch = braked


@dataclass
class Front:
    router: object
    address: str
    client: AsyncClient
    http: httpx.AsyncClient
    stop: object
    drain: object


@dataclass
class Cluster:
    config: Config
    stack: contextlib.AsyncExitStack
    workers: dict = field(default_factory=dict)
    addresses: dict = field(default_factory=dict)
    start_rank: object = None  # given the configuration and an assignment; see real_clusters
    _worker_stacks: dict = field(default_factory=dict)

    async def add_worker(self, name, port=0, **settings):
        """Its name begins with its role or its pool."""
        group = name.partition("-")[0]
        role, pool = (p.role, group) if (p := self.config.pools.get(group)) else (group, "")
        stack = await self.stack.enter_async_context(contextlib.AsyncExitStack())
        config = self.config.model_copy(update=settings)
        assignment = WorkerSlot(
            id=name,
            role=role,
            pool=pool,
            host=reachable_host(config.host),
            port=port,
            neighbours=64,
            ranks=config.ranks(role),
        )
        start_rank = self.start_rank and functools.partial(self.start_rank, config)
        gc.freeze()  # loading collects garbage, and a pass over pytest's heap takes 0.4 s
        try:
            # Once another worker has started UCX, its hooks can make a trim take minutes.
            with mock.patch("splitserve.backends.cpu.runner.trim_heap", gc.collect):
                loaded = load_engine(config, assignment, lambda _: None, start_rank)
        finally:
            gc.unfreeze()
        loaded.engine.cost = SteadyCost()
        worker = running_worker(config, assignment, loaded)
        self.workers[name], self.addresses[name] = await stack.enter_async_context(worker)
        self._worker_stacks[name] = stack

    async def stop_worker(self, name):
        del self.workers[name]
        await self._worker_stacks.pop(name).aclose()

    async def add_router(self, *names, **settings):
        """A router that knows only the named workers, or all of them."""
        addresses = ",".join(self.addresses[name] for name in names or self.workers)
        config = self.config.model_copy(update=settings | {"worker_addresses": addresses})
        stack = await self.stack.enter_async_context(contextlib.AsyncExitStack())
        router = running_router(config, Tokenizer(Path(config.model), config))
        running = await stack.enter_async_context(router)
        await until(lambda: running.router.registry.ready)
        host = reachable_host(config.host)
        address = join_address(host, running.grpc_port)
        url = f"http://{join_address(host, running.http_port)}"
        http = httpx.AsyncClient(base_url=url, timeout=60, verify=_TLS_CONTEXT)
        return Front(
            running.router,
            address,
            await self.stack.enter_async_context(AsyncClient(address)),
            await self.stack.enter_async_context(http),
            stack.aclose,
            running.drain,
        )

    async def same(self, prompt, max_tokens=6, front=None):
        """Generate, and check the tokens against transformers."""
        client = (front or self.front).client
        reply = await client.generate(prompt, max_tokens=max_tokens, **GREEDY)
        assert len(reply.token_ids) == max_tokens
        assert_greedy(self.config.model, prompt, reply.token_ids)
        return reply

    async def idle(self):
        engines = [host.engine for host in self.workers.values()]
        await until(lambda: not any(e.running or e.waiting or e.ledger.in_use for e in engines))

    async def clean(self):
        """Nothing is held, and the longest possible request succeeds."""
        await self.idle()
        connections = self.front.router.registry.connections.values()
        assert not any(
            any(connection.worker.account.own(clock_ms())[:5]) for connection in connections
        )
        await self.same(random_prompt(self.front.router.registry.max_model_len - 1, "all"), 1)


@contextlib.asynccontextmanager
async def cluster_of(model, workers=("prefill-0", "decode-0"), start_rank=None, **settings):
    async with contextlib.AsyncExitStack() as stack:
        cluster = Cluster(
            Config(model=str(model), **DEFAULTS | settings), stack, start_rank=start_rank
        )
        for name in workers:
            await cluster.add_worker(name)
        if workers:
            cluster.front = await cluster.add_router()
        yield cluster
