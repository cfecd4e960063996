"""Workers and routers as `splitserve` processes of their own, with levers to pull from outside.

Each is forked from a server that has done the imports, which are most of a cold start.
"""

import asyncio
import collections
import contextlib
import ctypes
import gc
import multiprocessing.forkserver
import os
import re
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from unittest import mock

import grpc
import httpx
import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families

import splitserve.cli
import splitserve.decode_worker.service
import splitserve.worker.grammars
import splitserve.worker.loading
import splitserve.worker.ranks.follower
import splitserve.worker.server
from splitserve.client import AsyncClient
from splitserve.core.costs import StepCost
from splitserve.kv_transfer.transport import TransferError
from splitserve.rpc.tls import open_channel
from splitserve.v1.decode_pb2_grpc import DecodeStub
from support.checkpoints import assert_greedy
from support.clusters import DEFAULTS, GREEDY, random_prompt
from support.costs import SteadyCost
from support.processes import still_running
from support.waiting import until

POISON = 258  # a prompt that begins with it kills the worker that computes it
HANG = 257  # and with this one, it hangs that worker's engine
# The longest request needs the whole pool, and no deadline cleans up unless a test sets one.
SETTINGS = DEFAULTS | {"kv_blocks": 32, "transport": "ucx"}
SETTINGS |= dict.fromkeys(["peer_timeout_s", "liveness_timeout_s", "drain_timeout_s"], 300)
_NO_LIMIT, _POLL_S = 2**62, 0.002
_FORKS = multiprocessing.get_context("forkserver")
_IS_FORK_SERVER = "REAL_CLUSTERS_FORK_SERVER"

if _IS_FORK_SERVER in os.environ:
    # transformers' packages are lazy, so only a module's own name loads it.
    import transformers.models.auto.tokenization_auto
    import transformers.models.llama.configuration_llama  # noqa: F401

    import splitserve.backends.cpu.runner
    from splitserve.worker import kernel_cache

    kernel_cache.fill()
    kernel_cache._replay_nothing()  # loads the kernels, which every fork then inherits


def _start_fork_server():
    """It is not given this process's `sys.path`."""
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    _FORKS.set_forkserver_preload([__name__, "pytest"])
    with mock.patch.dict(os.environ, {_IS_FORK_SERVER: "1", "PYTHONPATH": os.pathsep.join(paths)}):
        multiprocessing.forkserver.ensure_running()


def fork_rank(config, slot):
    """Starts another rank for a worker in the test's own process."""
    _start_fork_server()
    process = _FORKS.Process(target=_rank, args=(config, slot), daemon=True)
    process.start()
    return process.pid


def _rank(config, slot):
    gc.freeze()
    try:
        splitserve.worker.ranks.follower.serve_rank(config, slot)
    except Exception:
        traceback.print_exc()
    os._exit(0)


def _fork_child_rank(config, slot):
    """In place of `start_child`, whose new interpreter takes seconds to import everything."""
    pid = os.fork()
    if not pid:
        _rank(config, slot)
    threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True).start()
    return pid


