"""Keeps each worker alive as a detached Ray actor, and tells routers who the workers are."""

import asyncio
import concurrent.futures
import contextlib
import functools
import hashlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, TypeVar

import ray

from splitserve.config import Config
from splitserve.control.actor import WorkerActor, WorkerState
from splitserve.control.roster import roster
from splitserve.errors import SplitserveError, StartupError
from splitserve.network import split_address
from splitserve.standstill import FATAL_TIMEOUTS, standstill
from splitserve.tasks import first_to_end
from splitserve.v1.controller_pb2 import Member, WatchRequest, WatchResponse
from splitserve.v1.controller_pb2_grpc import ControllerServicer, add_ControllerServicer_to_server
from splitserve.wire import Wire
from splitserve.worker.assignment import Assignment

logger = logging.getLogger(__name__)
T = TypeVar("T")
_MAX_BACKOFF_S = 30
_STABLE_S = 30  # a worker that lived this long is replaced at once
_LAST_CALL_S = 5  # how long a stopping controller waits for a call to Ray
_HEAD = "node:__internal_head__"  # the resource that marks a head node
# Settings that no worker reads, and that may change while workers are adopted.
_NOT_FOR_WORKERS = {"prefill", "decode", "colocated", "handoff", "handoff_min_tokens"}
_NOT_FOR_WORKERS |= {"pools", "routing_policy", "ttft_slo_ms", "tpot_slo_ms"}
_NOT_FOR_WORKERS |= {"served_model_name", "host", "grpc_port", "http_port"}
_NOT_FOR_WORKERS |= {"ray_address", "controller_address", "worker_addresses"}
_NOT_FOR_WORKERS |= {"max_queued_requests", "max_request_bytes", "ssl_certfile", "ssl_keyfile"}
_ROUTERS_SECRETS: dict[str, object] = {"api_key": None, "tenants": {}, "admin_token": None}


def next_backoff_s(backoff_s: float, lived_s: float, was_drained: bool) -> float:
    """The pause before a worker is replaced, given the pause before it was started."""
    return 0.1 if was_drained or lived_s > _STABLE_S else min(2 * backoff_s + 0.1, _MAX_BACKOFF_S)


