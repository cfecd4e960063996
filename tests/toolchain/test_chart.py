"""What the chart renders, with no cluster."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from splitserve.config import Config
from splitserve.core.roles import ROLES
from splitserve.tools.planner.goodput import Setup
from splitserve.tools.planner.helm_values import helm_values
from support.kube_server import CHART, EXAMPLES, helm, needs, rendered
from support.rendered_pods import by_name, config_of, container, environment, example, expand, pods

pytestmark = needs("helm")


def versions(values=None):
    parts = ("prefill", "decode", "router", "controller")
    return {n: config_of(pod).version for n, pod in pods(values).items() if n in parts}


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_every_part_can_load_its_settings_and_every_service_finds_its_pods(file):
    objects, templates = rendered(None, "--values", file), pods(None, "--values", file)
    for name, pod in templates.items():
        if name not in ("redis", "ray-store", "test"):
            assert name == "head" or config_of(pod).model != Config().model or "cpu" in file.name
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        assert pod["spec"].get("automountServiceAccountToken", True) == (name == "controller")
    for service in (content["spec"] for (kind, _), content in objects.items() if kind == "Service"):
        (pod,) = (
            pod
            for pod in templates.values()
            if service["selector"].items() <= pod["metadata"]["labels"].items()
        )
        ports = {port["name"] for port in pod["spec"]["containers"][0]["ports"]}
        assert {port["targetPort"] for port in service["ports"]} <= ports


def test_the_default_is_an_8b_model_on_one_gpu_a_worker_with_a_durable_head():
    objects = rendered()
    for role in ("prefill", "decode"):
        pod = pods()[role]
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1}
        assert (config_of(pod).model, config_of(pod).device) == ("Qwen/Qwen3-8B", "cuda")
    head = environment(pods()["head"])
    assert head["RAY_REDIS_ADDRESS"] == "splitserve-ray-store.default.svc:6379"
    assert head["REDIS_PASSWORD"] == environment(pods()["ray-store"])["PASSWORD"]
    assert head["RAY_external_storage_namespace"] == "default.splitserve"
    assert objects["StatefulSet", "splitserve-ray-store"]["spec"]["volumeClaimTemplates"]


def test_a_pod_has_a_gpu_for_each_rank_of_its_role():
    values = {"engine": {"tensor_parallel_size": 8}, "pools": {"cpu": {"gpus": 0}}}
    values["engine"]["pools"] = {
        "long": {"min_prompt_tokens": 9, "role": "prefill"},
        "cpu": {"shapes": ["short"], "workers": 0},
    }
    own = {"tensor_parallel_size": 1, "kv_cache_dtype": "auto"}
    values["canary"] = {"decode": {"replicas": 1, "engine": own}}
    found = pods(values, "--values", CHART / "examples/70b-fp8.yaml")
    sizes = {"prefill": 2, "decode": 4, "colocated": 8, "pool-long": 2, "pool-cpu": 4}
    for group, ranks in (sizes | {"canary-decode": 1}).items():
        pod = found[group]
        assert {config_of(pod).ranks(role) for role in ROLES} == {ranks}
        assert pod["metadata"]["labels"]["splitserve/ranks"] == str(ranks)
        limits = container(pod)["resources"]["limits"]
        assert limits == ({} if group == "pool-cpu" else {"nvidia.com/gpu": ranks})


def test_a_group_overrides_what_workers_share_even_with_zero_or_false():
    shared = {"unlimitedMemlock": True, "nodeSelector": {"zone": "a"}, "env": {"A": "$(B) $$"}}
    shared["rdmaResource"] = "rdma/hca"
    decode = {"gpus": 0, "unlimitedMemlock": False, "nodeSelector": {"kind": "cpu"}}
    decode["engine"] = {"require_rdma": False, "max_num_seqs": 2_000_000, "drain_timeout_s": 600.5}
    engine = {"require_rdma": True, "max_num_seqs": 8, "ttft_slo_ms": 500}
    found = pods({"engine": engine, "workers": shared, "decode": decode})
    prefill, decode = config_of(found["prefill"]), config_of(found["decode"])
    assert (prefill.require_rdma, prefill.max_num_seqs, prefill.ttft_slo_ms) == (True, 8, None)
    assert (decode.require_rdma, decode.max_num_seqs, decode.device) == (False, 2_000_000, "cpu")
    spec = found["decode"]["spec"]
    assert spec["nodeSelector"] == {"zone": "a", "kind": "cpu"}
    assert spec["terminationGracePeriodSeconds"] == 621
    assert "prlimit" not in container(found["decode"])["command"][-1]
    assert (
        expand(by_name(container(found["decode"])["env"])["A"]["value"], {"B": "no"}) == "$(B) $$"
    )


def test_a_version_changes_with_a_workers_settings_or_image_and_nothing_else():
    first = versions()
    assert len(set(first.values())) == 1
    harmless = {"engine": {"ttft_slo_ms": 100}, "decode": {"replicas": 9}, "canary": {"engine": {}}}
    assert versions(harmless | {"router": {"replicas": 5}}) == first
    for change in (
        {"engine": {"block_size": 32}},
        {"image": {"tag": "next"}},
        {"workers": {"podTemplate": {"spec": {"schedulerName": "other"}}}},
    ):
        assert not set(versions(change).values()) & set(first.values())
    for change in (
        {"decode": {"engine": {"spec_method": "ngram"}}},
        {"engine": {"decode_tensor_parallel_size": 2}},
    ):
        changed = versions(change)
        assert [part for part in first if changed[part] == first[part]] == ["prefill"]
    equal = {"prefill_tensor_parallel_size": 2, "decode_tensor_parallel_size": 2}
    assert len(set(versions({"engine": equal}).values())) == 1  # so roles change in place


def test_memlock_is_lifted_for_the_process_that_becomes_the_node(tmp_path):
    worker = container(pods(None, *example("roce"))["decode"])
    for program, line in {
        "splitserve-prlimit": '"$@"',
        "rm": '"$@"',
        "splitserve": '$$ "$@"',
    }.items():
        (tmp_path / program).write_text(f"#!/bin/sh\necho {line}\n")
        (tmp_path / program).chmod(0o755)
    command = [expand(part, {}) for part in worker["command"]]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        lines = process.stdout.read().splitlines()
    assert lines == [
        f"--pid {process.pid} --memlock=unlimited",
        "-f /tmp/ready",
        f"{process.pid} node",
    ]
    assert worker["securityContext"]["capabilities"]["add"] == ["SYS_RESOURCE"]
    assert worker["securityContext"]["allowPrivilegeEscalation"]


def test_decimals_can_be_set_on_the_command_line():
    settings = "canary.share=0.05,canary.decode.replicas=1,engine.drain_timeout_s=40.5"
    pod = pods(None, "--set", settings)["router"]
    assert (config_of(pod).canary_share, config_of(pod).drain_timeout_s) == (0.05, 40.5)
    assert pod["spec"]["terminationGracePeriodSeconds"] == 61


def test_the_planners_values_install():
    config = Config(model="some/model", ttft_slo_ms=900, kv_blocks=4000, dtype="bfloat16")
    values = yaml.safe_load(helm_values(config, Setup(prefill=2, decode=5, colocated=0), "a plan"))
    controller = config_of(pods(values)["controller"])
    assert controller.counts == {"prefill": 2, "decode": 5, "colocated": 0}
    assert (controller.ttft_slo_ms, controller.kv_blocks) == (900, 4000)


@pytest.mark.parametrize("revision", ["1234e56", "0899123", "0123456", "y"])
def test_the_planners_values_keep_a_revision_that_helm_could_take_for_a_number(revision, tmp_path):
    config, setup = Config(revision=revision), Setup(prefill=1, decode=1, colocated=0)
    (file := tmp_path / "values.yaml").write_text(helm_values(config, setup, "a plan"))
    assert config_of(pods(None, "--values", file)["decode"]).revision == revision


def test_blank_values_leave_settings_unset_and_a_list_arrives_whole():
    engine = {"revision": "", "ttft_slo_ms": None, "allowed_origins": ["https://a.example", "*"]}
    router = config_of(pods({"engine": engine, "auth": {"enabled": False}})["router"])
    assert (router.revision, router.ttft_slo_ms, router.api_key) == (None, None, None)
    assert router.allowed_origins == ("https://a.example", "*")


@pytest.mark.parametrize(
    ("values", "processes"),
    [
        ({}, 2),
        ({"router": {"resources": {"requests": {"cpu": "100m"}}}}, 1),
        ({"router": {"resources": {"limits": {"cpu": "7500m"}}}}, 8),
        ({"router": {"resources": {"limits": {"cpu": 8, "memory": "4Gi"}}}}, 5),
        ({"engine": {"api_server_count": 3}}, 3),
    ],
)
def test_a_router_has_a_process_for_each_core_that_its_memory_can_hold(values, processes):
    pod = pods(values)["router"]
    names = [variable["name"] for variable in container(pod)["env"]]
    assert config_of(pod).api_server_count == processes and len(names) == len(set(names))


@pytest.mark.parametrize("auth", [{}, {"enabled": False}, {"internalSecret": "mine"}])
def test_another_router_is_there_to_resume_a_lost_ones_streams(auth):
    objects = rendered({"auth": auth})
    spec = objects["Deployment", "splitserve-router"]["spec"]
    budget = objects["PodDisruptionBudget", "splitserve-router"]["spec"]
    assert spec["replicas"] > budget["maxUnavailable"] > 0
    (spread,) = spec["template"]["spec"]["topologySpreadConstraints"]
    assert spread["topologyKey"] == "kubernetes.io/hostname"
    assert spread["matchLabelKeys"] == ["pod-template-hash"]
    secret = by_name(container(spec["template"])["env"])["SPLITSERVE_CLUSTER_SECRET"]
    source = secret["valueFrom"]["secretKeyRef"]
    assert not source.get("optional")
    assert source["name"] == "mine" or objects["Secret", source["name"]]["data"][source["key"]]


def test_the_longest_release_name_gives_names_that_fit():
    services = []
    for release in ("a" * 53, "a" * 52 + "b"):
        text = helm(
            "template", release, CHART, "--set=modelCache.enabled=true,modelCache.download=true"
        ).stdout
        objects = [(o["kind"], o["metadata"]["name"]) for o in yaml.safe_load_all(text) if o]
        assert (
            max(len(name) for kind, name in objects if kind != "Deployment") <= 52
        )  # a StatefulSet's limit
        services.append({name for kind, name in objects if kind == "Service"})
    assert not services[0] & services[1]


def test_a_group_is_a_deployment_that_tells_the_controller_about_itself():
    values = {"decode": {"replicas": None}, "canary": {"prefill": {"replicas": 2}}}
    values["engine"] = {"pools": {"long": {"min_prompt_tokens": 9, "workers": 3}}}
    objects, found = rendered(values), {}
    for (kind, name), content in objects.items():
        if kind == "Deployment" and (
            group := content["metadata"]["labels"].get("splitserve/group")
        ):
            spec, about = content["spec"], content["metadata"]["annotations"]["splitserve/chart"]
            assert name == f"splitserve-{group}"
            assert spec["template"]["metadata"]["labels"]["splitserve/job"] == group
            assert "splitserve/job" not in spec["selector"]["matchLabels"]
            assert "ports" not in container(spec["template"])
            found[group] = spec.get("replicas"), json.loads(about)
    common = {"version": 2, "is_canary": False, "pool": "", "pod_wait_s": 300, "has_replicas": True}
    scaled = common | {"configured": {"prefill": 1, "decode": None, "colocated": 0}}
    assert found == {
        "prefill": (1, scaled | {"role": "prefill"}),
        "decode": (None, scaled | {"role": "decode", "has_replicas": False}),
        "colocated": (0, scaled | {"role": "colocated"}),
        "canary-prefill": (2, common | {"role": "prefill", "is_canary": True}),
        "pool-long": (3, common | {"role": "decode", "pool": "long"}),
    }
    assert config_of(pods(values)["controller"]).counts == {
        "prefill": 1,
        "decode": 1,
        "colocated": 0,
    }
    budget = objects["PodDisruptionBudget", "splitserve-worker"]["spec"]
    (rule,) = budget["selector"]["matchExpressions"]
    assert rule["operator"] == "NotIn"
    covered = {
        name
        for name, pod in pods(values).items()
        if budget["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        and pod["metadata"]["labels"][rule["key"]] not in rule["values"]
    }
    assert (covered, budget["maxUnavailable"]) == (set(found) - {"canary-prefill"}, 1)


def test_no_deployment_of_one_waits_for_its_old_pod_or_runs_beside_it():
    objects = rendered()
    for part in ("head", "controller", "redis"):
        strategy = objects["Deployment", f"splitserve-{part}"]["spec"]["strategy"]
        assert strategy["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"head": {"faultTolerance": False}}, {}),
        ({"rayStore": {"address": "db:1"}}, {"RAY_REDIS_ADDRESS": "db:1"}),
        (
            {"rayStore": {"address": "rediss://db:1", "passwordSecret": "db"}},
            {"RAY_REDIS_ADDRESS": "rediss://db:1", "REDIS_PASSWORD": "password"},
        ),
    ],
)
def test_rays_token_is_never_sent_to_a_store_of_the_users(values, expected):
    found = pods(values)
    assert {k: v for k, v in environment(found["head"]).items() if "REDIS" in k} == expected
    assert "ray-store" not in found


def test_the_parts_work_on_either_address_family():
    service = {"ipFamilyPolicy": "RequireDualStack", "ipFamilies": ["IPv6", "IPv4"]}
    values = {"podIpFamily": "IPv6", "router": {"service": service}}
    services = {n: o["spec"] for (kind, n), o in rendered(values).items() if kind == "Service"}
    assert service.items() <= services.pop("splitserve").items()
    assert [spec["ipFamilies"] for spec in services.values()] == [["IPv6"]] * 4
    found = pods(values)
    assert config_of(found["router"]).host == "::"
    assert config_of(found["controller"], "fd00::5").controller_address == "[fd00::5]:50052"
    assert config_of(found["controller"], "10.0.0.5").controller_address == "10.0.0.5:50052"
    assert container(found["redis"])["command"][1:4] == ["--bind", "*", "-::*"]


def test_a_digest_pins_an_image_but_not_a_canary_with_a_tag_of_its_own():
    router, worker = "sha256:" + "a" * 64, "sha256:" + "b" * 64
    values = {"image": {"routerDigest": router, "workerDigest": worker}}
    values["canary"] = {
        "prefill": {"replicas": 1},
        "decode": {"replicas": 1, "image": {"tag": "next"}},
    }
    images = {name: container(pod)["image"] for name, pod in pods(values).items()}
    assert {images[part] for part in ("router", "head", "controller", "test")} == {
        f"splitserve-router@{router}"
    }
    assert images["decode"] == images["canary-prefill"] == f"splitserve-worker@{worker}"
    assert images["canary-decode"] == "splitserve-worker:next"


def test_the_default_tag_is_that_of_the_last_build_or_else_the_version(tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "chart", ignore=shutil.ignore_patterns("image-tag"))
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert f"image: splitserve-worker:{version}\n" in helm("template", chart).stdout
    (chart / "image-tag").write_text("1.0-abc\n")
    assert "image: splitserve-worker:1.0-abc\n" in helm("template", chart).stdout
    assert "1.0-abc" not in helm("template", chart, "--set=image.tag=own").stdout


@pytest.mark.parametrize(("devices", "expected"), [("auto", [2, 4]), (1, [1, 1])])
def test_a_pod_has_an_rdma_device_for_each_rank_unless_told_otherwise(devices, expected):
    found = pods({"workers": {"rdmaDevices": devices}}, *example("70b-fp8"), *example("roce"))
    limits = [container(found[role])["resources"]["limits"] for role in ("prefill", "decode")]
    assert [its["nvidia.com/roce"] for its in limits] == expected


def scratch(**source):
    mounts = [{"name": "scratch", "mountPath": "/scratch"}]
    return {"volumes": [{"name": "scratch", **source}], "volumeMounts": mounts}


CACHED = {"modelCache": {"enabled": True}}
DISK_TIER = {"engine": {"kv_disk_path": "/scratch/kv", "kv_disk_size": 1.5}}


@pytest.mark.parametrize(
    ("values", "worker", "router"),
    [
        ({}, "20480Mi", "100Mi"),
        ({"workers": {"downloadSize": "1G"}, "router": {"downloadSize": 0}}, "954Mi", None),
        (CACHED, None, None),
        ({"engine": {"model": "/opt/in-the-image"}}, None, None),
        ({"engine": {"model": "/opt/in-the-image", "spec_model": "a/b"}}, "20480Mi", None),
        (
            {"workers": scratch(hostPath={"path": "/a"}) | {"env": {"HF_HOME": "/scratch"}}},
            None,
            "100Mi",
        ),
        (DISK_TIER | {"workers": scratch(emptyDir={})}, "22016Mi", "100Mi"),
        (CACHED | {"engine": {"kv_disk_path": "~/kv"}}, "16384Mi", None),
        (CACHED | DISK_TIER | {"workers": scratch(hostPath={"path": "/a"})}, None, None),
        (CACHED | DISK_TIER | {"workers": scratch(emptyDir={"medium": "Memory"})}, None, None),
        ({"workers": {"resources": {"requests": {"ephemeral-storage": "5Gi"}}}}, "5Gi", "100Mi"),
        ({"workers": {"resources": {"limits": {"ephemeral-storage": "5Gi"}}}}, None, "100Mi"),
    ],
)
def test_a_pod_requests_what_it_writes_to_its_machines_disk(values, worker, router):
    found = pods(values)
    requests = [container(found[part])["resources"]["requests"] for part in ("decode", "router")]
    assert [its.get("ephemeral-storage") for its in requests] == [worker, router]


def test_the_download_is_told_that_spec_model_is_a_head():
    engine = {"spec_method": "eagle3", "spec_model": "a/b"}
    found = pods({"modelCache": {"enabled": True, "download": True}, "engine": engine})
    (config,) = [config_of(pod) for name, pod in found.items() if name.startswith("download")]
    assert (config.spec_method, config.spec_model) == ("eagle3", "a/b")


def test_nothing_is_written_to_a_read_only_cache():
    found = pods({"modelCache": {"existingClaim": "weights", "readOnly": True}})
    for pod in (found["decode"], found["router"]):
        assert by_name(container(pod)["volumeMounts"])["models"]["readOnly"]
        assert by_name(pod["spec"]["volumes"])["models"]["persistentVolumeClaim"]["readOnly"]
        variables = environment(pod)
        assert variables["HF_HOME"].startswith("/tmp/")
        assert (variables["HF_HUB_CACHE"], variables["HF_HUB_OFFLINE"]) == ("/models/hub", "1")


def test_the_cpu_example_fits_a_laptop_during_a_rollout():
    counts = {"prefill": 2, "decode": 2, "router": 4, "colocated": 0, "test": 0}
    millicores, mebibytes = 950, 400  # what Kubernetes's own pods request on kind
    for name, pod in pods(None, *example("cpu")).items():
        if count := counts.get(name, 1):
            resources = container(pod)["resources"]
            assert "cpu" not in resources.get("limits", {})
            millicores += count * int(resources["requests"]["cpu"].removesuffix("m"))
            mebibytes += count * int(resources["requests"]["memory"].removesuffix("Mi"))
    assert millicores <= 4000 and mebibytes <= 7.5 * 1024  # the kernel keeps the rest
