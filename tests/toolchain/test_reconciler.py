"""The controller's rounds against a real control plane, with only the chart's service account."""

import json
from collections import Counter

import httpx
import pytest

from splitserve.config import Config
from splitserve.control.pods.api import ClusterApi, ConflictError, KubernetesError
from splitserve.control.pods.reconciler import Reconciler
from splitserve.core.errors import SplitserveError
from splitserve.core.roles import ROLES
from support.kube_server import KubeServer, needs, wait

pytestmark = needs("helm", "etcd", "kube-apiserver", "kube-controller-manager")
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
BOUNDS = {"autoscale": True, "min_workers": 2, "max_workers": 8}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with KubeServer(tmp_path_factory.mktemp("kubernetes"), "deployment,replicaset") as server:
        yield server


class Site:
    """An installation with no machine, whose pods are said to be ready as soon as they are seen."""

    def __init__(self, namespace):
        self.namespace = namespace

    def start_controller(self, **settings):
        self.api = ClusterApi("splitserve")
        self.reconciler = Reconciler(Config(**{"decode": 2} | settings), self.api)

    def scale(self, prefill, decode, colocated=0):
        self.reconciler.reconcile({"prefill": prefill, "decode": decode, "colocated": colocated})

    def upgrade(self, values):
        self.namespace.install(values, "--reuse-values")

    def settle(self):
        """Gives the number of pods in each job, once two rounds have found them all in place."""

        def is_settled():
            pods = self.reconciler.reconcile().pods
            for pod in pods:
                if pod.name and not pod.is_ready:
                    self.namespace.patch("pods", f"{pod.name}/status", {"status": READY})
            return all(pod.is_ready and not pod.is_surplus for pod in pods)

        wait(lambda: is_settled() and is_settled())
        return Counter(self.jobs().values())

    def jobs(self):
        pods = (pod["metadata"] for pod in self.namespace.list("pods", "splitserve/part=worker"))
        staying = (pod for pod in pods if "deletionTimestamp" not in pod)
        return {pod["name"]: pod["labels"]["splitserve/job"] for pod in staying}

    def replicas(self):
        found = (self.namespace.get("deployments", f"splitserve-{role}") for role in ROLES)
        return [deployment["spec"]["replicas"] for deployment in found]

    def kubectl_scale(self, role, replicas):
        body = {"spec": {"replicas": replicas}}
        self.namespace.patch(
            "deployments", f"splitserve-{role}/scale", body, fieldManager="kubectl"
        )


@pytest.fixture
def install(server, monkeypatch):
    def install(values):
        site = Site(server.namespace())
        rollout = {"podWaitSeconds": 1, "minReadySeconds": 0}
        site.namespace.install({"decode": {"replicas": 2}, "rollout": rollout} | values)
        monkeypatch.setenv("KUBECONFIG", site.namespace.kubeconfig_of("splitserve-controller"))
        site.start_controller(**values.get("engine", {}))
        site.settle()
        return site

    return install


@pytest.fixture
def site(install):
    return install({})


def test_a_role_changes_in_place_and_outlasts_the_controller_and_a_rollout(site):
    names = site.jobs().keys()
    site.scale(2, 1)
    jobs = site.jobs()
    site.start_controller()
    assert site.settle() == {"prefill": 2, "decode": 1} and site.jobs() == jobs
    assert jobs.keys() == names and site.replicas() == [1, 2, 0]
    site.upgrade({"image": {"tag": "next"}})
    wait(lambda: site.settle() and not site.jobs().keys() & names)
    assert site.settle() == {"prefill": 2, "decode": 1} and site.replicas() == [1, 2, 0]


def test_kubernetes_ends_the_pod_that_the_controller_can_spare(site):
    site.scale(1, 5)
    site.settle()
    site.scale(2, 4)
    kept = {name for name, job in site.jobs().items() if job == "prefill"}
    site.scale(2, 1)
    assert site.settle() == {"prefill": 2, "decode": 1} and site.replicas() == [1, 2, 0]
    assert kept == {name for name, job in site.jobs().items() if job == "prefill"}


def test_kubectl_scale_is_obeyed_and_never_in_helms_way(site):
    site.scale(2, 1)
    site.kubectl_scale("decode", 4)
    assert site.settle() == {"prefill": 2, "decode": 3}
    site.upgrade({"engine": {"ttft_slo_ms": 500}})
    assert site.settle() == {"prefill": 2, "decode": 3}
    site.kubectl_scale("decode", 0)
    assert site.settle() == {"prefill": 1}
    site.namespace.helm("rollback", "splitserve", 1)
    assert site.settle() == {"prefill": 1, "decode": 2}


