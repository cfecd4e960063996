"""What the chart and the controller keep on a RayCluster and its pods."""

import json
from dataclasses import replace

from splitserve.config import Config
from splitserve.control.pods.api import MANAGER, Json
from splitserve.control.pods.plan import Group, Patience, Pod, PodPlan
from splitserve.core.errors import StartupError
from splitserve.core.roles import ROLES, Counts, count_roles

_VERSION = 1
# Annotations of the RayCluster.
_CHART = "splitserve/chart"
_COUNTS = "splitserve/counts"
# Labels of its pods.
_GROUP = "splitserve/group"
_JOB = "splitserve/job"
_LEAVING = "splitserve/leaving"
_REVISION = "splitserve/version"
_SERVED = "splitserve/served"
_RANKS = "splitserve/ranks"
_RAY_GROUP = "ray.io/group"
_ASIDE = "set-aside"  # the Ray group of a pod that KubeRay should not count
_CRASH_LOOP = "CrashLoopBackOff"
_NOT_HELM = (MANAGER, "kuberay-operator")


class RayClusterObject:
    def __init__(self, raw: Json) -> None:
        self.raw = raw
        if not (chart := self._annotation(_CHART)):
            raise StartupError(f"the RayCluster {raw['metadata']['name']} is not the chart's")
        self.patience = Patience(chart["min_ready_s"], chart["pod_wait_s"])
        self._specs = {spec["groupName"]: spec for spec in raw["spec"]["workerGroupSpecs"]}
        self._groups = {
            name: Group(**about, version=_revision(self._specs[name]["template"]))
            for name, about in chart["groups"].items()
        }
        self.configured: Counts = {role: self._groups[role].wanted for role in ROLES}

    def groups(self, counts: Counts) -> dict[str, Group]:
        return self._groups | {r: replace(self._groups[r], wanted=n) for r, n in counts.items()}

    def counts(self, config: Config) -> Counts:
        stored = self._annotation(_COUNTS) or {"counts": count_roles(()), "configured": {}}
        return config.resumed_counts(stored["counts"], stored["configured"])

    def read_pod(self, raw: Json) -> Pod:
        labels, name = raw["metadata"]["labels"], raw["metadata"]["name"]
        group = labels.get(_GROUP, "")
        is_named = name in self._named(group)
        reason, container = _waiting(raw)
        return Pod(
            name=name,
            group=group,
            job=labels.get(_JOB, group),
            version=_revision(raw),
            ranks=int(labels.get(_RANKS, 1)),
            is_aside=labels.get(_RAY_GROUP) not in self._specs,
            is_leaving=_LEAVING in labels or is_ending(raw) or is_named,
            is_evicted="deletionTimestamp" in raw["metadata"] and not is_named,
            is_drained=is_named,
            has_served=_SERVED in labels,
            crashes=container["restartCount"] if reason == _CRASH_LOOP else 0,
            is_ready=condition(raw, "Ready").get("status") == "True",
        )

    def vacancies(self, pods: list[Pod]) -> list[Pod]:
        """The pods that KubeRay has yet to make. It counts one that ends, unless that is named."""
        vacancies = []
        for name, group in self._groups.items():
            counted = {p.name for p in pods if p.group == name and not p.is_aside}
            lack = self._specs[name]["replicas"] - len(counted - set(self._named(name)))
            vacancies += lack * [Pod(name="", group=name, job=name, version=group.version)]
        return vacancies

    def is_replaceable_head(self, raw: Json, is_calm: bool) -> bool:
        """It is outdated, and either does not run or will be outlived by Ray."""
        spec = self.raw["spec"]
        is_outdated = _revision(raw) != _revision(spec["headGroupSpec"]["template"])
        is_broken = raw["status"].get("phase") == "Pending" or bool(stuck_container(raw))
        is_safe = is_broken or (is_calm and "gcsFaultToleranceOptions" in spec)
        return is_outdated and is_safe and not is_ending(raw)

    def counts_patch(self, counts: Counts) -> Json:
        text = json.dumps({"version": _VERSION, "counts": counts, "configured": self.configured})
        is_stored = self.raw["metadata"]["annotations"].get(_COUNTS) == text
        return {} if is_stored else {"metadata": {"annotations": {_COUNTS: text}}}

    def groups_patch(self, plan: PodPlan) -> Json:
        sizes = {name: (plan.replicas(name), plan.named(name)) for name in self._specs}
        if all((self._specs[n]["replicas"], self._named(n)) == size for n, size in sizes.items()):
            return {}
        specs = [
            self._specs[name] | {"replicas": replicas, "scaleStrategy": {"workersToDelete": named}}
            for name, (replicas, named) in sizes.items()
        ]
        return {"spec": {"workerGroupSpecs": specs}}

    def ownership_patch(self) -> Json:
        """The groups are one field. While another manager owns it, Helm 4 refuses to upgrade."""
        entries = self.raw["metadata"].get("managedFields", [])
        kept = [
            entry | {"fieldsV1": {k: v for k, v in entry["fieldsV1"].items() if k != "f:spec"}}
            if entry["manager"] in _NOT_HELM
            else entry
            for entry in entries
        ]
        return {} if kept == entries else {"metadata": {"managedFields": kept}}

    def _named(self, group: str) -> list[str]:
        strategy = self._specs.get(group, {}).get("scaleStrategy") or {}
        return sorted(strategy.get("workersToDelete") or [])

    def _annotation(self, name: str) -> Json | None:
        if not (text := self.raw["metadata"].get("annotations", {}).get(name)):
            return None
        try:
            values = dict(json.loads(text))
        except (ValueError, TypeError):
            raise StartupError(f"the RayCluster's annotation {name} is not a JSON object") from None
        if (version := values.get("version")) != _VERSION:
            raise StartupError(f"{name} has version {version}; this release reads {_VERSION}")
        return values


