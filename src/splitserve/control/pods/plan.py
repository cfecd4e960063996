"""Which job each pod does, and how many pods each Deployment needs. It keeps no state of its own.

A pod is made in a `group`, which is a Deployment, and does the `job` of one: its own, unless it has
changed role in place. Kubernetes makes, replaces and ends the pods.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from splitserve.core.roles import ROLES, Counts, Role, count_roles


@dataclass(frozen=True, kw_only=True)
class Group:
    role: Role
    version: str  # of its pod template
    replicas: int
    jobs: Mapping[str, int]  # how many of its pods should do each
    is_canary: bool = False
    pool: str = ""


@dataclass(frozen=True, kw_only=True)
class Pod:
    """One that is not ending."""

    name: str  # empty for a vacancy, which Kubernetes has yet to fill
    group: str
    job: str
    version: str
    ranks: int = 1
    is_placed: bool = False
    is_ready: bool = False
    is_surplus: bool = False  # it serves until Kubernetes ends it, or a pod that it replaces


Groups = Mapping[str, Group]


def is_outdated(pod: Pod, groups: Groups) -> bool:
    return pod.version != groups[pod.group].version


def resized(group: str, jobs: Mapping[str, int], replicas: int) -> Counter[str]:
    """The jobs after someone else has set `replicas`. The group's own job takes the change."""
    others = [job for job in Counter(jobs).elements() if job != group][: max(replicas - 1, 0)]
    return Counter(others + [group] * (replicas - len(others)))


def assign_jobs(groups: Groups, seen: Sequence[Pod]) -> list[Pod]:
    """Gives each group's jobs to its pods, with the fewest changes, and adds its vacancies."""
    pods = []
    for name, group in groups.items():
        own = _dispensable_last([pod for pod in seen if pod.group == name], groups)
        lacking = Counter(group.jobs)
        spare = []
        for pod in own:
            if lacking[pod.job]:
                lacking[pod.job] -= 1
                pods.append(pod)
            else:
                spare.append(pod)
        jobs = sorted(lacking.elements(), key=lambda job: job == "prefill")
        pods += [replace(pod, job=job) for pod, job in zip(spare, jobs, strict=False)]
        pods += [replace(pod, is_surplus=True) for pod in spare[len(jobs) :]]
        pods += [Pod(name="", group=name, job=j, version=group.version) for j in jobs[len(spare) :]]
    return pods


def counts_of(groups: Groups) -> Counts:
    return count_roles(job for role in ROLES for job in Counter(groups[role].jobs).elements())


def within_bounds(counts: Counts, configured: Counts, least: int, most: int) -> Counts:
    """The nearest for the autoscaler. A side changes first if it is further from `configured`."""
    sides: tuple[Role, ...] = "prefill", "decode"
    split = {side: max(counts[side], 1) for side in sides}

    def excess(side: Role) -> int:
        return split[side] - configured[side]

    while sum(split.values()) > most:
        split[max((side for side in sides if split[side] > 1), key=excess)] -= 1
    while sum(split.values()) < least:
        split[min(sides, key=excess)] += 1
    return counts | split


def rescale(groups: Groups, seen: Sequence[Pod], counts: Counts) -> dict[str, Group]:
    """Spare pods change job where the templates are equal. Only then do pods come or go."""

    def can_do(pod: Pod, job: str) -> bool:
        return groups[pod.group].version == groups[job].version

    members = [p for p in assign_jobs(groups, seen) if p.group in ROLES and not p.is_surplus]
    lacking = Counter[str](dict(counts.items()))
    jobs: dict[str, Counter[str]] = {role: Counter() for role in ROLES}
    spare = []
    for pod in _dispensable_last(members, groups):
        if lacking[pod.job] and can_do(pod, pod.job):
            lacking[pod.job] -= 1
            jobs[pod.group][pod.job] += 1
        else:
            spare.append(pod)
    for pod in spare:
        # The warmest go first to the jobs that generate, so that no new pod is waited for.
        wanted = (job for job in reversed(ROLES) if lacking[job] and can_do(pod, job))
        if job := next(wanted, None):
            lacking[job] -= 1
            jobs[pod.group][job] += 1
    for role in lacking.elements():
        jobs[role][role] += 1
    return dict(groups) | {name: replace(groups[name], jobs=own) for name, own in jobs.items()}


def wanted_replicas(groups: Groups, pods: Sequence[Pod]) -> dict[str, int]:
    """Of `assign_jobs`'s pods, those that generate go only once one that stays can."""
    stable = (pod for pod in pods if pod.is_ready and not groups[pod.group].is_canary)
    generating = [pod for pod in stable if groups[pod.job].role != "prefill"]
    is_covered = any(not pod.is_surplus for pod in generating)
    needed = set() if is_covered else {pod.group for pod in generating}
    return {
        name: max(sum(group.jobs.values()), group.replicas if name in needed else 0)
        for name, group in groups.items()
    }


def _dispensable_last(pods: Sequence[Pod], groups: Groups) -> list[Pod]:
    def dispensability(pod: Pod) -> tuple[object, ...]:
        is_cold = not pod.is_ready, not pod.is_placed, not pod.name
        return *is_cold, is_outdated(pod, groups), pod.job != pod.group, pod.name

    return sorted(pods, key=dispensability)
