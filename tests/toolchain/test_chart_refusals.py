"""Values that cannot work are refused as the chart renders, and those just beside them are not."""

import pytest

from support.kube_server import CHART, helm, needs
from support.rendered_pods import config_of, pods, refusal

pytestmark = needs("helm")

READ_ONLY = {"existingClaim": "weights", "readOnly": True}
ON_HOST = {"podTemplate": {"spec": {"hostNetwork": True}}}
ROUTE = {"enabled": True, "parentRefs": [{"name": "public"}], "hostnames": ["llm.example.com"]}
OWN_DRAFT = {"engine": {"spec_model": "a/b"}}
RDMA = {"engine": {"require_rdma": True}}


def worker(**fields):
    return {"workers": {"podTemplate": {"spec": {"containers": [{"name": "worker"} | fields]}}}}


def labelled(label):
    return {"podTemplate": {"metadata": {"labels": {label: "other"}}}}


def limited(**limits):
    return {"resources": {"limits": limits}}


def host_tier(gib, **workers):
    return {"engine": {"kv_offloading_size": gib}, "workers": workers}


def disk_tier(**source):
    mounts = [{"name": "disk", "mountPath": "/disk/"}]
    workers = {"volumes": [{"name": "disk"} | source], "volumeMounts": mounts}
    return {"engine": {"kv_disk_path": "/disk/kv", "kv_disk_size": 40}, "workers": workers}


def pooled(engine, **own):
    return {"engine": engine | {"pools": {"long": {"min_prompt_tokens": 9} | own}}}


def claim_of(size):
    return {"volumeClaimTemplate": {"spec": {"resources": {"requests": {"storage": size}}}}}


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
        ({"modelCache": READ_ONLY | {"download": True}}, "cannot write to a volume that is"),
        ({"modelCache": {"enabled": True, "readOnly": True}}, "already holds the model"),
        (
            worker(volumeMounts=[{"name": "models", "readOnly": True}]),
            "/models, which is read-only",
        ),
        ({"router": {"env": {"HF_HOME": "/cache"}}}, "router would download the model to /cache"),
        ({"engine": {"model": "/models/own"}}, "/models/own in an empty volume"),
        ({"engine": {"pools": {"long-": {"min_prompt_tokens": 9}}}}, "cannot end with a dash"),
        ({"engine": {"autoscale": True}, "decode": {"replicas": None}}, "decode.replicas is null"),
        ({"engine": {"device": "cuda"}, "workers": {"gpus": 0}}, "gpus: 0 and device: cuda"),
        ({"engine": {"spec_method": "draft_model"}}, "name one in engine.spec_model"),
        ({"engine": {"spec_method": "ngram", "spec_model": "a/b"}}, "no use for spec_model"),
        ({"engine": {"spec_method": "eagle3"}}, "eagle3: name one in engine.spec_model"),
        ({"engine": {"spec_method": "mtp", "spec_model": "a/b"}}, "no use for spec_model"),
        (
            {"engine": {"spec_method": "draft_model"}, "workers": OWN_DRAFT},
            "engine has spec_method: draft_model",
        ),
        (
            pooled({}, spec_method="draft_model") | {"workers": OWN_DRAFT},
            "engine.pools.long has spec_method: draft_model",
        ),
        (
            pooled({"spec_method": "ngram"}, spec_method="none") | {"pools": {"long": OWN_DRAFT}},
            "pool-long has spec_method: ngram",
        ),
        ({"engine": {"min_workers": 1}}, "the least is 2"),
        ({"image": {"tag": "0.1.0-cpu-0123456789ab"}}, "has no CUDA"),
        ({"engine": {"kv_blocks": 10, "max_model_len": 161}}, "kv_blocks for 160 tokens"),
        ({"engine": {"require_rdma": True}}, "no RDMA device: set workers.rdmaResource"),
        ({"engine": {"require_rdma": True, "transport": "grpc"}}, "and transport: grpc"),
        ({"workers": {"env": {"UCX_TLS": "rc,cuda_ipc"}}}, "add cuda_copy"),
        ({"workers": {"gpuResource": ""}}, "would get no GPU"),
        (
            worker(resources={"claims": [{"name": "gpu"}]}),
            "add it to podTemplate.spec.resourceClaims",
        ),
        (worker(resources={"limits": {"nvidia.com/gpu": 2}}), "nvidia.com/gpu: 2, and needs 1"),
        (worker(env=[{"name": "SPLITSERVE_MODEL", "value": "m"}]), "give settings under engine"),
        (worker(name="workr"), "workr with no image: give it one, or name it worker"),
        ({"head": {"podTemplate": {"containers": []}}}, "'containers' not allowed"),
        ({"decode": labelled("splitserve/job")}, "of decode sets the label splitserve/job"),
        (
            {"router": labelled("app.kubernetes.io/instance")},
            "the label app.kubernetes.io/instance",
        ),
        ({"prefill": ON_HOST}, "hostNetwork (prefill): add the machines' addresses"),
        ({"router": ON_HOST, "head": ON_HOST}, "hostNetwork (router, head)"),
        (
            {"workers": limited(memory="32G")},
            "requests.memory: 32Gi, above resources.limits.memory: 32G,",
        ),
        ({"router": limited(cpu="1999m")}, "router has resources.requests.cpu: 2, above"),
        ({"head": limited(memory=2**31 - 1)}, "head has resources.requests.memory: 2Gi, above"),
        (worker(resources={"limits": {"memory": "40GB"}}), "40GB is not a Kubernetes quantity"),
        ({"redis": limited(memory="1Gi") | {"maxMemory": "1gb"}}, "redis.maxMemory is 1gb"),
        (
            host_tier(200),
            "(200 for kv_offloading_size, 1 for shmSize), and resources.requests.memory is 32Gi",
        ),
        (host_tier(31), "more than 32 GiB"),
        (host_tier(37, **limited(memory="40G")), "resources.limits.memory is 40G"),
        (host_tier(24, gpus=0), "8 for the KV pool by cpu_memory_utilization"),
        ({"engine": {"kv_disk_path": "/tmpfiles"}}, "/tmpfiles, on the read-only root"),
        (disk_tier(nfs={"readOnly": True}), "on the read-only volume disk"),
        (disk_tier(emptyDir={"sizeLimit": "40G"}), "the sizeLimit of the volume disk is 40G"),
        (disk_tier(ephemeral=claim_of("39Gi")), "the storage of the volume disk is 39Gi"),
        (disk_tier(emptyDir={"medium": "Memory"}), "40 for kv_disk_size on a volume in memory"),
        (
            {
                "engine": {"kv_disk_path": "/models/kv"},
                "modelCache": {"enabled": True, "size": "9Gi"},
            },
            "kv_disk_size: 16 (GiB), and modelCache.size is 9Gi",
        ),
        (
            {"engine": {"kv_disk_path": "kv"}, "workers": limited(**{"ephemeral-storage": "9Gi"})},
            "resources.limits.ephemeral-storage is 9Gi",
        ),
        ({"rollout": {"maxSurge": 0}}, "are both 0"),
        ({"rollout": {"maxSurge": "0%", "maxUnavailable": "0%"}}, "are both 0"),
        ({"decode": {"maxUnavailable": 2}}, "'maxUnavailable' not allowed"),
        ({"image": {"workerDigest": "abc"}}, "/image/workerDigest"),
        ({"router": {"service": {"httpPort": 50051}}}, "are both 50051"),
        (
            {"router": {"service": {"ipFamilies": ["IPv4", "IPv6"]}}},
            "set router.service.ipFamilyPolicy",
        ),
        (
            {"router": {"autoscaling": {"enabled": True}, "resources": None}},
            "set router.resources.requests.cpu",
        ),
        ({"httpRoute": {"enabled": True}}, "name one in httpRoute.parentRefs"),
        ({"httpRoute": ROUTE, "grpcRoute": ROUTE}, "give them different hostnames"),
        ({"inferencePool": {"enabled": True}}, "has no endpoint picker"),
    ],
)
def test_a_mistake_is_refused_by_name(values, message):
    assert message in refusal(values)


