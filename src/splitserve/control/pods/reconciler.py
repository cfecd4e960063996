"""One round: reads the workers' Deployments and pods, plans, and writes what differs."""

import logging
from dataclasses import dataclass, replace

from splitserve.config import Config
from splitserve.control.pods import objects
from splitserve.control.pods.api import ClusterApi, ConflictError, Json, KubernetesError
from splitserve.control.pods.objects import Deployment
from splitserve.control.pods.plan import (
    Groups,
    Pod,
    assign_jobs,
    counts_of,
    rescale,
    wanted_replicas,
)
from splitserve.core.roles import ROLES, Counts

logger = logging.getLogger(__name__)
_TRIES = 8


@dataclass(frozen=True)
class Round:
    groups: Groups
    pods: list[Pod]  # as planned
    stuck: dict[Pod, str]  # why each does not start


class Reconciler:
    def __init__(self, config: Config, api: ClusterApi) -> None:
        self._config, self._api = config, api
        self._charted: object = None  # what the chart had written at the last round

    def reconcile(self, counts: Counts | None = None) -> Round:
        """With counts, it stores them too. It blocks."""
        for _ in range(_TRIES - 1):
            try:
                return self._try(counts)
            except ConflictError as error:
                logger.debug("planning afresh: %s", error)
        return self._try(counts)

    def _try(self, counts: Counts | None) -> Round:
        deployments = {each.name: each for each in map(Deployment, self._api.worker_deployments())}
        if missing := [role for role in ROLES if role not in deployments]:
            raise KubernetesError(f"the release has no Deployment for {missing[0]} workers")
        groups: Groups = {name: each.group for name, each in deployments.items()}
        raws = {r["metadata"]["name"]: r for r in self._api.pods() if not objects.is_ending(r)}
        seen = [pod for pod in map(objects.read_pod, raws.values()) if pod.group in groups]
        seen = [pod if pod.job in groups else replace(pod, job=pod.group) for pod in seen]

        # Helm writes one Deployment after another, so a change counts once it has stood a round.
        charted = [(groups[role].version, deployments[role].configured) for role in ROLES]
        may_scale = bool(counts) or self._charted in (None, charted)
        if may_scale:
            groups = rescale(groups, seen, counts or self._counts(deployments["decode"], groups))
        pods = assign_jobs(groups, seen)
        for pod in pods:  # first, so that Kubernetes knows which to end
            if pod.name:
                self._write_pod(raws[pod.name], pod)
        if may_scale:
            replicas = wanted_replicas(groups, pods)
            for role in ROLES:
                self._write_size(deployments[role], groups, replicas[role])
        self._charted = charted
        causes = {pod: _hindrance(deployments[pod.group], raws.get(pod.name)) for pod in pods}
        return Round(groups, pods, {pod: why for pod, why in causes.items() if why})

    def _counts(self, deployment: Deployment, groups: Groups) -> Counts:
        """Whoever set them last is right: the chart, an operator, or any autoscaler."""
        now, then = counts_of(groups), deployment.configured_then
        given = deployment.configured
        configured = {role: now[role] if (n := given[role]) is None else n for role in ROLES}
        if then is None:
            return configured
        counts = now if then == given else configured
        if self._config.autoscale_mode == "on":
            autoscaled = configured if self._config.counts_refusal(now) else now
            return autoscaled | {"colocated": counts["colocated"]}
        return counts

    def _write_pod(self, raw: Json, planned: Pod) -> None:
        if patch := objects.pod_patch(raw, planned):
            self._api.patch_pod(planned.name, patch)
        if (job := objects.read_pod(raw).job) != planned.job:
            logger.info("%s changes from %s to %s", planned.name, job, planned.job)

    def _write_size(self, deployment: Deployment, groups: Groups, replicas: int) -> None:
        if patch := deployment.size_patch(groups[deployment.name], replicas):
            deployment = Deployment(self._api.patch_deployment(deployment.raw, patch))
        if patch := deployment.ownership_patch():
            self._api.patch_deployment(deployment.raw, patch)


def _hindrance(deployment: Deployment, raw: Json | None) -> str:
    return objects.hindrance(raw, deployment.pod_wait_s) if raw else deployment.refusal()
