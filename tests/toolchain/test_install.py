"""Helm against a real API server, which enforces pod security and tracks who owns a field."""

import io
import subprocess
import tarfile
from concurrent import futures

import pytest
import yaml

from support.kube_server import CHART, EXAMPLES, ROOT, KubeServer, helm, needs, open_crd, rendered

pytestmark = needs("helm", "etcd", "kube-apiserver")

# The last chart that ran its workers as a RayCluster.
OPERATOR_RELEASE = "b929943"
ROLES = ("prefill", "decode", "colocated")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with KubeServer(tmp_path_factory.mktemp("kubernetes")) as server:
        server.define(open_crd("gateway.networking.k8s.io", "HTTPRoute"))
        server.define(open_crd("gateway.networking.k8s.io", "GRPCRoute"))
        server.define(open_crd("inference.networking.k8s.io", "InferencePool"))
        server.define(open_crd("keda.sh", "ScaledObject", "v1alpha1"))
        yield server


@pytest.fixture
def namespace(server):
    return server.namespace()


def replicas(namespace, name):
    return namespace.get("deployments", f"splitserve-{name}")["spec"]["replicas"]


def counts(namespace):
    return [replicas(namespace, role) for role in ROLES]


def scale(namespace, name, count):
    """As `kubectl scale` and an HPA do."""
    body = {"spec": {"replicas": count}}
    namespace.patch("deployments", f"splitserve-{name}/scale", body, fieldManager="scaler")


def secrets_of(namespace):
    return {
        s["metadata"]["name"]: s["data"]
        for s in namespace.list("secrets", "splitserve/part=secrets")
    }


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda file: file.stem)
def test_an_example_lints_installs_upgrades_and_rolls_back(server, example):
    helm("lint", "--strict", CHART, "--values", example)
    uses_rdma = yaml.safe_load(example.read_text()).get("workers", {}).get("unlimitedMemlock")
    namespace = server.namespace("privileged" if uses_rdma else "restricted")

    def state():
        pod = namespace.get("deployments", "splitserve-prefill")["spec"]["template"]
        return pod["spec"]["containers"][0]["image"], secrets_of(namespace)

    assert not namespace.install(None, "--values", example).stderr  # which would hold warnings
    first, first_counts = state(), counts(namespace)
    assert first[1]
    for deployment in namespace.list("deployments"):  # the server checks a pod more than a template
        pod = deployment["spec"]["template"]
        pod["metadata"]["name"] = "trial"
        assert namespace.create("pods", pod, dryRun="All")
    assert not namespace.install({"image": {"tag": "next"}}, "--values", example).stderr
    assert state() == ("splitserve-worker:next", first[1])
    namespace.helm("rollback", "splitserve")
    assert (state(), counts(namespace)) == (first, first_counts)
    namespace.helm("uninstall", "splitserve")
    assert not namespace.list("deployments")


def test_ingresses_and_pods_on_the_machines_network_are_valid(server):
    values = {"ingress": {"enabled": True, "host": "a.example"}, "grpcIngress": {"enabled": True}}
    values["networkPolicy"] = {"extraPeers": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]}
    values["workers"] = {"podTemplate": {"spec": {"hostNetwork": True}}}
    values["router"] = {"service": {"ipFamilyPolicy": "PreferDualStack"}}
    assert not server.namespace("privileged").install(values | {"podIpFamily": "IPv4"}).stderr


def test_the_server_refuses_a_field_that_pods_do_not_have(namespace):
    values = {"workers": {"podTemplate": {"spec": {"schedulrName": "gpu"}}}}
    done = namespace.helm("install", "x", CHART, values=values, check=False)
    assert done.returncode and "schedulrName" in done.stderr


def test_each_installation_has_secrets_of_its_own(namespace):
    for release in ("one", "two"):
        namespace.install(None, release=release)
    assert len({value for data in secrets_of(namespace).values() for value in data.values()}) == 10


def test_an_upgrade_keeps_scaled_counts_until_the_values_change_one(namespace):
    namespace.install(None)
    assert counts(namespace) == [1, 1, 0]
    scale(namespace, "decode", 5)
    namespace.install({"image": {"tag": "next"}})
    assert counts(namespace) == [1, 5, 0]
    namespace.install({"prefill": {"replicas": 2}}, "--force-conflicts")  # no controller runs here
    assert counts(namespace) == [2, 1, 0]


def test_an_upgrade_leaves_a_roles_last_worker_for_the_controller_to_end(namespace):
    namespace.install({"decode": {"replicas": 3}})
    counts_wanted = {"prefill": 0, "decode": 0, "colocated": 2}
    namespace.install({role: {"replicas": count} for role, count in counts_wanted.items()})
    assert counts(namespace) == [1, 1, 2]