def changed_labels(seen: Pod, planned: Pod) -> dict[str, str]:
    def labels(pod: Pod) -> set[tuple[str, str]]:
        flags = {(_LEAVING, "true"): pod.is_leaving, (_RAY_GROUP, _ASIDE): pod.is_aside}
        flags[_SERVED, "true"] = pod.has_served
        return {(_JOB, pod.job), *(label for label, is_set in flags.items() if is_set)}

    return dict(labels(planned) - labels(seen))


def of_type(node_type: str, raws: list[Json]) -> dict[str, Json]:
    found = (raw for raw in raws if raw["metadata"]["labels"].get("ray.io/node-type") == node_type)
    return {raw["metadata"]["name"]: raw for raw in found}


def is_ending(raw: Json) -> bool:
    has_ended = raw["status"].get("phase") in ("Failed", "Succeeded")
    return has_ended or "deletionTimestamp" in raw["metadata"]


def condition(raw: Json, kind: str) -> Json:
    return next((c for c in raw["status"].get("conditions", ()) if c["type"] == kind), {})


def stuck_container(raw: Json) -> str:
    """Why one does not run, if that is more than a matter of time."""
    reason, container = _waiting(raw)
    if reason == _CRASH_LOOP:
        ended = container.get("lastState", {}).get("terminated", {})
        last_line = ended.get("message", "").strip().rpartition("\n")[2]
        return f"its container keeps ending ({ended.get('reason')}): {last_line}"
    return f"{reason}: {container['state']['waiting'].get('message', '')}" if reason else ""


def _waiting(raw: Json) -> tuple[str, Json]:
    status = raw["status"]
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        reason = container.get("state", {}).get("waiting", {}).get("reason")
        if reason not in (None, "ContainerCreating", "PodInitializing"):
            return reason, container
    return "", {}


def _revision(pod_or_template: Json) -> str:
    return str(pod_or_template["metadata"]["labels"].get(_REVISION, ""))