def test_an_upgrade_that_changes_a_count_sets_them_all(site):
    site.scale(3, 1)
    site.settle()
    site.upgrade({"decode": {"replicas": 3}})
    assert site.settle() == {"prefill": 1, "decode": 3} and site.replicas() == [1, 3, 0]


def test_writing_the_scaled_counts_into_the_values_ends_no_pod(site):
    site.scale(2, 1)
    jobs = site.jobs()
    site.upgrade({"prefill": {"replicas": 2}, "decode": {"replicas": 1}})
    site.settle()
    assert site.jobs() == jobs


def test_a_change_of_counts_outlasts_a_conflict_between_the_writes(install, monkeypatch):
    site = install({"colocated": {"replicas": 1}})
    site.upgrade({"colocated": {"replicas": 0}})
    patch, conflicts = site.api.patch_deployment, [ConflictError()]

    def conflict_on_the_last(seen, body):
        if conflicts and seen["metadata"]["name"] == "splitserve-colocated":
            raise conflicts.pop()
        return patch(seen, body)

    monkeypatch.setattr(site.api, "patch_deployment", conflict_on_the_last)
    assert site.settle() == {"prefill": 1, "decode": 2} and not conflicts


def test_a_controller_ends_once_its_pod_is_deleted_or_its_token_is_void(site, monkeypatch):
    (pod,) = site.namespace.list("pods", "splitserve/part=controller")
    monkeypatch.setenv("POD_NAME", pod["metadata"]["name"])
    site.start_controller()
    site.settle()
    site.namespace.delete("pods", pod["metadata"]["name"])
    with pytest.raises(SplitserveError, match="pod has been deleted") as deleted:
        site.reconciler.reconcile()
    monkeypatch.setenv("KUBECONFIG", site.namespace.server.kubeconfig("void", site.namespace.name))
    site.start_controller()
    with pytest.raises(SplitserveError, match="no longer knows") as void:
        site.reconciler.reconcile()
    assert deleted.type is void.type is SplitserveError  # a KubernetesError would be waited out


def test_the_last_worker_that_generates_stays_through_an_upgrade_until_another_is_ready(site):
    colocated = {"replicas": 1, "engine": {"max_num_seqs": 32}}  # so that no role changes in place
    site.upgrade({"prefill": {"replicas": 0}, "decode": {"replicas": 0}, "colocated": colocated})
    wait(lambda: site.reconciler.reconcile() and site.replicas() == [0, 1, 1])
    assert site.settle() == {"colocated": 1} and site.replicas() == [0, 0, 1]


def test_a_group_that_another_scaler_owns_keeps_its_size(install):
    site = install({"decode": {"replicas": None}})
    site.kubectl_scale("decode", 3)
    site.upgrade({"prefill": {"replicas": 2}, "decode": {"replicas": None}})
    assert site.settle() == {"prefill": 2, "decode": 3}


def test_the_autoscalers_counts_outlast_an_upgrade_and_a_rollback(install):
    site = install({"engine": BOUNDS})
    assert site.settle() == {"prefill": 1, "decode": 2}
    site.scale(1, 5)
    site.upgrade({"decode": {"replicas": 3}})
    assert site.replicas() == [1, 5, 0] and site.settle() == {"prefill": 1, "decode": 5}
    site.namespace.helm("rollback", "splitserve")
    assert site.replicas() == [1, 5, 0] and site.settle() == {"prefill": 1, "decode": 5}
    site.start_controller(**BOUNDS | {"max_workers": 4})
    assert site.settle() == {"prefill": 1, "decode": 3}


def test_turning_the_autoscaler_on_ends_no_pod(site):
    site.scale(2, 4)
    site.settle()
    jobs = site.jobs()
    site.upgrade({"engine": BOUNDS})
    site.start_controller(**BOUNDS)
    site.settle()
    assert site.jobs() == jobs


def test_a_half_written_upgrade_trades_no_pod(site):
    """For a moment the two templates differ, and a changed role would have to move."""
    site.scale(2, 1)
    template = {"spec": {"template": {"metadata": {"labels": {"splitserve/version": "next"}}}}}
    for role in ("prefill", "decode"):
        site.namespace.patch("deployments", f"splitserve-{role}", template)
        site.reconciler.reconcile()
    assert site.settle() == {"prefill": 2, "decode": 1} and site.replicas() == [1, 2, 0]


