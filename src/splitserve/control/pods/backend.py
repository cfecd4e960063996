"""A worker in each pod of the chart's Deployments, with the pod's name as its id."""

import asyncio
import logging
from collections import Counter
from dataclasses import replace
from typing import Any

from splitserve.config import Config, Role
from splitserve.control.actor_handles import find_or_start
from splitserve.control.pods.api import ClusterApi, KubernetesError
from splitserve.control.pods.lost_nodes import report_lost_nodes
from splitserve.control.pods.node import POD_LABEL
from splitserve.control.pods.plan import Pod, is_outdated
from splitserve.control.pods.reconciler import Reconciler, Round
from splitserve.control.supervisor import Supervisor
from splitserve.core.roles import ROLES, Counts
from splitserve.core.tasks import first_to_end
from splitserve.worker.slot import WorkerSlot

logger = logging.getLogger(__name__)
_ROUND_S = 1


class PodBackend:
    def __init__(self, config: Config, api: ClusterApi) -> None:
        self.supervisor = Supervisor(
            config, _actor_name, self._find_or_start, _log_phase, kills_silent=False
        )
        self._api, self._reconciler = api, Reconciler(config, api)
        self._round = Round({}, [], {})
        self._reconciling = asyncio.Lock()
        self._outage = ""  # why the last round failed

    @property
    def roles(self) -> dict[str, Role]:
        return {
            name: self._round.groups[pod.job].role
            for name, pod in self._by_name().items()
            if pod.group in ROLES and not pod.is_surplus
        }

    @property
    def is_settled(self) -> bool:
        pods = [pod for pod in self._round.pods if pod.group in ROLES]
        return not self._outage and all(map(self._is_in_place, pods))

    @property
    def problems(self) -> dict[str, str]:
        problems = {"": self._outage} if self._outage else {}
        for name, pod in self._by_name().items():
            if problem := self._round.stuck.get(pod) or self.supervisor.problems.get(name):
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

        await first_to_end(
            self.supervisor.run(must_start=False), poll(), report_lost_nodes(self._api)
        )

    async def refusal(self, counts: Counts) -> str | None:
        return None  # only the scheduler can tell, and a pod that waits may bring a new machine

    async def scale(self, counts: Counts) -> None:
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
        self._outage = ""
        jobs = {pod.name: self._round.groups[pod.job] for pod in self._round.pods if pod.name}
        canaries = {name for name, job in jobs.items() if job.is_canary}
        self.supervisor.desire({name: jobs[name].role for name in sorted(jobs)}, canaries)

    def _by_name(self) -> dict[str, Pod]:
        """Those that are yet to be made get names to go by."""
        pods, vacancies = {}, Counter[str]()
        for pod in self._round.pods:
            vacancies[pod.job] += not pod.name
            pods[pod.name or f"new-{pod.job}-{vacancies[pod.job]}"] = pod
        return pods

    def _is_in_place(self, pod: Pod) -> bool:
        is_to_go = pod.is_surplus or is_outdated(pod, self._round.groups)
        return pod.is_ready and self.supervisor.holds(pod.name) and not is_to_go

    def _find_or_start(self, worker_id: str, role: Role) -> Any:
        """Ray holds it back until that pod's node has joined."""
        slot, current = WorkerSlot(id=worker_id, role=role, host=""), self._round
        if pod := next((pod for pod in current.pods if pod.name == worker_id), None):
            slot = replace(slot, pool=current.groups[pod.group].pool, ranks=pod.ranks)
        return find_or_start(_actor_name(worker_id), None, slot, {POD_LABEL: worker_id})


def _actor_name(worker_id: str) -> str:
    return f"{worker_id}-actor"


def _log_phase(worker_id: str, phase: str) -> None:
    logger.info("%s: %s", worker_id, phase)
