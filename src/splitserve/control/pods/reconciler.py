"""One round: reads the RayCluster and its pods, plans, and writes what differs."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from splitserve.config import Config
from splitserve.control.pods import objects
from splitserve.control.pods.api import ClusterApi, ConflictError, Json, KubernetesError
from splitserve.control.pods.plan import Group, Pod, PodPlan, is_deletable, is_outdated, plan
from splitserve.core.roles import Counts, describe_counts

logger = logging.getLogger(__name__)
_TRIES = 8


class Workers(Protocol):
    @property
    def crashes(self) -> Mapping[str, int]: ...

    def is_gone(self, worker_id: str) -> bool: ...


@dataclass(frozen=True)
class Round:
    groups: dict[str, Group]
    pods: list[Pod]  # as planned
    stuck: dict[Pod, str]  # why each does not start


class Reconciler:
    def __init__(self, config: Config, api: ClusterApi, workers: Workers) -> None:
        self._config, self._api, self._workers = config, api, workers
        self._since_s: dict[tuple[str, str], float] = {}  # when each fact was first seen

    def reconcile(self, counts: Counts | None = None) -> Round:
        """With counts, it stores them too. It blocks."""
        for _ in range(_TRIES - 1):
            try:
                return self._try(counts)
            except ConflictError as error:
                logger.debug("planning afresh: %s", error)
        return self._try(counts)

    def _try(self, counts: Counts | None) -> Round:
        cluster = objects.RayClusterObject(self._api.cluster())
        if cluster.configured != self._config.counts:
            # Helm is replacing this controller, which would undo what the next one is to do.
            raise KubernetesError(
                f"the RayCluster is now configured for {describe_counts(cluster.configured)}, "
                "and awaits that release's controller"
            )
        counts = counts or cluster.counts(self._config)
        cluster = self._patch(cluster, cluster.counts_patch(counts))
        found = self._api.pods()
        raws = objects.of_type("worker", found)
        groups, seen = cluster.groups(counts), self._look(cluster, raws)
        planned = plan(groups, seen, cluster.patience)
        self._write_pods({pod.name: pod for pod in seen}, planned, raws)
        cluster = self._patch(cluster, cluster.groups_patch(planned))
        cluster = self._patch(cluster, cluster.ownership_patch())
        stable = (p for p in seen if not (p.job in groups and groups[p.job].is_canary))
        is_calm = all(p.is_ready and not (p.is_leaving or is_outdated(p, groups)) for p in stable)
        _replace_head(self._api, cluster, found, is_calm)
        wait_s = cluster.patience.pod_wait_s
        causes = {pod: _hindrance(pod, raws.get(pod.name), wait_s) for pod in planned.pods}
        return Round(groups, planned.pods, {pod: why for pod, why in causes.items() if why})

    def _look(self, cluster: objects.RayClusterObject, raws: dict[str, Json]) -> list[Pod]:
        """Ages are by this process's clock, which no other machine's can disagree with."""
        now_s, before, self._since_s = time.monotonic(), self._since_s, {}

        def age_s(subject: str, fact: str, is_true: bool) -> float:
            if is_true:
                self._since_s[subject, fact] = before.get((subject, fact), now_s - 1e-3)
            return now_s - self._since_s.get((subject, fact), now_s)

        pods = [cluster.read_pod(raw) for raw in raws.values()]
        return [
            replace(
                pod,
                is_drained=pod.is_drained or self._workers.is_gone(pod.name),
                crashes=max(pod.crashes, self._workers.crashes.get(pod.name, 0)),
                ready_s=age_s(pod.name, "ready", pod.is_ready),
                unplaced_s=age_s(pod.name, "unplaced", "nodeName" not in raws[pod.name]["spec"]),
            )
            for pod in pods
        ] + [
            replace(vacancy, unplaced_s=age_s(vacancy.group, "vacant", True))
            for vacancy in cluster.vacancies(pods)
        ]

    def _write_pods(self, seen: dict[str, Pod], planned: PodPlan, raws: dict[str, Json]) -> None:
        for pod in (pod for pod in planned.pods if pod.name):
            if labels := objects.changed_labels(seen[pod.name], pod):
                self._api.label_pod(pod.name, labels)
                logger.info("%s %s", pod.name, _describe(seen[pod.name], pod))
            is_deleted = "deletionTimestamp" in raws[pod.name]["metadata"]
            if pod.is_aside and is_deletable(pod) and not is_deleted:  # KubeRay no longer sees it
                self._api.delete_pod(pod.name)

    def _patch(self, cluster: objects.RayClusterObject, patch: Json) -> objects.RayClusterObject:
        return (
            objects.RayClusterObject(self._api.patch_cluster(cluster.raw, patch))
            if patch
            else cluster
        )


def mend_head(api: ClusterApi) -> None:
    """While there is no Ray to join: an upgrade may hold the cure, and KubeRay applies none."""
    try:
        cluster = objects.RayClusterObject(api.cluster())
        _replace_head(api, cluster, api.pods(), is_calm=False)
        if patch := cluster.ownership_patch():
            api.patch_cluster(cluster.raw, patch)
    except KubernetesError as error:
        logger.debug("%s", error)


def _replace_head(
    api: ClusterApi, cluster: objects.RayClusterObject, found: list[Json], is_calm: bool
) -> None:
    for name, head in objects.of_type("head", found).items():
        if cluster.is_replaceable_head(head, is_calm):
            logger.info("replacing Ray's head, which is outdated")
            api.delete_pod(name)


def _describe(seen: Pod, planned: Pod) -> str:
    if planned.is_leaving:
        return f"is to go, after {planned.crashes} crashes" if planned.crashes else "is to go"
    if planned.is_aside != seen.is_aside:
        return f"has version {planned.version}, and serves until its successor does"
    return f"changes from {seen.job} to {planned.job}" if seen.job != planned.job else "is ready"


def _hindrance(pod: Pod, raw: Json | None, pod_wait_s: float) -> str:
    if pod.unplaced_s <= pod_wait_s:
        cause = objects.stuck_container(raw) if raw else ""
        return f"{pod.name} cannot start: {cause}" if cause else ""
    if not raw:
        return f"KubeRay makes no {pod.group} pod: see the RayCluster's events, and the quotas"
    cause = objects.condition(raw, "PodScheduled").get("message", "it is not scheduled")
    return f"{pod.name} has no machine: {cause}"