class Controller(ControllerServicer):
    def __init__(self, config: Config, on_phase: Callable[[str, str], None]) -> None:
        self._config = config.model_copy(update=_ROUTERS_SECRETS)  # Ray keeps what actors are given
        self._on_phase = on_phase
        self._gpus = 0 if config.device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
        self._assignments = roster(config, self._gpus)
        self._addresses: dict[str, str] = {}
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Raises if a worker fails before it has ever been ready, or if Ray is lost for good."""
        server, _ = Wire(self._config).server(
            *split_address(self._config.controller_address), "--controller-address"
        )
        add_ControllerServicer_to_server(self, server)
        await server.start()
        try:
            found = set(await _call_ray(ray.util.list_named_actors))
            wanted = {self._actor_name(assignment): assignment for assignment in self._assignments}
            await first_to_end(
                _watch_own_node(self._config.ray_address or ""),
                self._retire(found - wanted.keys()),
                *(self._keep_alive(worker, name in found) for name, worker in wanted.items()),
            )
        except ray.exceptions.RayError as error:
            cause = str(error).partition("\n")[0]
            raise SplitserveError(f"Ray's head does not answer: {cause}") from None
        finally:
            await server.stop(None)

    def stop_workers(self) -> None:
        """Without this they outlive the controller, and the next one adopts them."""
        for name in ray.util.list_named_actors():
            ray.kill(ray.get_actor(name))

    async def Watch(self, request: WatchRequest, context: Any) -> AsyncIterator[WatchResponse]:
        while True:
            changed = self._changed
            members = [
                Member(id=a.id, role=a.role, address=self._addresses.get(a.id, ""))
                for a in self._assignments
            ]
            yield WatchResponse(members=members)
            await changed.wait()

    async def _keep_alive(self, assignment: Assignment, is_adopted: bool) -> None:
        was_ready, backoff_s = False, 0.0
        while True:
            began_s = time.monotonic()
            actor = await _call_ray(self._actor, assignment)
            publish = functools.partial(self._publish, assignment.id)
            state = await self._follow(actor, publish, is_adopted)
            await _call_ray(ray.kill, actor)
            was_ready |= state.was_ready or state.phase == "stopped"
            if not (was_ready or is_adopted):
                raise StartupError(f"{assignment.id} cannot start: {state.end}")
            lived_s, is_adopted = time.monotonic() - began_s, False
            backoff_s = next_backoff_s(backoff_s, lived_s, state.phase == "stopped")
            logger.warning("replacing %s: %s", assignment.id, state.end)
            await asyncio.sleep(backoff_s)

    async def _retire(self, names: set[str]) -> None:
        """Those of an earlier controller, with more workers or other settings. It never returns."""

        async def retire(name: str) -> None:
            with contextlib.suppress(ValueError):  # it has ended by itself
                actor = await _call_ray(ray.get_actor, name)
                logger.info("draining %s, which is no longer wanted", name.rpartition("-")[0])
                actor.drain.remote()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(2 * self._config.drain_timeout_s):
                        await self._follow(actor, lambda _: None, is_adopted=True)
                await _call_ray(ray.kill, actor)

        await asyncio.gather(*map(retire, names))
        await asyncio.Future()

    async def _follow(
        self, actor: Any, on_state: Callable[[WorkerState], None], is_adopted: bool
    ) -> WorkerState:
        """Until it has ended, or has been silent for long. One that is starting may be silent."""
        state, answers, end = WorkerState(""), 0, "it does not answer"

        async def ask() -> None:
            nonlocal state, answers, end
            while not state.end:
                try:
                    state, answers = await actor.next_state.remote(state), answers + 1
                except ray.exceptions.ActorUnavailableError:  # Ray cannot tell yet
                    await asyncio.sleep(1)
                except ray.exceptions.RayError:
                    end = "its process ended"
                    return
                else:
                    on_state(state)

        def progress() -> object:
            return answers if state.was_ready or (is_adopted and not answers) else object()

        limit_s = FATAL_TIMEOUTS * self._config.liveness_timeout_s
        await first_to_end(ask(), standstill(progress, lambda: limit_s))
        if not state.end:
            on_state(state := WorkerState("failed", "", end, state.was_ready))
        return state

    def _actor_name(self, assignment: Assignment) -> str:
        """It holds the settings, so that a worker started with others is never adopted."""
        settings = self._config.model_dump_json(exclude=_NOT_FOR_WORKERS, exclude_defaults=True)
        if pool := self._config.pools.get(assignment.pool):
            settings += pool.model_dump_json(exclude={"workers"}, exclude_defaults=True)
        return f"{assignment.id}-{hashlib.sha256(settings.encode()).hexdigest()[:12]}"

    def _actor(self, assignment: Assignment) -> Any:
        options = {
            "name": self._actor_name(assignment),
            "lifetime": "detached",
            "get_if_exists": True,
            "num_cpus": 0,
            # Rounded down to Ray's precision, so that the shares of one GPU never exceed it.
            "num_gpus": 10_000 // assignment.neighbours / 10_000 if self._gpus else 0,
            "max_concurrency": 8,
            "scheduling_strategy": "SPREAD",
            "label_selector": self._off_the_head(),
        }
        home = None if self._config.ray_address else str(Path.home())
        return ray.remote(WorkerActor).options(**options).remote(self._config, assignment, home)

    def _off_the_head(self) -> dict[str, str]:
        """A worker there would be lost with it. The head is used only if it cannot be spared."""
        nodes = [node for node in ray.nodes() if node["Alive"]]
        heads = [node["NodeID"] for node in nodes if _HEAD in node["Resources"]]
        gpus = [node["Resources"].get("GPU", 0) for node in nodes if node["NodeID"] not in heads]
        if heads and gpus and (not self._gpus or sum(gpus) >= len(self._assignments)):
            return {"ray.io/node-id": f"!in({','.join(heads)})"}
        return {}

    def _publish(self, worker_id: str, state: WorkerState) -> None:
        self._on_phase(worker_id, state.phase)
        if self._addresses.get(worker_id, "") != state.address:
            self._addresses[worker_id] = state.address
            self._changed.set()
            self._changed = asyncio.Event()


async def _watch_own_node(address: str) -> None:
    """A driver outlives its node unawares, and cannot move to another."""
    if address.startswith("ray://"):  # Ray's client has no node
        await asyncio.Future()
    own_id = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in await _call_ray(ray.nodes) if node["NodeID"] == own_id)
    with contextlib.suppress(OSError):
        reader, writer = await asyncio.open_unix_connection(node["RayletSocketName"])
        with contextlib.closing(writer):
            await reader.read()
    raise SplitserveError("the controller's Ray node has ended; start it again once Ray is back")


async def _call_ray(function: Callable[..., T], *arguments: object) -> T:
    """These block while the head is away, and a thread of the loop's own would hold up the exit."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def call() -> None:
        try:
            result.set_result(function(*arguments))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    try:
        return await asyncio.wrap_future(result)
    except asyncio.CancelledError:
        await asyncio.to_thread(concurrent.futures.wait, [result], _LAST_CALL_S)
        raise
