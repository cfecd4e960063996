"""One round: reads the workers' Deployments and pods, plans, and writes what differs."""

import logging
import os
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
    within_bounds,
)
from splitserve.core.errors import SplitserveError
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
        self._own_pod = os.environ.get("POD_NAME")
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
        scaled = [deployments[role] for role in ROLES]
        groups: Groups = {name: each.group for name, each in deployments.items()}
        raws = {r["metadata"]["name"]: r for r in self._api.pods() if not objects.is_ending(r)}
        if self._own_pod and self._own_pod not in raws:
            # With no kubelet to end it, it would keep its routers from its successor.
            raise SplitserveError("this controller's pod has been deleted")
        seen = [pod for pod in map(objects.read_pod, raws.values()) if pod.group in groups]
        seen = [pod if pod.job in groups else replace(pod, job=pod.group) for pod in seen]

        # Helm writes one Deployment after another, so a change counts once it has stood a round.
        charted = [(each.group.version, each.configured) for each in scaled]
        may_scale = bool(counts) or self._charted in (None, charted)
        if may_scale:
            groups = rescale(groups, seen, counts or self._counts(scaled, groups))
        pods = assign_jobs(groups, seen)
        for pod in pods:  # first, so that Kubernetes knows which to end
            if pod.name:
                self._write_pod(raws[pod.name], pod)
        if may_scale:
            replicas = wanted_replicas(groups, pods)
            for each in scaled:
                self._write_size(each, groups, replicas[each.name])
        self._charted = charted
        causes = {pod: _hindrance(deployments[pod.group], raws.get(pod.name)) for pod in pods}
        return Round(groups, pods, {pod: why for pod, why in causes.items() if why})

    def _counts(self, scaled: list[Deployment], groups: Groups) -> Counts:
        """Whoever set them last is right: the chart, an operator, or any autoscaler."""
        now, given = counts_of(groups), scaled[0].configured
        configured = {role: now[role] if (n := given[role]) is None else n for role in ROLES}
        if any(each.configured_then is None for each in scaled):
            return configured
        # Any of them, since a round may have ended between its writes.
        is_changed = any(each.configured_then != each.configured for each in scaled)
        counts = configured if is_changed else now
        if self._config.autoscale_mode == "on":
            autoscaled = within_bounds(now, configured, *self._config.worker_bounds)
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
