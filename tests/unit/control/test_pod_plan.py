"""The plan, round after round, in a world that does what KubeRay and the workers would."""

import itertools
from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from splitserve.control.pods.plan import Group, Patience, Pod, is_deletable, is_outdated, plan

PATIENCE = Patience(min_ready_s=2, pod_wait_s=8)


def groups(prefill=1, decode=1, versions="aa", canary=0, canary_version="c"):
    fixed = {"is_scaled": False, "is_canary": True}
    return {
        "prefill": Group(role="prefill", version=versions[0], wanted=prefill),
        "decode": Group(role="decode", version=versions[1], wanted=decode),
        "canary": Group(role="decode", version=canary_version, wanted=canary, **fixed),
    }


class World:
    """A round is a second. A pod of version x never gets ready."""

    def __init__(self, groups, gpus=100):
        self.pods, self.gpus, self.made, self.history = [], gpus, 0, []
        self.run(groups)
        self.history.clear()

    def run(self, groups, rounds=250):
        for _ in range(rounds):
            self.plan = plan(groups, self.pods, PATIENCE)
            self.pods = [self._make(pod, groups) for pod in self.plan.pods if not is_deletable(pod)]
            placed = sum(not pod.unplaced_s for pod in self.pods)
            for i, pod in enumerate(self.pods):
                if pod.is_leaving:
                    self.pods[i] = replace(pod, is_drained=True, is_ready=False)
                elif not pod.unplaced_s:
                    is_ready = pod.version != "x"
                    self.pods[i] = replace(pod, is_ready=is_ready, ready_s=pod.ready_s + is_ready)
                else:
                    fits, placed = placed < self.gpus, placed + 1
                    self.pods[i] = replace(pod, unplaced_s=0 if fits else pod.unplaced_s + 1)
            self.history.append(self.ready())

    def _make(self, pod, groups):
        if pod.name:
            return pod
        self.made += 1
        made = {"group": pod.group, "job": pod.group, "version": groups[pod.group].version}
        made["ranks"] = groups[pod.group].ranks
        return Pod(name=f"pod-{self.made:03}", **made, unplaced_s=1, is_drained=False)

    def ready(self):
        return Counter(pod.job for pod in self.pods if pod.is_ready)

    def least(self, job):
        return min(ready[job] for ready in self.history)

    def names(self):
        return {pod.name for pod in self.pods}


counts, versions = st.integers(1, 4), st.text("ab", min_size=2, max_size=2)
setups = st.builds(groups, counts, counts, versions, st.integers(0, 1), st.sampled_from("cd"))


@given(setups, st.lists(st.tuples(setups, st.integers(1, 20)), max_size=4), setups)
def test_any_changes_at_any_moments_end_as_wanted_with_both_roles_throughout(first, changes, last):
    world = World(first)
    for setup, rounds in [*changes, (last, 250)]:
        world.run(setup, rounds)
    assert world.ready() == +Counter({name: group.wanted for name, group in last.items()})
    assert len(world.pods) == world.ready().total()
    assert not any(is_outdated(pod, last) for pod in world.pods)
    assert world.least("prefill") and world.least("decode")


@given(counts, counts)
def test_a_rollout_adds_one_pod_at_a_time_and_never_changes_replicas(prefill, decode):
    world, new = World(groups(prefill, decode)), groups(prefill, decode, "bb")
    for _ in range(100):
        world.run(new, 1)
        assert (world.plan.replicas("prefill"), world.plan.replicas("decode")) == (prefill, decode)
        assert len(world.pods) <= prefill + decode + 1
    assert (world.least("prefill"), world.least("decode")) == (prefill, decode)
    assert {pod.version for pod in world.pods} == {"b"} and world.made == 2 * (prefill + decode)


def test_only_the_group_whose_template_changed_is_replaced():
    world = World(groups(2, 2))
    prefill = {pod.name for pod in world.pods if pod.job == "prefill"}
    world.run(groups(2, 2, "ab"))
    assert prefill < world.names() and world.made == 6


def test_a_version_that_never_gets_ready_costs_no_worker_and_a_rollback_no_restart():
    world = World(groups(2, 2))
    before = world.names()
    world.run(groups(2, 2, "xx"))
    assert len(world.pods) == 5
    world.run(groups(2, 2))
    assert world.names() == before and world.least("decode") == world.least("prefill") == 2


