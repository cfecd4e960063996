"""One installation, whose tests follow each other. Only KubeRay and the kubelet are stand-ins."""

import asyncio
import json
import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from support.certificates import write_certificates
from support.checkpoints import write_checkpoint
from support.kube_server import CHART, KubeServer, needs
from support.rehearsal import Rehearsal

pytestmark = needs("helm", "etcd", "kube-apiserver", "kube-controller-manager")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rehearsal")
    tiny = str(write_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=2048))
    files = write_certificates(folder / "tls")
    with KubeServer(folder, "deployment,replicaset,statefulset,job") as server:
        server.define_rayclusters()
        namespace = server.namespace()
        pems = {
            n: Path(f).read_text()
            for n, f in zip(("ca.crt", "tls.crt", "tls.key"), files, strict=True)
        }
        namespace.create("secrets", {"metadata": {"name": "pems"}, "stringData": pems})
        values = {
            "engine": {"model": tiny, "dtype": "float32", "handoff": "always"},
            "tls": {"existingSecret": "pems", "clusterSecret": "pems"},
            "modelCache": {"enabled": True, "download": True},
            "rollout": {"minReadySeconds": 1, "podWaitSeconds": 5},
            "router": {"replicas": 1},
        }
        values["engine"]["liveness_timeout_s"] = 10  # a dozen parts share the cores
        namespace.install(values, "--values", CHART / "examples/cpu.yaml")
        with Rehearsal(namespace, folder, tiny, files[0]) as rehearsal:
            yield rehearsal


@pytest.fixture(autouse=True)
async def _no_pod_is_killed(cluster):
    await cluster.settled()
    yield
    assert not cluster.kuberay.unnamed_deletions
    assert not {
        n: c.failed_probes for n, c in cluster.kubelet.containers.items() if c.failed_probes
    }


async def upgrade(cluster, values):
    done = await asyncio.to_thread(cluster.namespace.install, values, "--reuse-values")
    return re.search(r"at version (\w+)", done.stdout)[1]


def groups(cluster):
    specs = cluster.namespace.get("rayclusters", "splitserve")["spec"]["workerGroupSpecs"]
    return {spec["groupName"]: spec["replicas"] for spec in specs if spec["replicas"]}


def ready_roles(cluster):
    return sorted(w["role"] for w in cluster.workers().values() if w["state"] == "ready")


async def test_it_passes_its_probes_and_serves_a_hand_off(cluster):
    route, workers = await cluster.same(300), cluster.workers()
    assert route.transferred_tokens == 288
    assert [workers[w]["role"] for w in (route.prefill_worker, route.decode_worker)] == [
        "prefill",
        "decode",
    ]
    containers = cluster.kubelet.containers
    for name, worker in workers.items():  # each is in the pod that it is named for
        assert worker["pid"] in [process.pid for process in containers[name].family()]
    await cluster.until(lambda: all(c.is_ready for c in containers.values() if c.is_running))
    (download,) = (c for c in containers.values() if c.part == "download")
    assert download.process.wait(60) == 0
    assert not [name for name, container in containers.items() if container.restarts]


async def test_helm_test_gets_an_answer(cluster):
    await asyncio.to_thread(cluster.namespace.helm, "test", "splitserve")
    assert "8 out" in cluster.kubelet.containers["splitserve-test"].output


async def test_the_network_policies_admit_every_connection_that_is_in_use(cluster):
    await cluster.same(300)
    admitted = {
        policy["spec"]["podSelector"]["matchLabels"]["splitserve/part"]: {
            peer["podSelector"]["matchLabels"]["splitserve/part"]
            for peer in policy["spec"]["ingress"][0]["from"]
        }
        for policy in cluster.namespace.list("networkpolicies")
    }
    owners = {p.pid: c for c in cluster.kubelet.containers.values() for p in c.family()}
    sockets = [s for s in psutil.net_connections("tcp") if s.pid in owners]
    listeners = {s.laddr.port: owners[s.pid] for s in sockets if s.status == "LISTEN"}
    used = {
        (owners[s.pid].part, listeners[s.raddr.port].part)
        for s in sockets
        if s.raddr and listeners.get(s.raddr.port, owners[s.pid]) is not owners[s.pid]
    }
    assert {("head", "ray-store"), ("worker", "redis"), ("router", "worker")} <= used
    assert not {(a, b) for a, b in used if b != "router" and a not in admitted[b]}
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}


async def test_a_change_rolls_out_under_load_with_both_roles_throughout(cluster):
    before, most = cluster.workers(), 0

    async def watch():
        nonlocal most
        while True:
            assert {"prefill", "decode"} <= set(await asyncio.to_thread(ready_roles, cluster))
            most = max(most, len(await asyncio.to_thread(cluster.workers)))
            await asyncio.sleep(0.3)

    async with cluster.load() as routes, asyncio.TaskGroup() as group:
        watching = group.create_task(watch())
        await cluster.settled(await upgrade(cluster, {"engine": {"kv_blocks": 768}}))
        watching.cancel()
    after = cluster.workers()
    assert not before.keys() & after.keys() and groups(cluster) == {"prefill": 1, "decode": 1}
    assert [w["blocks"]["total"] for w in after.values()] == [768, 768]
    assert most > 2 and len({route.decode_worker for route in routes}) == 2
    assert (await cluster.same(300)).transferred_tokens == 288
    print(f"{len(routes)} requests during the rollout")


