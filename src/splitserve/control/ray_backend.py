"""Numbered workers, on whatever nodes a Ray cluster has."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from splitserve.config import WORKER_SETTINGS, Config, Role
from splitserve.config.roles import ROLES, Counts, count_roles, reassign
from splitserve.control import rank_groups
from splitserve.control.actor_handles import find_or_start
from splitserve.control.allocator import Allocator, fits, worker_number
from splitserve.control.ray_calls import call_ray
from splitserve.control.role_store import (
    Stored,
    forget_roles,
    load_roles,
    resumed_roles,
    save_roles,
)
from splitserve.control.supervisor import Supervisor

_HEAD = "node:__internal_head__"  # the resource that marks a head node
_ROUTERS_SECRETS: dict[str, object] = {"api_key": None, "tenants": {}, "admin_token": None}


class RayBackend:
    outdated = ()  # a worker with other settings is never adopted
    has_pending_pods = False

    def __init__(self, config: Config, on_phase: Callable[[str, str], None]) -> None:
        self.roles: dict[str, Role] = {}
        self.keeper = Supervisor(config, self._actor_name, self._find_or_start, on_phase)
        self._config = config.model_copy(update=_ROUTERS_SECRETS)  # Ray keeps what actors are given
        self._roster = Allocator(config, self._gpus())
        self._sizes: dict[str, int] = {}  # the ranks of each worker that has been desired

    @property
    def is_settled(self) -> bool:
        return self.keeper.is_settled

    @property
    def problems(self) -> dict[str, str]:
        return self.keeper.problems

    async def resume(self) -> None:
        await self._desire(resumed_roles(await call_ray(load_roles), self._config))

    async def run(self) -> None:
        """Raises if a configured worker fails before it is ever ready."""
        await self.keeper.run(must_start=count_roles(self.roles.values()) == self._config.counts)

    async def refusal(self, counts: Counts) -> str | None:
        roster, after = self._roster, self._reassigned(counts)
        if after.keys() <= self.roles.keys():
            return None
        roster.gpus = await call_ray(self._gpus)
        staying = [role for worker, role in after.items() if worker in self.roles]
        staying += [worker.role for worker in roster.pooled.values()]
        if (lack := roster.refusal(counts)) or set(staying) - {"prefill"} or not roster.gpus:
            return lack
        lack = roster.refusal(count_roles((self.roles | after).values()))
        return lack and f"no worker that generates would stay, so none can drain first: {lack}"

    async def scale(self, counts: Counts) -> None:
        await self._desire(self._reassigned(counts))

    def stop_workers(self) -> None:
        """On a joined cluster they would otherwise outlive the controller."""
        for name in ray.util.list_named_actors():
            ray.kill(ray.get_actor(name))
        rank_groups.release_all_but(())
        forget_roles()

    def _reassigned(self, counts: Counts) -> dict[str, Role]:
        def need(worker: str) -> tuple[bool, bool, int]:
            return worker in self.problems, not self.keeper.is_ready(worker), worker_number(worker)

        roles, ranks = {w: self.roles[w] for w in sorted(self.roles, key=need)}, self._config.ranks
        leaving = {w: self._sizes[w] for w in sorted(self.keeper.leaving, key=worker_number)}
        return reassign(roles, counts, ranks, leaving if len(set(map(ranks, ROLES))) > 1 else None)

    async def _desire(self, roles: dict[str, Role]) -> None:
        roles = {worker: roles[worker] for worker in sorted(roles, key=worker_number)}
        await call_ray(save_roles, Stored(roles, self._config.counts))
        self.roles = roles
        roles = roles | {id: worker.role for id, worker in self._roster.pooled.items()}
        self._roster.divide(roles)
        self._sizes |= {worker: self._config.ranks(role) for worker, role in roles.items()}
        self.keeper.desire(roles)

    def _gpus(self) -> list[int]:
        """Of each machine that has any."""
        gpus = [_gpus_of(node) for node in ray.nodes() if node["Alive"]]
        return [] if self._config.device == "cpu" else [count for count in gpus if count]

    def _actor_name(self, worker_id: str) -> str:
        """It holds the settings and the size, so that a worker with others is never adopted."""
        settings = self._config.model_dump_json(include=WORKER_SETTINGS, exclude_defaults=True)
        settings += str(self._sizes[worker_id])
        if pooled := self._roster.pooled.get(worker_id):
            pool = self._config.pools[pooled.pool]
            settings += pool.model_dump_json(exclude={"workers"}, exclude_defaults=True)
        return f"{worker_id}-{hashlib.sha256(settings.encode()).hexdigest()[:12]}"

    def _find_or_start(self, worker_id: str, role: Role) -> Any:
        assignment, has_gpus = self._roster.assignment(worker_id, role), bool(self._roster.gpus)
        sizes = {worker: self._sizes[worker] for worker in self.keeper.desired if has_gpus}
        # Small workers that came first could leave no machine with room for a large one.
        larger = [worker for worker, ranks in sizes.items() if ranks > assignment.ranks]
        rank_groups.give_way([self._actor_name(worker) for worker in larger])
        return find_or_start(
            self._actor_name(worker_id),
            self._config,
            assignment,
            _off_the_head(list(sizes.values())),
            home=None if self._config.ray_address else str(Path.home()),
            # Rounded down to Ray's precision, so that the shares of one GPU never exceed it.
            gpus=10_000 // assignment.neighbours / 10_000 if has_gpus else 0,
        )


def _off_the_head(needed_gpus: list[int]) -> dict[str, str]:
    """A worker there would be lost with it. The head is used only if it cannot be spared."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    heads = [node["NodeID"] for node in nodes if _HEAD in node["Resources"]]
    gpus = [_gpus_of(node) for node in nodes if node["NodeID"] not in heads]
    if heads and gpus and fits(needed_gpus, gpus):
        return {"ray.io/node-id": f"!in({','.join(heads)})"}
    return {}


def _gpus_of(node: dict[str, Any]) -> int:
    return int(node["Resources"].get("GPU", 0))