class Levers(ctypes.Structure):
    """Memory shared with a worker, so it can be read even while that is frozen or dead."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            # The test writes these.
            *("step_limit", "step_delay_ms", "step_cpu_ms", "device_fails", "nan_pool"),
            *("read_limit", "late_read", "cut_read"),  # reads are numbered from 1
            "real_ranks",  # its other ranks start as in production, and are not forked
            # The worker writes these. `held_jobs` is what it has while the brake holds a step.
            *("jobs", "steps", "tokens", "lowest_position", "is_held", "held_jobs"),
            *("reads_asked", "reads_begun", "reads_ended", "thread_id"),
        )
    ]


def _rig_engine(host, runner, levers):
    launch = runner.launch

    def rigged(batch):
        while levers.steps >= levers.step_limit:
            levers.held_jobs, levers.is_held = len(host.engine._listeners), True
            time.sleep(_POLL_S)
        levers.is_held = False
        if levers.device_fails:
            raise RuntimeError("the device has failed")
        if POISON in batch.token_ids[batch.positions == 0]:
            signal.raise_signal(signal.SIGKILL)
        if HANG in batch.token_ids[batch.positions == 0]:
            threading.Event().wait()
        levers.thread_id, began_s = threading.get_native_id(), time.thread_time()
        while time.thread_time() < began_s + levers.step_cpu_ms / 1e3:
            pass
        if levers.step_delay_ms:
            time.sleep(levers.step_delay_ms / 1e3)
        levers.tokens += len(batch.token_ids)
        levers.lowest_position = min(levers.lowest_position, int(batch.positions.min()))
        levers.steps += 1
        launch(batch)

    runner.launch = rigged


def _rig_transport(transport, levers):
    read = transport.read

    async def rigged(group, source, remote, local):
        levers.reads_asked = number = levers.reads_asked + 1
        while number > levers.read_limit or number == levers.late_read:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        levers.reads_begun += 1
        try:
            if number == levers.cut_read:
                await read(group, source, remote[:1], local[:1])
                raise TransferError("cut")
            await read(group, source, remote, local)
        finally:
            levers.reads_ended += 1

    transport.read = rigged


def _rig_worker(levers):
    running_worker = splitserve.worker.server.running_worker
    sequence_of = splitserve.decode_worker.service.sequence_of

    def counted(*arguments):
        levers.jobs += 1
        return sequence_of(*arguments)

    @contextlib.asynccontextmanager
    async def rigged(config, slot, loaded):
        engine = loaded.engine
        engine.cost = SteadyCost()
        if engine.speculator:  # or whether it drafts at all would depend on the machine
            engine.speculator._cost = StepCost({1: 1, 4096: 1}, 0)
            splitserve.worker.grammars.DRAFT_MASKS_S = 60
        if levers.nan_pool:
            loaded.pool.fill_(float("nan"))
        async with running_worker(config, slot, loaded) as (host, address):
            _rig_engine(host, engine.runner, levers)
            _rig_transport(host.transfers.transport, levers)
            yield host, address

    splitserve.worker.server.running_worker = rigged
    splitserve.decode_worker.service.sequence_of = counted
    splitserve.worker.loading.claim_cores = lambda *_: 1  # many workers share this machine
    if not levers.real_ranks:
        splitserve.worker.loading.start_child = _fork_child_rank


def _main(arguments, environment, log, levers):
    def end_with_the_tests():
        multiprocessing.parent_process().join()
        os._exit(1)

    gc.freeze()  # a collection would copy every inherited page
    threading.Thread(target=end_with_the_tests, daemon=True).start()
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(environment)
    if levers:
        _rig_worker(levers)
    sys.argv = ["splitserve", *arguments]
    splitserve.cli.main()


class Part:
    def __init__(self, command, settings, environment, levers=None):
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in settings.items()
        ]
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        arguments = [command, *flags], environment, self._log.name, levers
        self.process = _FORKS.Process(target=_main, args=arguments)
        self.process.start()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    async def says(self, pattern):
        def found():
            is_alive, match = self.process.is_alive(), re.search(pattern, self.output)
            assert match or is_alive, self.output
            return match

        return await until(found, 300)

    async def exit_code(self):
        await until(lambda: not self.process.is_alive())
        return self.process.exitcode

    async def kill(self):
        self.process.kill()
        assert await self.exit_code() == -signal.SIGKILL

    async def freeze(self):
        process = psutil.Process(self.process.pid)
        process.suspend()
        await until(lambda: process.status() == psutil.STATUS_STOPPED)

    def thaw(self):
        psutil.Process(self.process.pid).resume()

    async def close(self):
        children = psutil.Process(self.process.pid).children() if self.process.is_alive() else []
        for process in (self.process, *children):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        await until(lambda: not (self.process.is_alive() or still_running(children)))
        print(self.output)  # pytest shows it if the test fails
        self._log.close()


class Worker(Part):
    def __init__(self, name, port, settings, environment, **levers):
        """Its name begins with its role."""
        self.name, self.address = name, f"127.0.0.1:{port}"
        free = dict.fromkeys(["step_limit", "read_limit", "lowest_position"], _NO_LIMIT)
        self.levers = _FORKS.RawValue(Levers)
        for lever, value in (free | levers).items():
            setattr(self.levers, lever, value)
        own = {"name": name, "role": name.partition("-")[0], "port": port}
        super().__init__("worker", settings | own, environment, self.levers)

    def brake(self, after_steps=0):
        self.levers.step_limit = self.levers.steps + after_steps

    def hold_reads(self, after_reads=0):
        self.levers.read_limit = self.levers.reads_asked + after_reads

    def release(self):
        self.levers.step_limit = self.levers.read_limit = _NO_LIMIT

    async def held(self, jobs=None):
        """Until the brake holds a step, while the worker has so many jobs and leases."""
        levers = self.levers
        await until(
            lambda: (
                levers.steps >= levers.step_limit
                and levers.is_held
                and jobs in (None, levers.held_jobs)
            )
        )

    async def read_is_held(self):
        await until(lambda: self.levers.reads_asked > self.levers.read_limit)

    async def info(self):
        """What it tells a router of itself."""
        async with self.channel() as channel:
            return (await DecodeStub(channel).Attach().read()).info

    def channel(self):
        return open_channel(grpc.aio, self.address, False)


class Router(Part):
    async def connect(self, stack):
        ports = await self.says(r"gRPC on port (\d+), HTTP on (\d+)")
        self.address, self.url = f"127.0.0.1:{ports[1]}", f"http://127.0.0.1:{ports[2]}"
        self.client = await stack.enter_async_context(AsyncClient(self.address))
        # Without TLS there is no need to spend time on loading the authorities.
        http = httpx.AsyncClient(base_url=self.url, timeout=60, trust_env=False, verify=False)
        self.http = await stack.enter_async_context(http)

    async def status(self):
        return {w["id"]: w for w in (await self.http.get("/admin/status")).json()["workers"]}

    async def sees(self, condition):
        """Until the condition holds of the status, which lags by up to a report's interval."""
        deadline_s = time.monotonic() + 60
        while not condition(status := await self.status()):
            assert time.monotonic() < deadline_s, status
            await asyncio.sleep(0.02)
        return status

    async def uses(self, *workers):
        """Until just these are ready."""
        pids = {worker.process.pid for worker in workers}
        await self.sees(lambda s: {w["pid"] for w in s.values() if w["state"] == "ready"} == pids)

    async def metric(self, name):
        """By worker."""
        lines = (await self.http.get("/metrics")).text.splitlines()
        text = "\n".join(line for line in lines if line.startswith(f"splitserve_worker_{name}{{"))
        values = collections.Counter()
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                values[sample.labels["worker"]] += sample.value
        return values


