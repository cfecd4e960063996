"""The controller's rounds against a real API server, with only the chart's service account."""

import json
from collections import Counter

import httpx
import pytest

from splitserve.config import Config
from splitserve.control.pods.api import ClusterApi, KubernetesError
from splitserve.control.pods.reconciler import Reconciler, mend_head
from splitserve.core.errors import StartupError
from support.kube_server import CHART, KubeServer, needs, wait
from support.kuberay import KubeRay

pytestmark = needs("helm", "etcd", "kube-apiserver")
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
HEAD = "ray.io/node-type=head"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with KubeServer(tmp_path_factory.mktemp("kubernetes")) as server:
        server.define_rayclusters()
        yield server


class Site:
    """An installation whose pods are ready at once, and whose workers drain when the test says."""

    def __init__(self, namespace):
        self.namespace, self.kuberay = namespace, KubeRay(namespace)
        self.crashes, self.drained = Counter(), set()

    def is_gone(self, worker_id):
        return worker_id in self.drained

    def start_controller(self, **settings):
        self.api = ClusterApi("splitserve")
        self.reconciler = Reconciler(Config(**{"decode": 2} | settings), self.api, self)

    def step(self, **counts):
        done = self.reconciler.reconcile(counts and Config(**counts).counts)
        self.kuberay.step()
        for pod in self.namespace.list("pods"):
            self.namespace.patch("pods", f"{pod['metadata']['name']}/status", {"status": READY})
        assert not self.kuberay.unnamed_deletions
        return done

    def decode(self):
        group = self.namespace.get("rayclusters", "splitserve")["spec"]["workerGroupSpecs"][1]
        return group["replicas"], group.get("scaleStrategy", {}).get("workersToDelete", [])

    def names(self, selector="ray.io/group=decode"):
        return [pod["metadata"]["name"] for pod in self.namespace.list("pods", selector)]


@pytest.fixture
def site(server, monkeypatch):
    site = Site(server.namespace())
    site.namespace.install({"decode": {"replicas": 2}, "rollout": {"podWaitSeconds": 1}})
    monkeypatch.setenv("KUBECONFIG", site.namespace.kubeconfig_of("splitserve-controller"))
    site.start_controller()
    site.step()
    return site


def test_a_worker_drains_before_its_pod_is_named_across_a_restart(site):
    site.step(decode=1)
    (leaving,) = site.names("splitserve/leaving")
    site.start_controller()
    site.step()
    assert site.decode() == (2, []) and leaving in site.names()
    site.drained.add(leaving)
    site.step()
    assert site.decode() == (1, [leaving]) and leaving not in site.names()
    site.step()
    assert site.decode() == (1, [])


def test_a_conflict_is_retried_and_the_other_change_is_kept(site, monkeypatch):
    patch, num_top_logprobs = (
        site.api.patch_cluster,
        [{"metadata": {"labels": {n: ""}}} for n in "abc"],
    )

    def patch_second(seen, body):
        if num_top_logprobs:
            site.namespace.patch("rayclusters", "splitserve", num_top_logprobs.pop())
        return patch(seen, body)

    monkeypatch.setattr(site.api, "patch_cluster", patch_second)
    site.step(decode=4)
    labels = site.namespace.get("rayclusters", "splitserve")["metadata"]["labels"]
    assert site.decode() == (4, []) and labels.keys() >= set("abc")


def test_an_upgrade_keeps_a_scaled_size_unless_it_sets_another(site):
    site.step(decode=4)
    site.namespace.install({"engine": {"ttft_slo_ms": 500}}, "--reuse-values")
    site.start_controller()
    site.step()
    assert site.decode() == (4, [])
    site.namespace.install({"decode": {"replicas": 3}}, "--reuse-values")
    assert site.decode() == (4, [])  # no pod has drained yet
    with pytest.raises(KubernetesError, match="awaits that release's controller"):
        site.step()
    site.start_controller(decode=3)
    site.step()
    assert len(site.names("splitserve/leaving")) == 1


def test_an_upgrade_leaves_the_autoscalers_counts_alone(site):
    bounds = {"autoscale": True, "min_workers": 2, "max_workers": 8}
    site.start_controller(**bounds)
    site.step(decode=5)
    site.namespace.install({"engine": bounds, "decode": {"replicas": 3}}, "--reuse-values")
    site.start_controller(decode=3, **bounds)
    assert site.step().groups["decode"].wanted == 5 and site.decode() == (5, [])


def test_an_upgrade_goes_through_after_the_operator_has_rewritten_the_groups(site):
    site.step()
    site.namespace.install({"image": {"tag": "next"}}, "--reuse-values")
    site.step()
    assert len(site.names("ray.io/group=set-aside")) == 1 and site.decode() == (2, [])


