"""What the chart renders and refuses, with no cluster."""

import os
import subprocess

import pytest
import yaml

from splitserve.config import Config, load_config
from splitserve.core.roles import ROLES
from splitserve.tools.planner.goodput import Setup
from splitserve.tools.planner.helm_values import helm_values
from support.kube_server import CHART, EXAMPLES, ROOT, helm, needs, rendered
from support.kubelet import expand

pytestmark = needs("helm")


def pods(objects):
    """The templates, by group or by the last word of their owner's name."""
    cluster = objects["RayCluster", "splitserve"]["spec"]
    found = {group["groupName"]: group["template"] for group in cluster["workerGroupSpecs"]}
    found["head"] = cluster["headGroupSpec"]["template"]
    for (kind, _), content in objects.items():
        if kind in ("Deployment", "StatefulSet", "Job"):
            found[content["metadata"]["labels"]["splitserve/part"]] = content["spec"]["template"]
    return found


def config_of(pod):
    """As its first container would load it."""
    known = {"url": "redis://directory", "status.podIP": "10.0.0.1"}
    variables = {}
    for entry in pod["spec"]["containers"][0]["env"]:
        (source,) = entry.get("valueFrom", {"": {}}).values()
        key = source.get("key") or source.get("fieldPath")
        if key == "tenants":  # optional, and not in a generated Secret
            continue
        variables[entry["name"]] = known.get(key, key) if key else expand(entry["value"], variables)
    return load_config({}, environ=variables)


def versions(values=None):
    parts = ("prefill", "decode", "router", "controller")
    return {n: config_of(pod).version for n, pod in pods(rendered(values)).items() if n in parts}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda file: file.stem)
def test_every_part_can_load_its_settings_and_every_service_finds_its_pods(example):
    objects = rendered(None, "--values", example)
    templates = pods(objects)
    for name, pod in templates.items():
        if name not in ("redis", "ray-store"):
            assert name == "head" or config_of(pod).model != Config().model or "cpu" in example.name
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
        pod = pods(objects)[role]
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1}
        assert (config_of(pod).model, config_of(pod).device) == ("Qwen/Qwen3-8B", "cuda")
    store = objects["RayCluster", "splitserve"]["spec"]["gcsFaultToleranceOptions"]["redisAddress"]
    assert store == "splitserve-ray-store.default.svc:6379"
    assert objects["StatefulSet", "splitserve-ray-store"]["spec"]["volumeClaimTemplates"]


def test_a_pod_has_a_gpu_for_each_rank_of_its_role():
    values = {"engine": {"tensor_parallel_size": 8}, "pools": {"cpu": {"gpus": 0}}}
    values["engine"]["pools"] = {
        "long": {"min_prompt_tokens": 9, "role": "prefill"},
        "cpu": {"shapes": ["short"], "workers": 0},
    }
    own = {"tensor_parallel_size": 1, "kv_cache_dtype": "auto"}
    values["canary"] = {"decode": {"replicas": 1, "engine": own}}
    found = pods(rendered(values, "--values", CHART / "examples/70b-fp8.yaml"))
    sizes = {"prefill": 2, "decode": 4, "colocated": 8, "pool-long": 2, "pool-cpu": 4}
    for group, ranks in (sizes | {"canary-prefill": 2, "canary-decode": 1}).items():
        pod = found[group]
        assert {config_of(pod).ranks(role) for role in ROLES} == {ranks}
        assert pod["metadata"]["labels"]["splitserve/ranks"] == str(ranks)
        limits = pod["spec"]["containers"][0]["resources"]["limits"]
        assert limits == ({} if group == "pool-cpu" else {"nvidia.com/gpu": ranks})