def test_a_conflict_is_retried_and_the_other_change_is_kept(site, monkeypatch):
    patch, others = site.api.patch_deployment, [{"metadata": {"labels": {n: ""}}} for n in "abc"]

    def patch_second(seen, body):
        if others:
            site.namespace.patch("deployments", "splitserve-decode", others.pop())
        return patch(seen, body)

    monkeypatch.setattr(site.api, "patch_deployment", patch_second)
    site.scale(1, 4)
    labels = site.namespace.get("deployments", "splitserve-decode")["metadata"]["labels"]
    assert site.replicas() == [1, 4, 0] and labels.keys() >= set("abc")


def test_a_pod_that_never_finishes_terminating_holds_up_nothing(site):
    """As on a machine that is lost."""
    stuck = [pod["metadata"]["name"] for pod in site.namespace.list("pods")]
    for name in stuck:
        site.namespace.patch("pods", name, {"metadata": {"finalizers": ["test/held"]}})
        site.namespace.delete("pods", name)
    site.upgrade({"image": {"tag": "next"}})
    site.scale(1, 3)
    assert site.settle() == {"prefill": 1, "decode": 3}
    for part in ("controller", "head", "redis", "router"):
        selector = f"splitserve/part={part}"
        wait(
            lambda s=selector: (
                {p["metadata"]["name"] for p in site.namespace.list("pods", s)} - {*stuck}
            )
        )


def test_a_pod_that_cannot_start_is_explained(site):
    first, second, third = site.jobs()
    ended = {"exitCode": 1, "reason": "Error", "message": "loading\nerror: no room\n"}
    states = {
        first: {"state": {"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}}},
        second: {"state": {"waiting": {"reason": "CrashLoopBackOff"}}},
    }
    for name, state in states.items():
        container = {"name": "worker", "image": "", "imageID": "", **state}
        container["lastState"] = {"terminated": ended}
        binding = {"metadata": {"name": name}, "target": {"name": "machine"}}
        site.namespace.create("pods", binding, f"{name}/binding")
        status = {"status": {"containerStatuses": [container]}}
        site.namespace.patch("pods", f"{name}/status", status)
    lack = {"type": "PodScheduled", "status": "False", "message": "Insufficient nvidia.com/gpu."}
    site.namespace.patch("pods", f"{third}/status", {"status": {"conditions": [lack]}})
    site.namespace.delete("serviceaccounts", "default")  # without which no pod is admitted
    site.scale(1, 3)
    expected = [
        f"{first} cannot start: ImagePullBackOff: no such image",
        f"{second} cannot start: its container keeps ending (Error): error: no room",
        f"{third} has no machine: Insufficient nvidia.com/gpu.",
        "Kubernetes makes no decode pod: ",
    ]

    def are_all_explained():
        causes = site.reconciler.reconcile().stuck.values()
        return all(any(cause.startswith(start) for cause in causes) for start in expected)

    wait(are_all_explained)


def test_jobs_stored_by_a_later_release_are_refused(site):
    annotations = {"splitserve/jobs": json.dumps({"version": 2})}
    site.namespace.patch(
        "deployments", "splitserve-decode", {"metadata": {"annotations": annotations}}
    )
    with pytest.raises(KubernetesError, match="has version 2; this release reads 1"):
        site.reconciler.reconcile()


def test_the_service_account_can_do_nothing_else(site, server):
    reply = site.namespace.create("serviceaccounts", {"spec": {}}, "splitserve-controller/token")
    headers = {"Authorization": f"Bearer {reply['status']['token']}"}
    own = f"namespaces/{site.namespace.name}"
    for method, path, status in [
        ("GET", f"/apis/apps/v1/{own}/deployments", httpx.codes.OK),
        ("PATCH", f"/apis/apps/v1/{own}/deployments/splitserve-router", httpx.codes.FORBIDDEN),
        ("DELETE", f"/apis/apps/v1/{own}/deployments/splitserve-decode", httpx.codes.FORBIDDEN),
        ("GET", f"/api/v1/{own}/secrets/splitserve", httpx.codes.FORBIDDEN),
        ("POST", f"/api/v1/{own}/pods", httpx.codes.FORBIDDEN),
        ("DELETE", f"/api/v1/{own}/pods/{min(site.jobs())}", httpx.codes.FORBIDDEN),
        ("GET", "/api/v1/namespaces/default/pods", httpx.codes.FORBIDDEN),
    ]:
        assert server.http.request(method, path, headers=headers).status_code == status, path
