"""Keeps each worker alive as a detached Ray actor, and tells routers who the workers are."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import ray

from splitserve.config import Config
from splitserve.control.actor import WorkerActor, WorkerState
from splitserve.control.roster import roster
from splitserve.errors import StartupError
from splitserve.network import split_address
from splitserve.v1.controller_pb2 import Member, WatchRequest, WatchResponse
from splitserve.v1.controller_pb2_grpc import ControllerServicer, add_ControllerServicer_to_server
from splitserve.wire import Wire
from splitserve.worker.assignment import Assignment

logger = logging.getLogger(__name__)
_MAX_BACKOFF_S = 30
_STABLE_S = 30  # a worker that lived this long is replaced at once
# Settings that no worker reads, and that may change while workers are adopted.
_NOT_FOR_WORKERS = {"prefill", "decode", "colocated", "handoff", "handoff_min_tokens"}
_NOT_FOR_WORKERS |= {"pools", "routing_policy", "ttft_slo_ms", "tpot_slo_ms"}
_NOT_FOR_WORKERS |= {"served_model_name", "host", "grpc_port", "http_port", "admin_token"}
_NOT_FOR_WORKERS |= {"ray_address", "controller_address", "worker_addresses"}


class Controller(ControllerServicer):
    def __init__(self, config: Config, on_phase: Callable[[str, str], None]) -> None:
        self._config = config
        self._on_phase = on_phase
        self._gpus = 0 if config.device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
        self._assignments = roster(config, self._gpus)
        self._addresses: dict[str, str] = {}
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Raises StartupError if a worker fails before it has ever been ready."""
        server, _ = Wire(self._config).server(
            *split_address(self._config.controller_address), "--controller-address"
        )
        add_ControllerServicer_to_server(self, server)
        await server.start()
        _kill_actors(keep={self._actor_name(assignment) for assignment in self._assignments})
        keepers = [asyncio.create_task(self._keep_alive(a)) for a in self._assignments]
        try:
            await asyncio.gather(*keepers)
        finally:
            for keeper in keepers:
                keeper.cancel()
            await server.stop(None)

    def stop_workers(self) -> None:
        """Without this they outlive the controller, and the next one adopts them."""
        _kill_actors(keep=set())

    async def Watch(self, request: WatchRequest, context: Any) -> AsyncIterator[WatchResponse]:
        while True:
            changed = self._changed
            members = [
                Member(id=a.id, role=a.role, address=self._addresses.get(a.id, ""))
                for a in self._assignments
            ]
            yield WatchResponse(members=members)
            await changed.wait()

    async def _keep_alive(self, assignment: Assignment) -> None:
        was_ready, backoff_s = False, 0.0
        while True:
            began_s = time.monotonic()
            actor, state = self._actor(assignment), None
            while not (state and state.error):
                try:
                    state = await actor.next_state.remote(state)
                except ray.exceptions.RayError:
                    state = WorkerState("failed", error="its process ended")
                was_ready |= bool(state.address)
                self._publish(assignment.id, state)
            ray.kill(actor)
            if not was_ready:
                raise StartupError(f"{assignment.id} cannot start: {state.error}")
            stable = time.monotonic() - began_s > _STABLE_S
            backoff_s = 0.1 if stable else min(2 * backoff_s + 0.1, _MAX_BACKOFF_S)
            logger.warning("replacing %s: %s", assignment.id, state.error)
            await asyncio.sleep(backoff_s)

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
        }
        home = None if self._config.ray_address else str(Path.home())
        return ray.remote(WorkerActor).options(**options).remote(self._config, assignment, home)

    def _publish(self, worker_id: str, state: WorkerState) -> None:
        self._on_phase(worker_id, state.phase)
        if self._addresses.get(worker_id, "") != state.address:
            self._addresses[worker_id] = state.address
            self._changed.set()
            self._changed = asyncio.Event()


def _kill_actors(keep: set[str]) -> None:
    for name in set(ray.util.list_named_actors()) - keep:
        ray.kill(ray.get_actor(name))
