"""The back end that runs numbered workers on whatever nodes a Ray cluster has."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.experimental import internal_kv

from splitserve.config import WORKER_SETTINGS, Config, Role
from splitserve.control import rank_groups
from splitserve.control.actor_handles import find_or_start
from splitserve.control.allocator import Allocator, fits
from splitserve.control.ray_calls import call_ray
from splitserve.control.supervisor import Supervisor
from splitserve.core.errors import StartupError
from splitserve.core.roles import ROLES, Counts, count_roles, reassign

_HEAD = "node:__internal_head__"  # the resource that marks a head node
_ROUTERS_SECRETS: dict[str, object] = {"api_key": None, "tenants": {}, "admin_token": None}
_STORE_VERSION = 1
_STORE_NAMESPACE = "splitserve"


class StoredRoles(NamedTuple):
    """It is kept in the key-value store of Ray's head, so it lasts as long as the workers do."""

    roles: dict[str, Role]  # by worker, apart from those of pools
    configured: Counts  # the counts in the configuration at that time


class RayBackend:
    outdated = ()  # a worker with other settings is never adopted
    has_pending_pods = False

    def __init__(self, config: Config, on_phase: Callable[[str, str], None]) -> None:
        self.roles: dict[str, Role] = {}
        self.supervisor = Supervisor(config, self._actor_name, self._find_or_start, on_phase)
        self._config = config.model_copy(update=_ROUTERS_SECRETS)  # Ray keeps what actors are given
        self._allocator = Allocator(config, self._gpus())
        self._sizes: dict[str, int] = {}  # the ranks of each worker that has been desired

    @property
    def is_settled(self) -> bool:
        return self.supervisor.is_settled

    @property
    def problems(self) -> dict[str, str]:
        return self.supervisor.problems

    async def resume(self) -> None:
        await self._desire(resumed_roles(await call_ray(_load_roles), self._config))

    async def run(self) -> None:
        """Raises if a configured worker fails before it is ever ready."""
        await self.supervisor.run(
            must_start=count_roles(self.roles.values()) == self._config.counts
        )

    async def refusal(self, counts: Counts) -> str | None:
        allocator = self._allocator
        after = self._reassigned(counts)
        if after.keys() <= self.roles.keys():
            return None
        allocator.gpus = await call_ray(self._gpus)
        if lack := allocator.refusal(counts):
            return lack
        staying = {role for worker, role in after.items() if worker in self.roles}
        staying |= {worker.role for worker in allocator.pooled.values()}
        if staying - {"prefill"} or not allocator.gpus:
            return None
        # The old workers hold their GPUs until a new one generates, so all must fit at once.
        if lack := allocator.refusal(count_roles((self.roles | after).values())):
            return f"no worker that generates would stay, so none can drain first: {lack}"
        return None

    async def scale(self, counts: Counts) -> None:
        await self._desire(self._reassigned(counts))

    def stop_workers(self) -> None:
        """On a joined cluster they would otherwise outlive the controller."""
        for name in ray.util.list_named_actors():
            ray.kill(ray.get_actor(name))
        rank_groups.release_all_but(())
        internal_kv._internal_kv_del(_store_key(), namespace=_STORE_NAMESPACE)

    def _reassigned(self, counts: Counts) -> dict[str, Role]:
        def dispensability(worker: str) -> tuple[bool, bool, int]:
            return worker in self.problems, not self.supervisor.is_ready(worker), _number(worker)

        roles = {worker: self.roles[worker] for worker in sorted(self.roles, key=dispensability)}
        leaving = {}
        if len(set(map(self._config.ranks, ROLES))) > 1:
            leaving = {w: self._sizes[w] for w in sorted(self.supervisor.leaving, key=_number)}
        return reassign(roles, counts, self._config.ranks, leaving)

    async def _desire(self, roles: dict[str, Role]) -> None:
        roles = {worker: roles[worker] for worker in sorted(roles, key=_number)}
        await call_ray(_save_roles, StoredRoles(roles, self._config.counts))
        self.roles = roles
        roles = roles | {id: worker.role for id, worker in self._allocator.pooled.items()}
        self._allocator.divide(roles)
        self._sizes |= {worker: self._config.ranks(role) for worker, role in roles.items()}
        self.supervisor.desire(roles)

    def _gpus(self) -> list[int]:
        """The number of GPUs on each machine that has any."""
        gpus = [_gpus_of(node) for node in ray.nodes() if node["Alive"]]
        return [] if self._config.device == "cpu" else [count for count in gpus if count]

    def _actor_name(self, worker_id: str) -> str:
        """It holds the settings and the size, so that a worker with others is never adopted."""
        settings = self._config.model_dump_json(include=WORKER_SETTINGS, exclude_defaults=True)
        settings += str(self._sizes[worker_id])
        if pooled := self._allocator.pooled.get(worker_id):
            pool = self._config.pools[pooled.pool]
            settings += pool.model_dump_json(exclude={"workers"}, exclude_defaults=True)
        return f"{worker_id}-{hashlib.sha256(settings.encode()).hexdigest()[:12]}"

    def _find_or_start(self, worker_id: str, role: Role) -> Any:
        slot = self._allocator.slot(worker_id, role)
        has_gpus = bool(self._allocator.gpus)
        sizes = {worker: self._sizes[worker] for worker in self.supervisor.desired if has_gpus}
        # Small workers that came first could leave no machine with room for a large one.
        larger = [worker for worker, ranks in sizes.items() if ranks > slot.ranks]
        rank_groups.await_placement([self._actor_name(worker) for worker in larger])
        return find_or_start(
            self._actor_name(worker_id),
            self._config,
            slot,
            _off_the_head(list(sizes.values())),
            home=None if self._config.ray_address else str(Path.home()),
            # Rounded down to Ray's precision, so that the shares of one GPU never exceed it.
            gpus=10_000 // slot.neighbours / 10_000 if has_gpus else 0,
        )


def _off_the_head(needed_gpus: list[int]) -> dict[str, str]:
    """Labels that keep a worker off the head, with which it would die, if others have room."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    heads = [node["NodeID"] for node in nodes if _HEAD in node["Resources"]]
    gpus = [_gpus_of(node) for node in nodes if node["NodeID"] not in heads]
    if heads and gpus and fits(needed_gpus, gpus):
        return {"ray.io/node-id": f"!in({','.join(heads)})"}
    return {}


def _gpus_of(node: dict[str, Any]) -> int:
    return int(node["Resources"].get("GPU", 0))


def _number(worker_id: str) -> int:
    return int(worker_id.rpartition("-")[2])


def resumed_roles(stored: StoredRoles | None, config: Config) -> dict[str, Role]:
    roles, configured = stored or StoredRoles({}, {})
    counts = config.resumed_counts(count_roles(roles.values()), configured)
    return reassign(roles, counts, config.ranks)


def _load_roles() -> StoredRoles | None:
    if not (text := internal_kv._internal_kv_get(_store_key(), namespace=_STORE_NAMESPACE)):
        return None
    values = json.loads(text)
    if (version := values["version"]) != _STORE_VERSION:
        raise StartupError(
            f"the roles stored in Ray have version {version}; this release reads {_STORE_VERSION}"
        )
    return StoredRoles(values["roles"], values["configured"])


def _save_roles(stored: StoredRoles) -> None:
    text = json.dumps({"version": _STORE_VERSION, **stored._asdict()})
    internal_kv._internal_kv_put(_store_key(), text.encode(), namespace=_STORE_NAMESPACE)


def _store_key() -> bytes:
    return f"roles/{ray.get_runtime_context().namespace}".encode()