def test_a_group_overrides_what_workers_share_even_with_zero_or_false():
    shared = {"unlimitedMemlock": True, "nodeSelector": {"zone": "a"}, "env": {"A": "$(B) $$"}}
    decode = {"gpus": 0, "unlimitedMemlock": False, "nodeSelector": {"kind": "cpu"}}
    decode["engine"] = {"require_rdma": False, "max_num_seqs": 2_000_000, "drain_timeout_s": 600.5}
    engine = {"require_rdma": True, "max_num_seqs": 8, "ttft_slo_ms": 500}
    found = pods(rendered({"engine": engine, "workers": shared, "decode": decode}))
    prefill, decode = config_of(found["prefill"]), config_of(found["decode"])
    assert (prefill.require_rdma, prefill.max_num_seqs, prefill.ttft_slo_ms) == (True, 8, None)
    assert (decode.require_rdma, decode.max_num_seqs, decode.device) == (False, 2_000_000, "cpu")
    spec = found["decode"]["spec"]
    assert spec["nodeSelector"] == {"zone": "a", "kind": "cpu"}
    assert spec["terminationGracePeriodSeconds"] == 621
    assert spec["containers"][0]["command"] == ["splitserve", "node"]
    assert expand(spec["containers"][0]["env"][-1]["value"], {"B": "no"}) == "$(B) $$"


def test_a_version_changes_with_a_workers_settings_or_image_and_nothing_else():
    first = versions()
    assert len(set(first.values())) == 1
    harmless = {"engine": {"ttft_slo_ms": 100}, "decode": {"replicas": 9}, "canary": {"engine": {}}}
    assert versions(harmless | {"router": {"replicas": 5}}) == first
    for change in ({"engine": {"block_size": 32}}, {"image": {"tag": "next"}}):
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
    (container,) = pods(rendered(None, "-f", CHART / "examples/roce.yaml"))["decode"]["spec"][
        "containers"
    ]
    for program, line in {"splitserve-prlimit": '"$@"', "splitserve": '$$ "$@"'}.items():
        (tmp_path / program).write_text(f"#!/bin/sh\necho {line}\n")
        (tmp_path / program).chmod(0o755)
    command = [expand(part, {}) for part in container["command"]]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        lines = process.stdout.read().splitlines()
    assert lines == [f"--pid {process.pid} --memlock=unlimited", f"{process.pid} node"]
    assert container["securityContext"]["capabilities"]["add"] == ["SYS_RESOURCE"]
    assert container["securityContext"]["allowPrivilegeEscalation"]


def test_decimals_can_be_set_on_the_command_line():
    settings = "canary.share=0.05,canary.decode.replicas=1,engine.drain_timeout_s=40.5"
    pod = pods(rendered(None, "--set", settings))["router"]
    assert (config_of(pod).canary_share, config_of(pod).drain_timeout_s) == (0.05, 40.5)
    assert pod["spec"]["terminationGracePeriodSeconds"] == 61


def test_the_planners_values_install():
    config = Config(model="some/model", ttft_slo_ms=900, kv_blocks=4000, dtype="bfloat16")
    values = yaml.safe_load(helm_values(config, Setup(prefill=2, decode=5, colocated=0), "a plan"))
    controller = config_of(pods(rendered(values))["controller"])
    assert controller.counts == {"prefill": 2, "decode": 5, "colocated": 0}
    assert (controller.ttft_slo_ms, controller.kv_blocks) == (900, 4000)


@pytest.mark.parametrize("revision", ["1234e56", "0899123", "0123456", "y"])
def test_the_planners_values_keep_a_revision_that_helm_could_take_for_a_number(revision, tmp_path):
    config, setup = Config(revision=revision), Setup(prefill=1, decode=1, colocated=0)
    (file := tmp_path / "values.yaml").write_text(helm_values(config, setup, "a plan"))
    assert config_of(pods(rendered(None, "--values", file))["decode"]).revision == revision


