"""A worker in each pod of a RayCluster, with the pod's name as its id."""

import asyncio
import logging
from collections import Counter
from typing import Any

from splitserve.config import Config, Role
from splitserve.control.actor_handles import find_or_start
from splitserve.control.pods.api import ClusterApi, KubernetesError
from splitserve.control.pods.node import POD_LABEL
from splitserve.control.pods.plan import Pod, is_outdated, is_replaced
from splitserve.control.pods.reconciler import Reconciler, Round
from splitserve.control.supervisor import Supervisor
from splitserve.core.roles import Counts
from splitserve.core.tasks import first_to_end
from splitserve.worker.slot import WorkerSlot

logger = logging.getLogger(__name__)
_ROUND_S = 1


class PodBackend:
    def __init__(self, config: Config, api: ClusterApi) -> None:
        self.supervisor = Supervisor(config, _actor_name, self._find_or_start, _log_phase)
        self._reconciler = Reconciler(config, api, self.supervisor)
        self._round = Round({}, [], {})
        self._reconciling = asyncio.Lock()
        self._outage = ""  # why the last round failed
        self._failures: dict[tuple[str, str], str] = {}  # by job and version, to outlive a pod
        self._pools: dict[str, str] = {}  # by pod

    @property
    def roles(self) -> dict[str, Role]:
        groups = self._round.groups
        return {
            name: groups[pod.job].role
            for name, pod in self._staying().items()
            if groups[pod.job].is_scaled and not is_replaced(pod, groups)
        }

    @property
    def is_settled(self) -> bool:
        groups = self._round.groups
        pods = [p for p in self._round.pods if p.job in groups and groups[p.job].is_scaled]
        return not self._outage and all(map(self._is_in_place, pods))

    @property
    def problems(self) -> dict[str, str]:
        problems = {"": self._outage} if self._outage else {}
        for name, pod in self._staying().items():
            failure = "" if pod.is_ready else self._failures.get((pod.job, pod.version))
            if (
                problem := self._round.stuck.get(pod)
                or self.supervisor.problems.get(name)
                or failure
            ):
                problems[name] = problem
        return problems

    @property
    def outdated(self) -> set[str]:
        return {pod.name for pod in self._round.pods if is_outdated(pod, self._round.groups)}

    @property
    def has_pending_pods(self) -> bool:
        return not all(map(self._is_in_place, self._round.pods))

    async def resume(self) -> None:
        while not await self._try_round():  # noqa: ASYNC110
            await asyncio.sleep(_ROUND_S)

    async def run(self) -> None:
        async def poll() -> None:
            while True:
                await asyncio.sleep(_ROUND_S)
                await self._try_round()

        leaving = [pod.name for pod in self._round.pods if pod.name and pod.is_leaving]
        await first_to_end(self.supervisor.run(must_start=False, leaving=leaving), poll())

    async def refusal(self, counts: Counts) -> str | None:
        return None  # only the scheduler can tell, and a pod that waits may bring a new machine

    async def scale(self, counts: Counts) -> None:
        self._failures.clear()
        await self._reconcile(counts)

    async def _try_round(self) -> bool:
        """Without Kubernetes, the workers are kept as they were."""
        try:
            await self._reconcile(None)
        except KubernetesError as error:
            if not self._outage:
                logger.warning("%s", error)
            self._outage = str(error)
            self.supervisor.announce()
        return not self._outage

    async def _reconcile(self, counts: Counts | None) -> None:
        async with self._reconciling:
            self._round = await asyncio.to_thread(self._reconciler.reconcile, counts)
        self._outage, groups = "", self._round.groups
        for pod in self._round.pods:
            stuck = self._round.stuck.get(pod) if pod.crashes else None
            if problem := self.supervisor.problems.get(pod.name) or stuck:
                self._failures[pod.job, pod.version] = problem
            elif pod.is_ready and pod.ready_s < 2 * _ROUND_S:
                self._failures.pop((pod.job, pod.version), None)
        jobs = {p.name: groups[p.job] for p in self._round.pods if p.name and not p.is_leaving}
        self._pools = {name: job.pool for name, job in jobs.items()}
        canaries = {name for name, job in jobs.items() if job.is_canary}
        self.supervisor.desire({name: jobs[name].role for name in sorted(jobs)}, canaries)

    def _staying(self) -> dict[str, Pod]:
        """Those that are yet to be made get names to go by."""
        pods, vacancies = {}, Counter[str]()
        for pod in (pod for pod in self._round.pods if not pod.is_leaving):
            vacancies[pod.job] += not pod.name
            pods[pod.name or f"new-{pod.job}-{vacancies[pod.job]}"] = pod
        return pods

    def _is_in_place(self, pod: Pod) -> bool:
        if pod.is_leaving:
            return pod.is_drained
        is_old = is_outdated(pod, self._round.groups)
        return pod.is_ready and self.supervisor.holds(pod.name) and not is_old

    def _find_or_start(self, worker_id: str, role: Role) -> Any:
        """Ray holds it back until that pod's node has joined."""
        ranks = next((pod.ranks for pod in self._round.pods if pod.name == worker_id), 1)
        pool = self._pools.get(worker_id, "")
        slot = WorkerSlot(id=worker_id, role=role, pool=pool, host="", ranks=ranks)
        return find_or_start(_actor_name(worker_id), None, slot, {POD_LABEL: worker_id})


def _actor_name(worker_id: str) -> str:
    return f"{worker_id}-actor"


def _log_phase(worker_id: str, phase: str) -> None:
    logger.info("%s: %s", worker_id, phase)
