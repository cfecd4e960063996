"""Runs a whole cluster on this machine: Redis, Ray, the controller and a router."""

import asyncio
import contextlib
import functools
import os
import secrets
import shutil
import signal
import sys
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path

import aiohttp

from splitserve.config import Config, Pool
from splitserve.config.sources import ENV_PREFIX
from splitserve.control.children import Supervised, child, ended, no_descendant_left
from splitserve.control.ray_runtime import ray_runtime
from splitserve.core.errors import StartupError
from splitserve.core.roles import ROLES
from splitserve.core.stall_watchdog import FATAL_TIMEOUTS
from splitserve.core.tasks import first_to_end
from splitserve.launch.private_redis import PrivateRedis, supervised_redis
from splitserve.launch.progress import StartupProgress
from splitserve.launch.router.count import process_count
from splitserve.models.checkpoint import fetch_checkpoint, fetch_description, fetch_drafter
from splitserve.models.description import describe
from splitserve.router.admission.keys import Keys
from splitserve.rpc.channels import Channels
from splitserve.rpc.network import check_port, join_address, listen, reachable_host
from splitserve.rpc.tls import read_key_pair
from splitserve.text.vocabulary import given_template

_LOOPBACK = "127.0.0.1"
_PROBE_S = 5
_RUN_MODULE = [sys.executable, "-P", "-m"]
Job = Callable[[], Awaitable[None]]  # the cluster ends when one does


@contextlib.contextmanager
def local_cluster(config: Config, progress: StartupProgress) -> Iterator["LocalCluster"]:
    # Unguarded addresses, bad certificates and a bad template are refused before anything starts.
    Keys(config)
    Channels(config)
    if config.ssl_certfile and config.ssl_keyfile:
        read_key_pair(config.ssl_certfile, config.ssl_keyfile)
    given_template(config)
    with listen(config.host, config.http_port, "--http-port") as http:
        grpc_port = check_port(config.host, config.grpc_port, "--grpc-port")
        settled = {"http_port": http.getsockname()[1], "grpc_port": grpc_port}
    settled |= {"served_model_name": config.model_name, "worker_addresses": None}
    settled["api_server_count"] = config.api_server_count or 1  # the workers need the cores
    settled["cluster_secret"] = config.cluster_secret or secrets.token_hex(32)
    settled["controller_address"] = join_address(_LOOPBACK, check_port(_LOOPBACK, 0, ""))

    progress.note(f"Fetching {config.model}")
    files = fetch_description(config.model, config.revision)
    spec = describe(files, config.quantization, config.model_impl)
    spec.context_tokens(config.max_model_len)
    for role in ROLES:
        spec.check_ranks(config.ranks(role))

    with no_descendant_left(), contextlib.ExitStack() as stack:
        jobs: list[Job] = []
        if not config.ray_address:  # on a joined cluster, each worker prepares its own machine
            if config.device != "cuda":
                jobs.append(_start_compiler(config, stack))
            settled |= _local_paths(config)
        if not config.redis_url and (redis := _start_redis(config, stack, progress)):
            settled["redis_url"] = redis.url
            silence_s = FATAL_TIMEOUTS * config.liveness_timeout_s
            jobs.append(functools.partial(redis.keep_running, silence_s))
        config = config.model_copy(update=settled)
        process_count(config)  # refuses several without Redis, before the workers load
        progress.phase("ray", "starting")
        stack.enter_context(ray_runtime(config.ray_address, f"splitserve-{uuid.uuid4().hex}"))
        progress.phase("ray", "ready")
        from splitserve.control.controller import Controller  # only now may Ray be imported
        from splitserve.control.ray_backend import RayBackend

        backend = RayBackend(config, progress.phase)
        stack.callback(backend.stop_workers)
        environment = {k: v for k, v in os.environ.items() if not k.startswith(ENV_PREFIX)}
        environment |= config.to_environment()
        command = [*_RUN_MODULE, "splitserve", "router"]
        router = Supervised("the router", lambda: child(command, environment, stop=signal.SIGINT))
        stack.callback(router.close)
        yield LocalCluster(config, [Controller(config, backend).run, *jobs], router, progress)


class LocalCluster:
    def __init__(
        self, config: Config, jobs: Sequence[Job], router: Supervised, progress: StartupProgress
    ) -> None:
        host = reachable_host(config.host)
        self.grpc_address = join_address(host, config.grpc_port)
        scheme = "https" if config.ssl_certfile else "http"
        self.http_url = f"{scheme}://{join_address(host, config.http_port)}"
        self._jobs = jobs
        self._router = router
        self._progress = progress

    async def serve(self, on_ready: Callable[[], Awaitable[None]], draining: asyncio.Event) -> None:
        """Runs until cancelled or drained, or until a part fails that cannot be replaced."""

        async def keep_router() -> None:
            await self._await_ready()
            await on_ready()
            await self._router.keep_running()

        async def route() -> None:
            await first_to_end(keep_router(), draining.wait())
            self._router.process.terminate()
            await ended(self._router.process)

        await first_to_end(route(), *(job() for job in self._jobs))

    async def _await_ready(self) -> None:
        """A router that ends before it was ever ready would only fail again."""
        self._progress.phase("router", "starting")
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_PROBE_S)) as http:
            while (status := self._router.process.poll()) is None:
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    # The certificate is for the router's public name, and nothing secret is sent.
                    async with http.get(f"{self.http_url}/readyz", ssl=False) as reply:
                        if reply.ok:
                            return self._progress.phase("router", "ready")
                await asyncio.sleep(0.1)
        raise StartupError(f"the router ended with status {status}")


def _start_compiler(config: Config, stack: contextlib.ExitStack) -> Job:
    """Gets a head start on the CPU kernels. If it fails, the first worker compiles them."""
    command = [*_RUN_MODULE, "splitserve.worker.kernel_cache", config.device]
    compiler = stack.enter_context(child(command))

    async def reap() -> None:
        await ended(compiler)
        await asyncio.Future()

    return reap


def _local_paths(config: Config) -> dict[str, object]:
    """Fetches the weights, and gives the settings that name them and the disk tier in full."""
    paths: dict[str, object] = {
        **_fetch_draft(config),  # first, so that a bad one costs no long download
        "pools": {n: p.model_copy(update=_fetch_draft(p)) for n, p in config.pools.items()},
        "model": str(fetch_checkpoint(config.model, config.revision, config.model_impl).resolve()),
    }
    if config.kv_disk_path:
        paths["kv_disk_path"] = str(Path(config.kv_disk_path).expanduser().resolve())
    return paths


def _fetch_draft(settings: Config | Pool) -> dict[str, str]:
    name = settings.spec_model
    return {"spec_model": str(fetch_drafter(name, settings.spec_method).resolve())} if name else {}


def _start_redis(
    config: Config, stack: contextlib.ExitStack, progress: StartupProgress
) -> PrivateRedis | None:
    program = shutil.which("redis-server")
    if config.ray_address or not program:
        cause = "--ray-address needs --redis-url" if program else "redis-server is not on PATH"
        progress.note(f"No Redis ({cause}): routing on the prefixes that the router remembers")
        return None
    redis = stack.enter_context(supervised_redis(program))
    progress.phase("redis", "ready")
    return redis