def test_blank_values_leave_settings_unset_and_a_list_arrives_whole():
    engine = {"revision": "", "ttft_slo_ms": None, "allowed_origins": ["https://a.example", "*"]}
    router = config_of(pods(rendered({"engine": engine, "auth": {"enabled": False}}))["router"])
    assert (router.revision, router.ttft_slo_ms, router.api_key) == (None, None, None)
    assert router.allowed_origins == ("https://a.example", "*")


def test_the_longest_release_name_gives_names_that_fit():
    names = set()
    for release in ("a" * 53, "a" * 52 + "b"):
        text = helm("template", release, CHART, "-f", CHART / "examples/production.yaml").stdout
        names.add(max((o["metadata"]["name"] for o in yaml.safe_load_all(text) if o), key=len))
    assert len(names) == 2 and max(map(len, names)) <= 52  # a StatefulSet's limit


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"prefil": {}}, "'prefil' not allowed"),
        ({"decode": {"replica": 2}}, "'replica' not allowed"),
        ({"engine": {"max_num_seq": 2}}, "'max_num_seq' not allowed"),
        ({"engine": {"api_key": "secret"}}, "'api_key' not allowed"),
        ({"engine": {"dtype": "fp8"}}, "/engine/dtype"),
        ({"engine": {"block_size": 24}}, "/engine/block_size"),
        ({"engine": {"pools": {"Long": {}}}}, "'Long' not allowed"),
        ({"engine": {"pools": {"long": {}}}}, "engine.pools.long needs shapes"),
        ({"engine": {"pools": {"decode": {"min_prompt_tokens": 9}}}}, "choose another"),
        ({"decode": {"engine": {"ttft_slo_ms": 2}}}, "'ttft_slo_ms' not allowed"),
        ({"workers": {"env": {"SPLITSERVE_MODEL": "m"}}}, "SPLITSERVE_MODEL"),
        ({"workers": {"env": {"UCX_MEMTYPE_CACHE": False}}}, "got boolean, want string"),
        ({"engine": {"gpu_memory_utilization": "1.5"}}, "/engine/gpu_memory_utilization"),
        ({"workers": {"gpus": "all"}}, "/workers/gpus"),
        ({"decode": {"gpus": 2}}, "decode has gpus: 2 and a tensor-parallel size of 1"),
        ({"workers": {"gpus": 1}, "engine": {"tensor_parallel_size": 2}}, "leave gpus at auto"),
        ({"decode": {"engine": {"prefill_tensor_parallel_size": 2}}}, "_size' not allowed"),
        ({"decode": {"engine": {"quantization": "int8"}}}, "and prefill differ in quantization"),
        ({"prefill": {"engine": {"kv_cache_dtype": "fp8"}}}, "differ in kv_cache_dtype"),
        ({"engine": {"kv_cache_dtype": "int8"}}, "8-bit KV is fp8 on a GPU"),
        ({"prefill": {"replicas": -1}}, "/prefill/replicas"),
        ({"decode": {"replicas": 0}}, "no worker could generate"),
        ({"engine": {"min_workers": 3}}, "is 2, which is not within"),
        ({"engine": {"autoscale": True}, "prefill": {"replicas": 0}}, "the autoscaler needs"),
        ({"pools": {"long": {}}}, "pools.long is not among engine.pools"),
        ({"canary": {"share": 0.1}}, "canary.decode.replicas must be"),
        ({"modelCache": {"download": True}}, "needs a volume"),
    ],
)
def test_a_mistake_is_refused_by_name(values, message):
    assert message in helm("template", CHART, values=values, check=False).stderr


def test_one_command_builds_and_pushes_the_images_that_the_chart_names():
    command = ["make", "-s", "images", "DOCKER=echo", "IMAGE=splitserve"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    pushed = {line.removeprefix("push ") for line in lines if line.startswith("push ")}
    templates = pods(rendered())
    assert pushed == {templates[p]["spec"]["containers"][0]["image"] for p in ("router", "decode")}
    for line in lines[::2]:
        assert f" AS {line.split()[4]}\n" in (ROOT / "deploy/Dockerfile").read_text()
