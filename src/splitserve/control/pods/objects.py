"""What the chart and the controller keep on the workers' Deployments and pods."""

import json
import time
from datetime import datetime

from splitserve.control.pods.api import Json, KubernetesError
from splitserve.control.pods.plan import Group, Pod, resized

# Annotations of a Deployment, with their versions.
_CHART = "splitserve/chart"
_JOBS = "splitserve/jobs"
_VERSIONS = {_CHART: 2, _JOBS: 1}
# Labels of a pod.
_GROUP = "splitserve/group"
_JOB = "splitserve/job"
_VERSION = "splitserve/version"
_RANKS = "splitserve/ranks"
_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"  # the cheapest pod goes first


class Deployment:
    def __init__(self, raw: Json) -> None:
        self.raw = raw
        self.name: str = raw["metadata"]["labels"][_GROUP]
        chart, self._stored = self._annotation(_CHART), self._annotation(_JOBS)
        if not chart:
            raise KubernetesError(f"the Deployment {raw['metadata']['name']} is not the chart's")
        self.pod_wait_s: float = chart["pod_wait_s"]
        # The chart's counts now, and when the controller last wrote. None is another scaler's.
        self.configured: dict[str, int | None] = chart.get("configured", {})
        self.configured_then: dict[str, int | None] | None = self._stored.get("configured")
        replicas, jobs = raw["spec"]["replicas"], self._stored.get("jobs", {})
        self.group = Group(
            role=chart["role"],
            version=raw["spec"]["template"]["metadata"]["labels"][_VERSION],
            replicas=replicas,
            jobs=jobs
            if replicas == self._stored.get("replicas")
            else resized(self.name, jobs, replicas),
            is_canary=chart["is_canary"],
            pool=chart["pool"],
        )

    def size_patch(self, group: Group, replicas: int) -> Json:
        stored = {"version": _VERSIONS[_JOBS], "jobs": dict(group.jobs), "replicas": replicas}
        stored["configured"] = self.configured
        if stored == self._stored and replicas == self.group.replicas:
            return {}
        annotations = {_JOBS: json.dumps(stored)}
        return {"metadata": {"annotations": annotations}, "spec": {"replicas": replicas}}

    def ownership_patch(self) -> Json:
        """Leaves `replicas` with no owner.

        Helm 4 refuses to change a field that another manager owns, and resets one that it alone
        owns when a rollback leaves it out.
        """
        entries = self.raw["metadata"].get("managedFields", [])
        kept = [entry | {"fieldsV1": _without_replicas(entry["fieldsV1"])} for entry in entries]
        return {} if kept == entries else {"metadata": {"managedFields": kept}}

    def refusal(self) -> str:
        """Why Kubernetes makes no pod for it, such as a quota."""
        failure = _condition(self.raw, "ReplicaFailure")
        return f"Kubernetes makes no {self.name} pod: {failure['message']}" if failure else ""

    def _annotation(self, name: str) -> Json:
        if not (text := self.raw["metadata"].get("annotations", {}).get(name)):
            return {}
        about = f"the annotation {name} of {self.raw['metadata']['name']}"
        try:
            values = dict(json.loads(text))
        except (ValueError, TypeError):
            raise KubernetesError(f"{about} is not a JSON object") from None
        if (version := values.get("version")) != _VERSIONS[name]:
            raise KubernetesError(
                f"{about} has version {version}; this release reads {_VERSIONS[name]}"
            )
        return values


def read_pod(raw: Json) -> Pod:
    labels = raw["metadata"]["labels"]
    return Pod(
        name=raw["metadata"]["name"],
        group=labels.get(_GROUP, ""),
        job=labels.get(_JOB, ""),
        version=labels.get(_VERSION, ""),
        ranks=int(labels.get(_RANKS, 1)),
        is_placed="nodeName" in raw["spec"],
        is_ready=_condition(raw, "Ready").get("status") == "True",
    )


def pod_patch(raw: Json, planned: Pod) -> Json:
    metadata, cost = raw["metadata"], "-1" if planned.is_surplus else None
    now = metadata["labels"].get(_JOB), metadata.get("annotations", {}).get(_DELETION_COST)
    if now == (planned.job, cost):
        return {}
    return {"metadata": {"labels": {_JOB: planned.job}, "annotations": {_DELETION_COST: cost}}}


def has_ended(raw: Json) -> bool:
    return raw["status"].get("phase") in ("Failed", "Succeeded")


def is_ending(raw: Json) -> bool:
    return has_ended(raw) or "deletionTimestamp" in raw["metadata"]


def hindrance(raw: Json, pod_wait_s: float) -> str:
    """Why the pod does not run, if that is more than a matter of time."""
    name, status = raw["metadata"]["name"], raw["status"]
    age_s = time.time() - datetime.fromisoformat(raw["metadata"]["creationTimestamp"]).timestamp()
    if "nodeName" not in raw["spec"] and age_s > pod_wait_s:
        cause = _condition(raw, "PodScheduled").get("message", "it is not scheduled")
        return f"{name} has no machine: {cause}"
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        waiting = container.get("state", {}).get("waiting", {})
        if (reason := waiting.get("reason")) == "CrashLoopBackOff":
            ended = container.get("lastState", {}).get("terminated", {})
            last_line = ended.get("message", "").strip().rpartition("\n")[2]
            cause = f"its container keeps ending ({ended.get('reason')}): {last_line}"
            return f"{name} cannot start: {cause}"
        if reason not in (None, "ContainerCreating", "PodInitializing"):
            return f"{name} cannot start: {reason}: {waiting.get('message', '')}"
    return ""


def _condition(raw: Json, kind: str) -> Json:
    return next((c for c in raw["status"].get("conditions", ()) if c["type"] == kind), {})


def _without_replicas(fields: Json) -> Json:
    spec = {key: value for key, value in fields.get("f:spec", {}).items() if key != "f:replicas"}
    others = {key: value for key, value in fields.items() if key != "f:spec"}
    return others | {"f:spec": spec} if spec else others