async def test_a_revision_that_cannot_start_costs_no_worker_and_is_rolled_back(cluster):
    before, version = cluster.workers(), cluster.status()["config_version"]
    async with cluster.load():
        await upgrade(cluster, {"workers": {"engine": {"model": "/missing"}}})
        problem = await cluster.until(lambda: cluster.status()["scaling"]["problem"])
        assert "'/missing' is not a folder" in problem
        assert {id for id, worker in cluster.workers().items() if worker["outdated"]} == set(before)
        (first,) = cluster.workers().keys() - before.keys()
        await cluster.until(lambda: cluster.workers().keys() - {first, *before})  # for its crashes
        await asyncio.to_thread(cluster.namespace.helm, "rollback", "splitserve")
        await cluster.settled(version)
    assert {id: w["pid"] for id, w in cluster.workers().items()} == {
        id: w["pid"] for id, w in before.items()
    }


async def test_scale_adds_a_pod_changes_a_role_in_place_and_drains(cluster):
    async def scale(*flags):
        done = await asyncio.to_thread(cluster.command, "scale", *flags)
        assert "reached in" in done.stdout, done.stderr
        return done.stdout

    async with cluster.load():
        assert "new-decode-1: starts as decode" in await scale("--decode", 2)
        pids = {w["pid"] for w in cluster.workers().values()}
        assert "from decode to prefill" in await scale("--prefill", 2, "--decode", 1)
        assert {w["pid"] for w in cluster.workers().values()} == pids
        await upgrade(cluster, {"controller": {"podAnnotations": {"restarted": "once"}}})
        await cluster.until(lambda: len(cluster.kubelet.endpoints("controller")) != 1)
        await cluster.until(lambda: cluster.kubelet.endpoints("controller"))
        assert "drains, from prefill" in await scale("--prefill", 1)
        await cluster.settled()
    assert {w["pid"] for w in cluster.workers().values()} < pids
    assert groups(cluster) == {"prefill": 1, "decode": 1}


async def test_an_evicted_pod_drains_and_another_takes_its_place(cluster):
    async with cluster.load():
        evicted = (await cluster.same(300)).prefill_worker
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted}}
        cluster.namespace.create("pods", eviction, f"{evicted}/eviction")
        await cluster.until(lambda: evicted not in cluster.workers())
        await cluster.settled()
    assert ready_roles(cluster) == ["decode", "prefill"]
    container = cluster.kubelet.containers[evicted]
    assert container.process.returncode == 0
    lines = [json.loads(line) for line in container.output.splitlines() if line.startswith("{")]
    assert f"{evicted}: draining" in [line["message"] for line in lines]


async def test_workers_outlive_rays_head_and_are_still_restarted(cluster):
    before = {id: w["pid"] for id, w in cluster.workers().items()}
    (head,) = cluster.kubelet.running("head")
    async with cluster.load():
        await upgrade(cluster, {"head": {"podAnnotations": {"restarted": "once"}}})
        await cluster.until(lambda: cluster.kubelet.endpoints("head") not in ([], [head]))
        prefill = (await cluster.same(300)).prefill_worker
        assert {id: w["pid"] for id, w in cluster.workers().items()} == before
        os.kill(before[prefill], signal.SIGKILL)
        await cluster.until(
            lambda: cluster.workers()[prefill]["pid"] not in (None, before[prefill])
        )
    assert cluster.workers().keys() == before.keys()


async def test_a_canary_and_a_pool_get_pods_and_their_requests(cluster):
    canary = {"share": 1, "decode": {"replicas": 1}, "engine": {"kv_blocks": 500}}
    pools = {"long": {"min_prompt_tokens": 500}}
    await upgrade(cluster, {"canary": canary, "engine": {"pools": pools}})
    await cluster.until(lambda: len(ready_roles(cluster)) == 4)
    await cluster.settled()
    assert "-canary-decode-" in (await cluster.same()).decode_worker
    await upgrade(cluster, {"canary": {"share": 0, "decode": {"replicas": 0}}})
    await cluster.until(lambda: len(cluster.workers()) == 3)
    await cluster.settled()
    assert "-pool-long-" in (await cluster.same(600)).decode_worker


async def test_the_last_worker_that_generates_serves_until_another_can(cluster):
    await upgrade(cluster, {"engine": {"pools": {"long": {"workers": 0}}}})
    await cluster.until(lambda: len(cluster.workers()) == 2)
    colocated = {"replicas": 1, "engine": {"max_num_seqs": 32}}  # so that no role changes in place
    async with cluster.load():
        await upgrade(cluster, {"decode": {"replicas": 0}, "colocated": colocated})
        await cluster.until(lambda: ready_roles(cluster) == ["colocated", "prefill"])
        await cluster.settled()


async def test_a_role_rolls_out_to_two_ranks_which_restart_together_in_their_pod(cluster):
    def of(role):
        return next(worker for worker in cluster.workers().values() if worker["role"] == role)

    kept = of("colocated")["pid"]
    async with cluster.load():
        version = await upgrade(cluster, {"engine": {"prefill_tensor_parallel_size": 2}})
        await cluster.until(lambda: cluster.status()["scaling"]["config_version"] == version)
        await cluster.settled()
        name, pids = of("prefill")["id"], set(of("prefill")["rank_pids"])
        assert len(pids) == 2 and pids <= {p.pid for p in cluster.kubelet.containers[name].family()}
        os.kill(of("prefill")["rank_pids"][1], signal.SIGKILL)
        await cluster.until(lambda: len(set(of("prefill")["rank_pids"]) - pids) == 2)
        await cluster.settled()
    assert not any(map(psutil.pid_exists, pids))
    assert (of("prefill")["id"], of("colocated")["pid"]) == (name, kept)
