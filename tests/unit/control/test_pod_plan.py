"""The plan, round after round, in a world that makes and ends pods as Deployments do."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.control.pods.lost_nodes import lost_nodes
from splitserve.control.pods.node import POD_LABEL, STARTED_LABEL
from splitserve.control.pods.plan import (
    Group,
    Pod,
    assign_jobs,
    counts_of,
    is_outdated,
    rescale,
    resized,
    wanted_replicas,
    within_bounds,
)
from splitserve.core.roles import ROLES


class World:
    """A pod is ready a round after it is made, unless its version is x."""

    def __init__(self, counts, versions="aaa"):
        self.groups = {
            role: Group(role=role, version=version, replicas=n, jobs={role: n})
            for role, n, version in zip(ROLES, counts, versions, strict=True)
        }
        self.pods, self.history, self._numbers = [], [], itertools.count()
        self.run()
        self.history.clear()

    def upgrade(self, versions):
        for role, version in zip(ROLES, versions, strict=True):
            self.groups[role] = replace(self.groups[role], version=version)

    def run(self, counts=None, rounds=30):
        counts = dict(zip(ROLES, counts, strict=True)) if counts else counts_of(self.groups)
        for _ in range(rounds):
            groups = rescale(self.groups, self.pods, counts)
            planned = assign_jobs(groups, self.pods)
            replicas = wanted_replicas(groups, planned)
            self.groups = {name: replace(g, replicas=replicas[name]) for name, g in groups.items()}
            self.pods = [pod for role in ROLES for pod in self._deploy(role, planned)]
            self.history.append(self.ready())
            counts = counts_of(self.groups)

    def _deploy(self, name, planned):
        group = self.groups[name]
        pods = [pod for pod in planned if pod.name and pod.group == name]
        pods.sort(key=lambda pod: (not pod.is_ready, pod.is_surplus))
        new = [pod for pod in pods if pod.version == group.version][: group.replicas]
        old = [pod for pod in pods if pod.version != group.version]
        old = old[: group.replicas - sum(pod.is_ready for pod in new)]
        kept = [replace(pod, is_ready=pod.version != "x", is_surplus=False) for pod in new + old]
        for _ in range(min(group.replicas - len(new), group.replicas + 1 - len(kept))):
            about = {"group": name, "job": name, "version": group.version, "is_placed": True}
            kept.append(Pod(name=f"pod-{next(self._numbers):03}", **about))
        return kept

    def ready(self):
        return Counter(pod.job for pod in self.pods if pod.is_ready)

    def names(self):
        return {pod.name for pod in self.pods}

    def replicas(self):
        return [self.groups[role].replicas for role in ROLES]


counts = st.tuples(*[st.integers(0, 3)] * 3).filter(lambda each: each[1] + each[2])
setups = st.tuples(counts, st.text("ab", min_size=3, max_size=3))


@given(setups, st.lists(st.tuples(setups, st.integers(1, 6)), max_size=4), setups)
def test_any_changes_end_in_the_last_counts_and_versions(first, between, last):
    world = World(*first)
    for (counts, versions), rounds in [*between, (last, 30)]:
        world.upgrade(versions)
        world.run(counts, rounds)
    assert world.ready() == Counter(dict(zip(ROLES, last[0], strict=True)))
    assert len(world.pods) == sum(world.replicas()) == sum(last[0])
    assert not any(is_outdated(pod, world.groups) for pod in world.pods)
    assert all(pod.version == world.groups[pod.job].version for pod in world.pods)


@given(setups, counts)
def test_a_worker_generates_throughout_a_change_of_counts(first, counts):
    world = World(*first)
    world.run(counts)
    assert all(ready["decode"] + ready["colocated"] for ready in world.history)


def test_roles_change_in_place_and_back_with_no_change_of_replicas():
    world = World((1, 3, 0))
    names = world.names()
    world.run((3, 1, 0), rounds=1)
    assert world.ready() == {"prefill": 3, "decode": 1} and world.replicas() == [1, 3, 0]
    world.run((1, 3, 0), rounds=1)
    assert world.names() == names and all(pod.job == pod.group for pod in world.pods)


def test_unequal_templates_trade_a_pod_for_another():
    world = World((1, 3, 0), "abb")
    world.run((2, 2, 0))
    assert world.replicas() == [2, 2, 0] and all(pod.job == pod.group for pod in world.pods)


def test_a_changed_role_outlasts_a_rollout():
    world = World((0, 3, 0))
    world.run((1, 2, 0))
    names = world.names()
    world.upgrade("bbb")
    world.run()
    assert world.ready() == {"prefill": 1, "decode": 2} and world.replicas() == [0, 3, 0]
    assert not names & world.names()


def test_a_changed_role_moves_to_its_own_group_once_the_templates_differ():
    world = World((1, 2, 0))
    world.run((2, 1, 0))
    world.upgrade("abb")
    world.run()
    assert world.replicas() == [2, 1, 0] and world.ready() == {"prefill": 2, "decode": 1}


def test_the_last_worker_that_generates_stays_while_its_successor_cannot_start():
    world = World((1, 1, 0), "aax")
    world.run((1, 0, 1))
    assert world.ready() == {"prefill": 1, "decode": 1} and world.replicas() == [1, 1, 1]
    world.upgrade("aab")
    world.run()
    assert world.ready() == {"prefill": 1, "colocated": 1} and world.replicas() == [1, 0, 1]


def test_a_pod_that_never_started_is_the_one_given_up():
    world = World((0, 2, 0))
    world.run((1, 1, 0))
    names = world.names()
    world.run((2, 1, 0), rounds=1)
    assert world.names() > names
    world.run((1, 1, 0), rounds=1)
    assert world.names() == names


@pytest.mark.parametrize(
    ("replicas", "jobs"),
    [
        (5, {"decode": 3, "prefill": 2}),
        (3, {"decode": 1, "prefill": 2}),
        (2, {"decode": 1, "prefill": 1}),
        (0, {}),
    ],
)
def test_another_scaler_changes_the_groups_own_role_first(replicas, jobs):
    assert resized("decode", {"decode": 2, "prefill": 2}, replicas) == jobs


@pytest.mark.parametrize(
    ("split", "nearest"),
    [((3, 10), (3, 9)), ((0, 12), (1, 11)), ((1, 1), (1, 3)), ((5, 5), (5, 5))],
)
def test_counts_outside_the_autoscalers_bounds_come_to_the_nearest(split, nearest):
    def counts(prefill, decode):
        return {"prefill": prefill, "decode": decode, "colocated": 1}

    assert within_bounds(counts(*split), counts(2, 4), 4, 12) == counts(*nearest)


def test_a_node_is_lost_when_its_pod_has_gone_or_has_a_newer_node():
    def of(pod, started):
        return {POD_LABEL: pod, STARTED_LABEL: str(started)}

    labels = {"new": of("a", 10), "old": of("a", 9), "gone": of("b", 1), "quiet": of("c", 1)}
    assert set(lost_nodes(labels | {"head": {}}, {"a", "c", "d"})) == {"old", "gone"}
