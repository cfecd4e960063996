"""Kubernetes's own structures, passed through the chart."""

import re

import pytest

from splitserve.router.telemetry.catalog import WORKERS
from support.kube_server import needs, rendered
from support.rendered_pods import by_name, container, environment, example, pods

pytestmark = needs("helm")


def template(**spec):
    return {"podTemplate": {"spec": spec}}


def worker(**fields):
    return template(containers=[{"name": "worker"} | fields])


def test_every_pod_takes_a_template_of_its_own():
    parts = {"decode": "decode", "router": "router", "controller": "controller", "head": "head"}
    parts |= {"redis": "redis", "rayStore": "ray-store", "modelCache": "download", "test": "test"}
    values = {key: template(schedulerName=part) for key, part in parts.items()}
    values["modelCache"] |= {"enabled": True, "download": True}
    found = {name: pod["spec"].get("schedulerName") for name, pod in pods(values).items()}
    assert found == {part: part for part in parts.values()} | {"prefill": None, "colocated": None}


def test_the_example_adds_its_fields_and_keeps_the_charts():
    found, plain = pods(None, *example("pass-through")), pods()["decode"]
    pod = found["decode"]
    assert pod["metadata"]["labels"].keys() == plain["metadata"]["labels"].keys() | {"team"}
    own, sidecar = pod["spec"]["containers"]
    assert own["command"] == container(plain)["command"] and own["envFrom"]
    assert environment(pod)["NODE_NAME"] == "spec.nodeName"
    assert own["resources"] == {
        "requests": {"cpu": 4, "memory": "32Gi"},
        "limits": {},
        "claims": [{"name": "gpu"}],
    }
    assert environment(pod)["SPLITSERVE_DEVICE"] == "cuda"
    assert (sidecar["name"], pod["spec"]["initContainers"][0]["name"]) == (
        "telemetry",
        "await-weights",
    )
    assert pod["spec"]["topologySpreadConstraints"]
    assert "topologySpreadConstraints" not in found["prefill"]["spec"]


@pytest.mark.parametrize(("resource", "limits"), [("a.com/gpu", {"a.com/gpu": 1}), ("", {})])
def test_a_claim_of_another_name_supplies_the_gpus_only_if_told_so(resource, limits):
    values = worker(resources={"claims": [{"name": "cards"}]}) | {"gpuResource": resource}
    values["podTemplate"]["spec"]["resourceClaims"] = [{"name": "cards", "resourceClaimName": "a"}]
    assert container(pods({"workers": values})["decode"])["resources"]["limits"] == limits


def test_a_canarys_template_is_merged_over_its_roles_and_that_over_the_workers():
    def layer(image, variable):
        return template(containers=[{"name": "side", "image": image, "env": [{"name": variable}]}])

    values = {"workers": layer("a", "A"), "decode": layer("b", "B")}
    values["canary"] = {"decode": layer("c", "C") | {"replicas": 1}}
    found = pods(values)
    for group, names in {"prefill": "A", "decode": "AB", "canary-decode": "ABC"}.items():
        _, sidecar = found[group]["spec"]["containers"]
        assert (sidecar["image"], list(by_name(sidecar["env"]))) == (names[-1].lower(), list(names))


def test_a_variable_or_a_volume_ends_with_one_source():
    secret, field = {"secretKeyRef": {"name": "s", "key": "k"}}, {"fieldRef": {"fieldPath": "a"}}
    shared = {"env": {"A": {"valueFrom": secret}, "B": {"valueFrom": secret}, "C": "text"}}
    decode = worker(env=[{"name": "C", "valueFrom": field}])
    decode["env"] = {"A": {"valueFrom": field}, "B": "text"}
    decode["podTemplate"]["spec"]["volumes"] = [
        {"name": "models", "hostPath": {"path": "/nvme"}},
        {"name": "shm", "emptyDir": {"sizeLimit": "8Gi"}},
    ]
    pod = pods({"workers": shared, "decode": decode})["decode"]
    env, volumes = by_name(container(pod)["env"]), by_name(pod["spec"]["volumes"])
    assert [env[name] for name in "ABC"] == [
        {"valueFrom": field},
        {"value": "text"},
        {"valueFrom": field},
    ]
    assert volumes["models"] == {"hostPath": {"path": "/nvme"}}
    assert volumes["shm"] == {"emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}}


def test_a_mount_is_changed_by_name_and_added_at_a_new_path():
    second = {"name": "tmp", "mountPath": "/var/cache", "subPath": "cache"}
    values = {"workers": worker(volumeMounts=[{"name": "models", "subPath": "a"}, second])}
    assert container(pods(values)["decode"])["volumeMounts"] == [
        {"name": "tmp", "mountPath": "/tmp"},
        {"name": "shm", "mountPath": "/dev/shm"},
        {"name": "models", "mountPath": "/models", "subPath": "a"},
        second,
    ]


def test_null_removes_a_key_and_own_tolerations_keep_the_charts():
    own = {"key": "gpu", "operator": "Exists"}
    changes = template(securityContext={"fsGroup": None}, tolerations=[own])
    found = pods({"workers": changes, "router": changes})
    for spec in (found["decode"]["spec"], found["router"]["spec"]):
        assert "fsGroup" not in spec["securityContext"] and spec["securityContext"]["runAsNonRoot"]
        assert spec["tolerations"][0] == own and len(spec["tolerations"]) == 3


def test_pods_on_the_machines_network_find_the_services_and_are_let_in():
    machines = {"ipBlock": {"cidr": "192.0.2.0/24"}}

    def open_parts(values):
        policies = {n: o for (kind, n), o in rendered(values).items() if kind == "NetworkPolicy"}
        return {
            name.removeprefix("splitserve-")
            for name, policy in policies.items()
            if machines in policy["spec"]["ingress"][0]["from"]
        }

    values = {"workers": template(hostNetwork=True), "networkPolicy": {"extraPeers": [machines]}}
    assert pods(values)["decode"]["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert open_parts(values) == {"head", "worker", "controller", "redis"}
    assert "ray-store" in open_parts(values | {"head": template(hostNetwork=True)})


def test_the_controllers_role_goes_to_the_account_that_it_runs_as():
    objects = rendered({"controller": template(serviceAccountName="own")})
    assert objects["RoleBinding", "splitserve-controller"]["subjects"][0]["name"] == "own"


def test_an_extra_object_may_be_a_map_or_a_text():
    head = "{apiVersion: v1, kind: ConfigMap, metadata: {name: {{ .Release.Name }}-text}}"
    as_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "{{ .Release.Name }}"}}
    names = {
        name for kind, name in rendered({"extraObjects": [head, as_map]}) if kind == "ConfigMap"
    }
    assert names == {"splitserve", "splitserve-text"}


def test_keda_scales_a_deployment_that_has_no_count_on_metrics_that_routers_export():
    objects = rendered(None, *example("keda"))
    spec = objects["ScaledObject", "splitserve-decode"]["spec"]
    assert "replicas" not in objects["Deployment", spec["scaleTargetRef"]["name"]]["spec"]
    query = spec["triggers"][0]["metadata"]["query"]
    used = set(re.findall(r"splitserve_\w+", query))
    assert used and used <= {WORKERS.prefix + name for name in WORKERS.metrics}
    assert {"worker", "role"} <= set(WORKERS.labels) and 'namespace="default"' in query