def test_an_upgrade_mends_an_installation_whose_image_never_ran(server, monkeypatch):
    site = Site(server.namespace())
    site.namespace.install({"image": {"tag": "wrong"}, "head": {"faultTolerance": False}})
    site.kuberay.step()
    monkeypatch.setenv("KUBECONFIG", site.namespace.kubeconfig_of("splitserve-controller"))
    site.start_controller(decode=1)
    mend_head(site.api)
    assert site.names(HEAD)
    site.namespace.install({"image": {"tag": "right"}}, "--reuse-values")
    mend_head(site.api)
    assert not site.names(HEAD)
    for pod in site.namespace.list("pods"):
        site.drained.add(pod["metadata"]["name"])
    for _ in range(2):
        site.step()
    images = [pod["spec"]["containers"][0]["image"] for pod in site.namespace.list("pods")]
    assert [image.partition(":")[2] for image in images] == 3 * ["right"]


def test_before_any_controller_has_run_an_upgrade_must_force_its_conflict_with_kuberay(server):
    namespace = server.namespace()
    namespace.install(None)
    KubeRay(namespace).step()
    change = {"image": {"tag": "next"}}
    refused = namespace.helm("upgrade", "splitserve", CHART, values=change, check=False)
    assert 'conflict with "kuberay-operator"' in refused.stderr
    namespace.install(change, "--force-conflicts")


def test_a_running_head_that_ray_would_not_outlive_is_kept(site):
    head = site.names(HEAD)
    site.step()
    site.namespace.install({"head": {"faultTolerance": False}}, "--reuse-values")
    site.step()
    assert site.names(HEAD) == head
    site.namespace.install({"head": {"faultTolerance": True, "env": {"A": "b"}}}, "--reuse-values")
    site.step()
    assert site.names(HEAD) != head


def test_a_pod_that_never_finishes_terminating_holds_up_nothing(site):
    """As on a machine that is lost."""
    ending = site.names()[0]
    site.namespace.patch("pods", ending, {"metadata": {"finalizers": ["test/held"]}})
    site.namespace.delete("pods", ending)
    assert [pod.name for pod in site.step().pods if pod.is_leaving] == [ending]
    assert len(site.names()) == 2 and ending not in site.names()
    site.drained.add(ending)
    site.step(decode=3)
    assert site.decode() == (3, []) and len(site.names()) == 3


def test_a_container_that_keeps_ending_is_explained_and_replaced(site):
    name = site.names()[0]

    def look_after(restarts):
        container = {"name": "worker", "image": "", "imageID": "", "restartCount": restarts}
        container["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}
        ended = {"exitCode": 1, "reason": "Error", "message": "loading\nerror: no room\n"}
        container["lastState"] = {"terminated": ended}
        site.namespace.patch(
            "pods", f"{name}/status", {"status": {"containerStatuses": [container]}}
        )
        return list(site.step().stuck.values())

    cause = f"{name} cannot start: its container keeps ending (Error): error: no room"
    assert look_after(2) == [cause] and not site.names("splitserve/leaving")
    assert look_after(3) == [cause] and site.names("splitserve/leaving") == [name]


def test_a_pod_that_cannot_start_is_explained(site):
    first, second = site.names()
    waiting = {"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}}
    container = {"name": "worker", "state": waiting, "image": "", "imageID": ""}
    lack = {"type": "PodScheduled", "status": "False", "message": "Insufficient nvidia.com/gpu."}
    site.namespace.create(
        "pods", {"metadata": {"name": first}, "target": {"name": "m"}}, f"{first}/binding"
    )
    site.namespace.patch("pods", f"{first}/status", {"status": {"containerStatuses": [container]}})
    site.namespace.patch("pods", f"{second}/status", {"status": {"conditions": [lack]}})
    expected = {
        f"{first} cannot start: ImagePullBackOff: no such image",
        f"{second} has no machine: Insufficient nvidia.com/gpu.",
        "KubeRay makes no decode pod: see the RayCluster's events, and the quotas",
    }
    counts = Config(decode=3).counts
    wait(lambda: expected <= set(site.reconciler.reconcile(counts).stuck.values()))


def test_counts_stored_by_a_later_release_are_refused(site):
    annotations = {"splitserve/counts": json.dumps({"version": 2})}
    site.namespace.patch("rayclusters", "splitserve", {"metadata": {"annotations": annotations}})
    with pytest.raises(StartupError, match="has version 2; this release reads 1"):
        site.step()


def test_the_service_account_can_do_nothing_else(site, server):
    reply = site.namespace.create("serviceaccounts", {"spec": {}}, "splitserve-controller/token")
    headers = {"Authorization": f"Bearer {reply['status']['token']}"}
    own, ray = f"namespaces/{site.namespace.name}", "/apis/ray.io/v1"
    for method, path, status in [
        ("GET", f"{ray}/{own}/rayclusters/splitserve", httpx.codes.OK),
        ("GET", f"{ray}/{own}/rayclusters/another", httpx.codes.FORBIDDEN),
        ("DELETE", f"{ray}/{own}/rayclusters/splitserve", httpx.codes.FORBIDDEN),
        ("GET", f"/api/v1/{own}/secrets/splitserve", httpx.codes.FORBIDDEN),
        ("POST", f"/api/v1/{own}/pods", httpx.codes.FORBIDDEN),
        ("GET", "/api/v1/namespaces/default/pods", httpx.codes.FORBIDDEN),
    ]:
        assert server.http.request(method, path, headers=headers).status_code == status, path