@pytest.mark.parametrize("server_side", ["true", "false"])
@pytest.mark.parametrize(
    ("name", "automatic"),
    [
        ("decode", {"engine": {"autoscale": True}}),
        ("decode", {"decode": {"replicas": None}}),
        ("router", {"router": {"replicas": 3, "autoscaling": {"enabled": True}}}),
    ],
)
def test_an_autoscaler_that_is_switched_on_later_finds_the_count_as_it_was(
    namespace, name, automatic, server_side
):
    values, way = {name: {"replicas": 3}}, f"--server-side={server_side}"
    namespace.install(values, way)
    for _ in range(2):
        namespace.install(values | automatic, way)
        assert replicas(namespace, name) == 3
    scale(namespace, name, 6)
    namespace.install(values | automatic | {"image": {"tag": "next"}}, way)
    assert replicas(namespace, name) == 6


def test_a_rollback_leaves_the_counts_of_autoscalers_that_were_on_from_the_start(namespace):
    values = {"decode": {"replicas": None}, "router": {"autoscaling": {"enabled": True}}}
    namespace.install(values)
    for tag, count in (("second", 4), ("third", 5)):
        namespace.install(values | {"image": {"tag": tag}})
        scale(namespace, "decode", count)
        scale(namespace, "router", count)
    namespace.helm("rollback", "splitserve")
    assert (replicas(namespace, "decode"), replicas(namespace, "router")) == (5, 5)


def test_the_controller_may_scale_the_roles_and_label_pods_and_no_more(server, namespace):
    namespace.install({"canary": {"decode": {"replicas": 1}}})

    def may(verb, resource, name=""):
        group = "apps" if resource == "deployments" else ""
        asked = {"namespace": namespace.name, "group": group, "resource": resource}
        spec = {"resourceAttributes": asked | {"verb": verb, "name": name}}
        spec["user"] = f"system:serviceaccount:{namespace.name}:splitserve-controller"
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return server.http.post(path, json={"spec": spec}).json()["status"]["allowed"]

    names = [deployment["metadata"]["name"] for deployment in namespace.list("deployments")]
    assert {n for n in names if may("patch", "deployments", n)} == {
        f"splitserve-{r}" for r in ROLES
    }
    assert may("list", "deployments") and may("list", "pods") and may("patch", "pods", "any")
    assert not (may("delete", "pods", "any") or may("create", "pods") or may("get", "secrets"))


def test_the_test_runs_twice_and_after_a_reinstall_that_keeps_the_models(namespace):
    values, seen = {"modelCache": {"enabled": True}}, set()

    def run_test():
        """The pod ends well here as soon as it is there."""
        with futures.ThreadPoolExecutor() as threads:
            test = threads.submit(namespace.helm, "test", "splitserve", "--timeout=60s")
            while not test.done():
                pod = namespace.get("pods", "splitserve-test")
                if pod and pod["metadata"]["uid"] not in seen:
                    seen.add(pod["metadata"]["uid"])
                    namespace.patch(
                        "pods", "splitserve-test/status", {"status": {"phase": "Succeeded"}}
                    )
                futures.wait([test], timeout=0.1)
            test.result()

    namespace.install(values)
    claim = namespace.get("persistentvolumeclaims", "splitserve-models")["metadata"]["uid"]
    run_test()
    run_test()
    namespace.helm("uninstall", "splitserve")
    namespace.install(values)
    run_test()
    assert len(seen) == 3
    assert namespace.get("persistentvolumeclaims", "splitserve-models")["metadata"]["uid"] == claim


@pytest.fixture(scope="module")
def operator_chart(server, tmp_path_factory):
    command = ["git", "archive", f"{OPERATOR_RELEASE}:deploy/helm"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    if done.returncode:
        pytest.skip(f"this checkout lacks the commit {OPERATOR_RELEASE}")
    folder = tmp_path_factory.mktemp("chart")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    server.define(open_crd("ray.io", "RayCluster"))
    return folder


def test_the_values_files_of_a_release_from_before_still_render(operator_chart):
    for file in (operator_chart / "values.yaml", *operator_chart.glob("examples/*.yaml")):
        assert ("Deployment", "splitserve-decode") in rendered(None, "--values", file)


@pytest.mark.parametrize("name", ["cpu", "production"])
def test_a_release_from_before_upgrades_with_its_own_values(server, operator_chart, name):
    namespace, file = server.namespace("privileged"), operator_chart / f"examples/{name}.yaml"

    def addresses():
        return {s["metadata"]["name"]: s["spec"]["clusterIP"] for s in namespace.list("services")}

    namespace.helm("install", "splitserve", operator_chart, "--values", file)
    secrets, services = secrets_of(namespace), addresses()
    namespace.install(None, "--values", file)
    assert secrets_of(namespace) == secrets and services.items() < addresses().items()
    assert namespace.get("deployments", "splitserve-decode")
    assert not server.http.get(f"/apis/ray.io/v1/namespaces/{namespace.name}/rayclusters").json()[
        "items"
    ]


def test_reusing_an_older_charts_defaults_is_refused_with_the_cure(namespace, operator_chart):
    namespace.helm("install", "splitserve", operator_chart, values={"decode": {"replicas": 2}})
    done = namespace.helm("upgrade", "splitserve", CHART, "--reuse-values", check=False)
    assert "upgrade with --reset-then-reuse-values" in done.stderr
    namespace.helm("upgrade", "splitserve", CHART, "--reset-then-reuse-values")
    assert counts(namespace) == [1, 2, 0]
