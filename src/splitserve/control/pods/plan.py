"""What should become of each pod, and of each group's size. It keeps no state of its own.

A pod is made in a `group`, and does the `job` of one: its own, unless it has changed role in
place. To be replaced it is set aside, out of KubeRay's count. KubeRay then makes its successor at
an unchanged `replicas`, so that a rollback in mid-course cannot make it delete a pod at random.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from splitserve.config import Role

MOST_CRASHES = 3
_REACTION_S = 5  # in which KubeRay fills a vacancy, if it can


@dataclass(frozen=True, kw_only=True)
class Group:
    role: Role
    version: str  # of its pod template
    wanted: int  # pods that do its job
    is_scaled: bool = True  # rather than a pool's or a canary's
    is_canary: bool = False
    pool: str = ""
    ranks: int = 1


@dataclass(frozen=True, kw_only=True)
class Pod:
    name: str  # empty for a vacancy, which KubeRay has yet to fill
    group: str
    job: str
    version: str
    ranks: int = 1  # for life, whatever becomes of its group
    is_aside: bool = False
    is_leaving: bool = False  # for good
    is_evicted: bool = False  # another than the controller has deleted it
    is_ready: bool = False
    has_served: bool = False  # it was ready once
    is_drained: bool = True  # no worker is left in it
    ready_s: float = 0
    unplaced_s: float = 0  # for how long it has lacked a machine
    crashes: int = 0


@dataclass(frozen=True)
class Patience:
    min_ready_s: float  # before a new pod is trusted
    pod_wait_s: float  # before it is taken to have no machine


@dataclass(frozen=True)
class PodPlan:
    pods: list[Pod]  # with the vacancies that they should leave

    def replicas(self, group: str) -> int:
        return sum(p.group == group and not (p.is_aside or is_deletable(p)) for p in self.pods)

    def named(self, group: str) -> list[str]:
        """For KubeRay to delete."""
        pods = (pod for pod in self.pods if pod.group == group and not pod.is_aside)
        return sorted(pod.name for pod in pods if is_deletable(pod))


def is_deletable(pod: Pod) -> bool:
    return pod.is_leaving and pod.is_drained


def is_outdated(pod: Pod, groups: Mapping[str, Group]) -> bool:
    return pod.job not in groups or pod.version != groups[pod.job].version


def is_replaced(pod: Pod, groups: Mapping[str, Group]) -> bool:
    """It serves only until its successor does."""
    return pod.is_aside and is_outdated(pod, groups)


def plan(groups: Mapping[str, Group], seen: Sequence[Pod], patience: Patience) -> PodPlan:
    def is_useless(pod: Pod) -> bool:
        is_too_late = is_outdated(pod, groups) and not pod.has_served
        return pod.job not in groups or pod.crashes >= MOST_CRASHES or is_too_late

    pods = []
    for pod in (replace(pod, has_served=pod.has_served or pod.is_ready) for pod in seen):
        if pod.is_evicted and not pod.is_aside:
            # Not named: on a lost machine it never goes, and KubeRay would wait for that.
            pods += [replace(_leave(pod), is_aside=True), _gap(pod, pod.group, groups)]
        else:
            pods.append(_leave(pod) if is_useless(pod) else pod)
    members = [pod for pod in pods if not (pod.is_leaving or is_replaced(pod, groups))]
    pods = [pod for pod in pods if pod.is_leaving or is_replaced(pod, groups)]
    return PodPlan(_roll(groups, pods + _fill_jobs(groups, members), patience))


def _fill_jobs(groups: Mapping[str, Group], members: list[Pod]) -> list[Pod]:
    """Spare pods change job where the templates are equal. Only then do pods come or go."""
    lacking = Counter({name: group.wanted for name, group in groups.items()})
    pods, spare = [], []
    for pod in sorted(members, key=lambda pod: _dispensability(pod, groups)):
        if lacking[pod.job]:
            lacking[pod.job] -= 1
            pods.append(pod)
        else:
            spare.append(pod)
    # The warmest go first to the jobs that generate, so that no new pod is waited for.
    jobs = sorted(groups, key=lambda name: groups[name].role == "prefill")
    for pod in sorted(spare, key=lambda pod: _dispensability(pod, groups)):
        if job := next((j for j in jobs if lacking[j] and _alike(groups[j], groups[pod.job])), ""):
            lacking[job] -= 1
            pods.append(replace(pod, job=job))
        elif pod.name:
            pods.append(_leave(pod))
        elif pod.unplaced_s < _REACTION_S:
            # Its pod may exist by now, and at a lower `replicas` KubeRay would delete any.
            pods.append(replace(pod, is_leaving=True, is_drained=False))
    new = (Pod(name="", group=j, job=j, version=groups[j].version) for j in lacking.elements())
    return [*pods, *new]


def _roll(groups: Mapping[str, Group], pods: list[Pod], patience: Patience) -> list[Pod]:
    """A pod at a time, and those that generate first: a new prefill worker may need a new peer."""
    staying = [pod for pod in pods if not pod.is_leaving]
    on_trial = [
        pod
        for pod in staying
        if not is_outdated(pod, groups)
        and not (pod.is_ready and pod.ready_s >= patience.min_ready_s)
    ]

    def may_go(old: Pod) -> bool:
        peers = [pod for pod in staying if pod.job == old.job and pod is not old]
        awaited = [pod for pod in peers if pod in on_trial or not pod.is_ready]
        has_peer = any(pod.is_ready for pod in peers)
        want_its_machine = all(pod.unplaced_s > patience.pod_wait_s for pod in awaited)
        is_enough = old.ranks >= groups[old.job].ranks  # or it might go for nothing
        return not awaited or (want_its_machine and has_peer and is_enough)

    replaced = [pod for pod in staying if is_replaced(pod, groups)]
    for old in filter(may_go, replaced):
        return [_leave(pod) if pod is old else pod for pod in pods]
    # A canary that fails holds up no other pod.
    under_way = on_trial + replaced + [p for p in pods if p.is_leaving and not p.is_drained]
    busy = {groups[pod.job].is_canary for pod in under_way if pod.job in groups}
    due = [p for p in staying if is_outdated(p, groups) and groups[p.job].is_canary not in busy]
    if not due:
        return pods
    old = min(due, key=lambda p: (groups[p.job].role == "prefill", p.job, p.is_ready, p.name))
    pods = [replace(pod, is_aside=True) if pod is old else pod for pod in pods]
    return [*pods, _gap(old, old.job, groups)]


def _gap(aside: Pod, job: str, groups: Mapping[str, Group]) -> Pod:
    """KubeRay fills it at once. If that pod cannot do the job, the next round mends it."""
    return Pod(name="", group=aside.group, job=job, version=groups[job].version)


def _alike(a: Group, b: Group) -> bool:
    return a.is_scaled and b.is_scaled and a.version == b.version


def _dispensability(pod: Pod, groups: Mapping[str, Group]) -> tuple[object, ...]:
    is_cold = (not pod.is_ready, pod.unplaced_s > 0, not pod.name, pod.crashes)
    return *is_cold, is_outdated(pod, groups), pod.job != pod.group, pod.is_aside, pod.name


def _leave(pod: Pod) -> Pod:
    return replace(pod, is_leaving=True)