@pytest.mark.parametrize(
    "values",
    [
        host_tier(30.5),
        host_tier(37, **limited(memory="40Gi")),
        host_tier(37, **limited(memory=41e9)),
        host_tier(22, gpus=0),
        host_tier(200, resources=None),
        host_tier(8) | {"colocated": {"resources": {"requests": {"memory": "1Gi"}}}},
        disk_tier(emptyDir={"sizeLimit": "40Gi"}),
        disk_tier(ephemeral=claim_of("1T")),
        disk_tier(persistentVolumeClaim={"claimName": "of-unknown-size"}),
        {"router": limited(cpu="2000m", memory=2**31)},
        {"engine": {"kv_blocks": 10, "max_model_len": 160}},
        {"engine": {"model": "/models/own"}, "modelCache": READ_ONLY},
        RDMA | {"workers": limited(**{"rdma/hca": 1})},
        RDMA | worker(securityContext={"privileged": True}),
        {"image": {"tag": "0.1.0-cpu-0123456789ab"}, "workers": {"gpus": 0}},
        {"workers": {"env": {"UCX_TLS": "^tcp"}}},
        {"workers": {"env": {"UCX_TLS": "rc,cuda_copy,self"}}},
        {"workers": ON_HOST, "networkPolicy": {"enabled": False}},
        {"rollout": {"maxSurge": 0, "maxUnavailable": "25%"}},
        {"httpRoute": ROUTE, "grpcRoute": ROUTE | {"hostnames": ["grpc.example.com"]}},
    ],
)
def test_what_can_work_is_rendered(values):
    assert "decode" in pods(values)


@pytest.mark.parametrize(
    ("values", "draft_model"),
    [
        (pooled({"spec_model": "a/b"}, spec_method="ngram"), None),
        (pooled({"spec_model": "a/b"}, spec_method="none"), None),
        (pooled({"spec_model": "a/b"}, spec_method="mtp"), None),
        (pooled({"spec_model": "a/b", "spec_method": "medusa"}, spec_method="medusa"), "a/b"),
        (pooled({"spec_model": "a/b"}, spec_method="draft_model"), "a/b"),
        (pooled({"spec_method": "ngram"}, spec_model="c/d"), "c/d"),
    ],
)
def test_a_pool_may_draft_in_its_own_way(values, draft_model):
    assert config_of(pods(values)["pool-long"]).for_pool("long").spec_model == draft_model


@pytest.mark.parametrize("release", ["70b", "qwen2.5"])
def test_a_release_whose_name_no_service_can_have_is_refused(release):
    assert (
        f"the release's name is {release}" in helm("template", release, CHART, check=False).stderr
    )
