"""Helm against a real API server, which has KubeRay's schema and enforces pod security."""

import pytest
import yaml

from support.kube_server import CHART, CRD, EXAMPLES, KubeServer, helm, needs
from support.kuberay import KubeRay

pytestmark = needs("helm", "etcd", "kube-apiserver")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with KubeServer(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server


@pytest.fixture(scope="module")
def with_kuberay(server):
    server.define_rayclusters()
    return server


def test_a_missing_kuberay_is_one_clear_message(server):
    namespace = server.namespace()
    namespace.name = "not-yet-made"
    done = namespace.helm("install", "splitserve", CHART, "--create-namespace", check=False)
    (line,) = done.stderr.strip().splitlines()
    assert "this cluster has no KubeRay: install the KubeRay operator" in line


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda file: file.stem)
def test_an_example_lints_installs_upgrades_and_rolls_back(with_kuberay, example):
    if not CRD.exists():
        pytest.skip("set RAYCLUSTER_CRD to KubeRay's ray.io_rayclusters.yaml")
    helm("lint", "--strict", CHART, "--values", example)
    uses_rdma = yaml.safe_load(example.read_text())["workers"].get("unlimitedMemlock")
    namespace = with_kuberay.namespace("privileged" if uses_rdma else "restricted")

    def state():
        groups = namespace.get("rayclusters", "splitserve")["spec"]["workerGroupSpecs"]
        (decode,) = (group for group in groups if group["groupName"] == "decode")
        secrets = namespace.list("secrets", "splitserve/part=secrets")
        image = decode["template"]["spec"]["containers"][0]["image"]
        return image, decode["replicas"], [secret["data"] for secret in secrets]

    assert not namespace.install(None, "--values", example).stderr  # which would hold warnings
    first = image, replicas, secrets = state()
    assert secrets and image == "splitserve-worker:0.1.0"
    change = {"image": {"tag": "next"}, "decode": {"replicas": replicas + 1}}
    assert not namespace.install(change, "--values", example).stderr
    assert state() == ("splitserve-worker:next", replicas + 1, secrets)
    namespace.helm("rollback", "splitserve")
    assert state() == first
    KubeRay(namespace).step()  # the server checks a template fully only once it is a pod
    assert len(namespace.list("pods")) >= 3
    namespace.helm("uninstall", "splitserve")
    assert "deletionTimestamp" in namespace.get("rayclusters", "splitserve")["metadata"]


def test_the_server_refuses_a_field_that_kuberay_does_not_have(with_kuberay):
    if not CRD.exists():
        pytest.skip("set RAYCLUSTER_CRD to KubeRay's ray.io_rayclusters.yaml")
    values = {"workers": {"tolerations": [{"keey": "gpu"}]}}
    done = with_kuberay.namespace().helm("install", "x", CHART, values=values, check=False)
    assert done.returncode and "keey" in done.stderr


def test_each_installation_has_secrets_of_its_own(with_kuberay):
    namespace = with_kuberay.namespace()
    for release in ("one", "two"):
        namespace.install(None, release=release)
    secrets = namespace.list("secrets", "splitserve/part=secrets")
    assert len({value for secret in secrets for value in secret["data"].values()}) == 10