def test_with_no_spare_gpu_a_pod_makes_room_unless_it_is_the_last_of_its_role():
    world = World(groups(2, 2), gpus=4)
    world.run(groups(2, 2, "bb"))
    assert {pod.version for pod in world.pods} == {"b"}
    assert world.least("prefill") == world.least("decode") == 1
    world = World(groups(1, 1), gpus=2)
    world.run(groups(1, 1, "bb"))
    assert {pod.version for pod in world.pods if pod.is_ready} == {"a"} and world.least("decode")


def test_with_no_spare_gpu_a_broken_version_costs_one_worker():
    world = World(groups(3, 3), gpus=6)
    world.run(groups(3, 3, "xx"))
    assert world.ready() == {"prefill": 3, "decode": 2}


def test_with_no_spare_gpu_no_pod_makes_room_for_a_larger_one():
    def of(version, ranks):
        return groups(2, 2) | {
            "decode": Group(role="decode", version=version, wanted=2, ranks=ranks)
        }

    for ranks, versions in ((4, "aa"), (2, "bb"), (1, "bb")):
        world = World(of("a", 2), gpus=4)
        world.run(of("b", ranks))
        ready = [pod.version for pod in world.pods if pod.is_ready and pod.job == "decode"]
        assert "".join(ready) == versions


def test_a_role_changes_in_place_only_between_equal_templates():
    for versions, made in (("aa", 4), ("ab", 6)):
        world = World(groups(1, 3, versions))
        world.run(groups(3, 1, versions))
        assert world.ready() == {"prefill": 3, "decode": 1} and world.made == made


def test_a_pod_is_named_for_deletion_only_once_it_has_drained():
    world = World(groups(1, 2))
    world.run(groups(1, 1), 1)
    assert (world.plan.replicas("decode"), world.plan.named("decode")) == (2, [])
    (leaving,) = (pod.name for pod in world.pods if pod.is_leaving)
    world.run(groups(1, 1), 1)
    assert (world.plan.replicas("decode"), world.plan.named("decode")) == (1, [leaving])


def test_shrinking_gives_up_the_pods_that_have_no_machine():
    world = World(groups(1, 1), gpus=2)
    before = world.names()
    for decode in (4, 1):
        world.run(groups(1, decode))
    assert world.names() == before


def test_a_pod_is_replaced_at_its_third_crash():
    for crashes, is_kept in ((2, True), (3, False)):
        world = World(groups())
        world.pods[0] = crashed = replace(world.pods[0], crashes=crashes, is_ready=False)
        world.run(groups())
        assert (crashed.name in world.names()) == is_kept and world.ready().total() == 2


def test_one_crash_during_a_stuck_rollout_costs_no_pod():
    world = World(groups(2, 2))
    before = world.names()
    world.run(groups(2, 2, "xx"))
    for name in before:
        world.pods = [replace(p, is_ready=False) if p.name == name else p for p in world.pods]
        world.run(groups(2, 2, "xx"), 5)
    assert before < world.names()


def test_an_evicted_pod_is_never_named_and_changes_no_size():
    world = World(groups(1, 2))
    evicted = next(pod for pod in world.pods if pod.job == "decode")
    world.pods[world.pods.index(evicted)] = replace(evicted, is_evicted=True, is_leaving=True)
    for _ in range(5):
        world.run(groups(1, 2), 1)
        assert (world.plan.replicas("decode"), world.plan.named("decode")) == (2, [])
    assert evicted.name not in world.names() and world.ready()["decode"] == 2


def test_a_broken_canary_does_not_hold_up_a_rollout():
    world = World(groups(canary=1, canary_version="x"))
    world.run(groups(versions="bb", canary=1, canary_version="x"))
    assert sorted(pod.version for pod in world.pods) == ["b", "b", "x"]


def test_the_pods_of_a_removed_group_drain():
    world = World(groups(canary=1))
    world.run(dict(itertools.islice(groups().items(), 2)))
    assert sorted(pod.job for pod in world.pods) == ["decode", "prefill"]
