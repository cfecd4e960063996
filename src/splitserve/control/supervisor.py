"""Keeps each desired worker alive and in its role, and drains the others."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Collection
from typing import Any

import grpc
import ray

from splitserve.config import Config, Role
from splitserve.control import rank_groups
from splitserve.control.actor import WorkerState
from splitserve.control.actor_handles import fail_if_unplaced, follow, kill
from splitserve.control.children import next_backoff_s
from splitserve.control.ray_calls import call_ray
from splitserve.core.errors import StartupError
from splitserve.core.stall_watchdog import FATAL_TIMEOUTS
from splitserve.core.tasks import first_to_end
from splitserve.rpc.channels import Channels
from splitserve.rpc.role_call import change_role

logger = logging.getLogger(__name__)
_RETRY_S = 0.5  # before a failed role change is tried again


class Supervisor:
    def __init__(
        self,
        config: Config,
        actor_name: Callable[[str], str],  # the worker's id, a dash, and a suffix with no dash
        find_or_start: Callable[[str, Role], Any],
        on_phase: Callable[[str, str], None],
        kills_silent: bool = True,  # rather than leave a frozen worker to its pod
    ) -> None:
        self.desired: dict[str, Role] = {}  # pools included
        self.problems: dict[str, str] = {}  # why workers have failed to start
        self.changed = asyncio.Event()  # set at each change, and then replaced by a new one
        self._name, self._find_or_start, self._on_phase = actor_name, find_or_start, on_phase
        self._channels = Channels(config)
        self._timeout_s = config.liveness_timeout_s
        self._silence_s = FATAL_TIMEOUTS * config.liveness_timeout_s if kills_silent else math.inf
        self._drain_limit_s = 2 * config.drain_timeout_s
        self._states: dict[str, WorkerState] = {}  # of the workers that have an actor
        self._held: dict[str, Role] = {}  # the roles that workers have confirmed
        self._canaries: Collection[str] = ()  # a canary never stands in for a stable worker
        self._kept: set[str] = set()  # the workers that a task looks after
        self._retiring: set[str] = set()  # the names of earlier actors that are draining
        self._drains = 0  # how many are under way
        self._is_stopping = False  # so that even the last worker drains

    @property
    def is_settled(self) -> bool:
        return self._states.keys() == self.desired.keys() and all(map(self.holds, self.desired))

    @property
    def leaving(self) -> set[str]:
        """The workers that are no longer desired, and not yet gone."""
        return self._kept - self.desired.keys()

    def holds(self, worker_id: str) -> bool:
        """Whether the worker is ready and has its desired role."""
        return self.is_ready(worker_id) and self._held.get(worker_id) == self.desired.get(worker_id)

    def address(self, worker_id: str) -> str:
        """It is empty until the worker is warm."""
        return self._states.get(worker_id, WorkerState()).address

    def is_ready(self, worker_id: str) -> bool:
        """Whether the worker is warm and not draining."""
        return self._states.get(worker_id, WorkerState()).phase == "ready"

    def desire(self, roles: dict[str, Role], canaries: Collection[str] = ()) -> None:
        self.desired, self._canaries = roles, canaries
        self.problems = {id: text for id, text in self.problems.items() if id in roles}
        self.announce()

    def announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.changed.wait()

    async def drain_all(self) -> None:
        """With no peer to move to, each worker finishes its streams in place."""
        self._is_stopping = True
        self.desire({})
        await self.until(lambda: not self._states)

    async def run(self, must_start: bool) -> None:
        """With `must_start`, it raises if a worker desired by now fails before it is ever ready."""
        first = {self._name(worker_id): worker_id for worker_id in self.desired}
        found = set(await call_ray(ray.util.list_named_actors))
        await call_ray(rank_groups.release_all_but, found)  # their ranks ended with no controller
        self._retiring = found - first.keys()

        def keep(worker_id: str, is_adopted: bool, must_start: bool) -> None:
            self._kept.add(worker_id)
            if is_adopted:
                self._states[worker_id] = WorkerState("")
            group.create_task(self._keep(worker_id, is_adopted, must_start))

        try:
            async with asyncio.TaskGroup() as group:
                for name in self._retiring:
                    group.create_task(self._retire(name))
                for name, worker_id in first.items():
                    keep(worker_id, name in found, must_start)
                while True:
                    for worker_id in self.desired.keys() - self._kept:
                        keep(worker_id, is_adopted=False, must_start=False)
                    await self.changed.wait()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _retire(self, name: str) -> None:
        """Drains an actor of an earlier controller, which had more workers or other settings."""
        with contextlib.suppress(ValueError):  # it has ended by itself
            actor = await call_ray(ray.get_actor, name)
            await first_to_end(
                self._drain(name.rpartition("-")[0], actor),
                follow(actor, lambda _: None, True, self._silence_s),
            )
            await call_ray(ray.kill, actor)
        await call_ray(rank_groups.release, name)
        self._retiring.remove(name)
        self.announce()

    async def _keep(self, worker_id: str, is_adopted: bool, must_start: bool) -> None:
        """Replaces the worker's actor whenever it ends, for as long as the worker is desired."""
        name = self._name(worker_id)
        backoff_s = 0.0
        await self.until(lambda: name not in self._retiring)
        while is_adopted or worker_id in self.desired:
            began_s = time.monotonic()
            state = await self._live_once(worker_id, is_adopted)
            lived_s = time.monotonic() - began_s
            was_drained = state.phase == "stopped"
            if worker_id not in self.desired:
                self._on_phase(worker_id, "drained")
            elif state.was_ready or was_drained or is_adopted:
                logger.warning("replacing %s: %s", worker_id, state.end)
            else:
                self.problems[worker_id] = problem = f"{worker_id} cannot start: {state.end}"
                if must_start:
                    raise StartupError(problem)
                logger.error("%s", problem)
            self.announce()
            is_adopted = False
            if state.was_ready or was_drained:
                must_start = False
            backoff_s = next_backoff_s(backoff_s, lived_s, was_drained)
            await asyncio.sleep(backoff_s)
        self._kept.remove(worker_id)

    async def _live_once(self, worker_id: str, is_adopted: bool) -> WorkerState:
        """Follows one actor from its start to its end, and gives its last state."""

        def publish(state: WorkerState) -> None:
            if state != self._states[worker_id]:
                self._states[worker_id] = state
                self._on_phase(worker_id, state.phase)
                if state.address:
                    self.problems.pop(worker_id, None)
                self.announce()

        def is_stuck() -> bool:
            return not (self._states[worker_id].phase or self._drains)  # a drain frees GPUs

        self._states[worker_id] = WorkerState("")
        role = self.desired.get(worker_id, "decode")
        name = self._name(worker_id)
        actor = await call_ray(self._find_or_start, worker_id, role)
        await first_to_end(
            follow(actor, publish, is_adopted, self._silence_s),
            self._steer(worker_id, actor, is_adopted),
            fail_if_unplaced(name, publish, is_stuck),
        )
        self._held.pop(worker_id, None)
        await call_ray(kill, name, actor)
        return self._states.pop(worker_id)

    async def _steer(self, worker_id: str, actor: Any, is_adopted: bool) -> None:
        """Tells the worker each new role. Returns after draining it, if it is no longer desired."""
        await self.until(lambda: not is_adopted or bool(self._states[worker_id].phase))
        while True:
            await self.until(lambda: self._is_due(worker_id))
            self._held.pop(worker_id, None)
            if not (role := self.desired.get(worker_id)):
                if self._states[worker_id].phase:  # else it may have no node at all
                    await self._drain(worker_id, actor)
                self._states[worker_id] = WorkerState("stopped", end="it was not wanted")
                return
            try:
                await change_role(self._channels, self.address(worker_id), role, self._timeout_s)
            except grpc.aio.AioRpcError as error:
                logger.warning("%s has not become %s: %s", worker_id, role, error.code().name)
                await asyncio.sleep(_RETRY_S)
            else:
                self._held[worker_id] = role
                self.announce()

    async def _drain(self, worker_id: str, actor: Any) -> None:
        """Returns only once the drain is overdue. The caller cancels it when the actor ends."""
        logger.info("draining %s, which is no longer wanted", worker_id)
        actor.drain.remote()
        self._drains += 1
        try:
            await asyncio.sleep(self._drain_limit_s)
        finally:
            self._drains -= 1

    def _is_due(self, worker_id: str) -> bool:
        """Whether to change its role or drain it now. Another worker must generate first."""
        role = self.desired.get(worker_id)
        if self._is_stopping or not self.address(worker_id):
            return not role
        if role and role == self._held.get(worker_id):
            return False
        if role in ("decode", "colocated"):
            return True
        return any(
            held != "prefill" and self.desired.get(other, "prefill") != "prefill"
            for other, held in self._held.items()
            if self.is_ready(other) and other not in self._canaries
        )