def holds_nothing(worker):
    """Of one entry in a status."""
    return not (worker["running"] or worker["waiting"] or worker["blocks"]["in_use"])


class RealCluster:
    def __init__(self, stack, settings, environment):
        self.model, self.workers = settings["model"], {}
        self._stack, self._settings, self._environment = stack, settings, environment
        self._ports = {}

    def __getitem__(self, name):
        return self.workers[name]

    @property
    def living(self):
        return [worker for worker in self.workers.values() if worker.process.is_alive()]

    def port(self, name):
        """Bound and not listening, so no stranger gets it while its worker is away."""
        if name not in self._ports:
            holder = self._stack.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            self._ports[name] = holder.getsockname()[1]
        return self._ports[name]

    def start_worker(self, name, levers=None, **settings):
        """A name keeps its port across restarts."""
        settings = self._settings | settings
        worker = Worker(name, self.port(name), settings, self._environment, **levers or {})
        self._stack.push_async_callback(worker.close)
        self.workers[name] = worker
        return worker

    async def add_worker(self, name, levers=None, **settings):
        worker = self.start_worker(name, levers, **settings)
        await worker.says("ready on")
        await self.router.uses(*self.living)
        return worker

    async def add_router(self, *names, **settings):
        """It knows the named workers, started or not; by default, all that have started."""
        names = names or self.workers
        addresses = ",".join(f"127.0.0.1:{self.port(name)}" for name in names)
        settings = (
            self._settings | settings | {"worker_addresses": addresses, "api_server_count": 1}
        )
        router = Router("router", settings, self._environment)
        self._stack.push_async_callback(router.close)
        await router.connect(self._stack)
        started = [worker for worker in self.living if worker.name in names]
        for worker in started:
            await worker.says("ready on")
        await router.uses(*started)
        return router

    async def same(self, prompt, max_tokens=6, router=None):
        """Generate, and check the tokens against transformers."""
        client = (router or self.router).client
        reply = await client.generate(prompt, max_tokens=max_tokens, timeout_s=120, **GREEDY)
        assert len(reply.token_ids) == max_tokens
        assert_greedy(self.model, prompt, reply.token_ids)
        return reply

    async def idle(self):
        """No worker holds anything, by a report that is newer than its last step."""

        async def is_fresh():
            steps = await self.router.metric("steps_total")
            return all(steps[worker.name] == worker.levers.steps for worker in self.living)

        await until(is_fresh)
        return await self.router.sees(lambda status: all(map(holds_nothing, status.values())))

    async def clean(self):
        """Nothing is held, and the longest request succeeds. Up to 32 blocks, it needs them all."""
        status = await self.idle()
        blocks = min(status[worker.name]["blocks"]["total"] for worker in self.living)
        seed = sum(worker.levers.steps for worker in self.living)
        await self.same(random_prompt(min(16 * blocks, 512) - 1, f"all {seed}"), 1)


@contextlib.asynccontextmanager
async def real_cluster(
    model, workers=("prefill-0", "decode-0"), later=(), environment=None, **settings
):
    """`workers` may give each name settings of its own. The router also knows the `later` ones."""
    _start_fork_server()
    torch.set_num_threads(1)  # those of the reference model would spin on the workers' cores
    async with contextlib.AsyncExitStack() as stack:
        settings = SETTINGS | {"model": str(model)} | settings
        cluster = RealCluster(stack, settings, environment or {})
        for name in workers:
            cluster.start_worker(name, **workers[name] if isinstance(workers, dict) else {})
        cluster.router = await cluster.add_router(*workers, *later)
        yield cluster
        for part in (cluster.router, *cluster.living):
            assert "Traceback" not in part.output
