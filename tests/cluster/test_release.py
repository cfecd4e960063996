"""One installation on real pods, and all that befalls it. The tests follow each other."""

import ipaddress
import json
import time

import pytest

from support.certificates import write_certificates
from support.cluster.client import cut_off
from support.cluster.release import PARTS, WAIT, Release, name_of, part_of, restarts_of

pytestmark = pytest.mark.timeout(1200)
ENGINE = {"dtype": "float32", "handoff": "always", "kv_blocks": 256}
HEADLESS_S = 300


@pytest.fixture(scope="module")
def values(namespace, tiny, image_tag):
    values = namespace.values(tiny, image_tag) | {"rollout": {"minReadySeconds": 3}}
    values["engine"] |= ENGINE
    values["modelCache"]["readOnly"] = True
    return values


@pytest.fixture(scope="module")
def release(namespace, tiny, values):
    release = Release(namespace, tiny)
    release.install(values)
    return release


def names(pods):
    return set(map(name_of, pods))


def test_it_installs_as_non_root_and_moves_blocks_over_ucx_between_two_pods(release):
    assert "8 out" in release.namespace.helm("test", "splitserve", "--logs")
    route, workers = release.hands_off(), release.workers()
    (prefill,), (decode,) = release.pods("prefill"), release.pods("decode")
    assert (route.prefill_worker, route.decode_worker) == (name_of(prefill), name_of(decode))
    assert prefill["status"]["podIP"] != decode["status"]["podIP"]
    assert workers[name_of(decode)]["transport"] == "ucx/tcp"
    for pod in release.pods():
        assert release.namespace.kubectl("exec", name_of(pod), "--", "id", "-u") == "10001\n"
        assert not restarts_of(pod), name_of(pod)


def test_the_network_policies_admit_every_connection_that_is_in_use(release):
    def kind(pod):
        return pod["metadata"]["labels"]["splitserve/part"]

    admitted = {
        policy["spec"]["podSelector"]["matchLabels"]["splitserve/part"]: {
            peer["podSelector"]["matchLabels"]["splitserve/part"]
            for peer in policy["spec"]["ingress"][0]["from"]
        }
        for policy in release.namespace.list("networkpolicies")
    }
    pods = release.pods()
    kinds = {ipaddress.ip_address(pod["status"]["podIP"]): kind(pod) for pod in pods}
    used = {
        (kinds[caller], kind(pod))
        for pod in pods
        for caller in callers_of(release.namespace, pod)
        if caller in kinds and str(caller) != pod["status"]["podIP"]
    }
    assert {("head", "ray-store"), ("worker", "worker"), ("router", "controller")} <= used
    assert not {(a, b) for a, b in used if b != "router" and a not in admitted[b]}


def callers_of(namespace, pod):
    """The addresses that are connected to a port on which it listens."""
    text = namespace.kubectl("exec", name_of(pod), "--", "cat", "/proc/net/tcp", "/proc/net/tcp6")
    sockets = [line.split()[1:4] for line in text.splitlines() if "local_address" not in line]
    listening = {own.split(":")[1] for own, _, state in sockets if state == "0A"}
    for own, peer, state in sockets:
        if state == "01" and own.split(":")[1] in listening:
            raw = bytes.fromhex(peer.split(":")[0])  # in words of this machine's byte order
            words = (raw[at : at + 4][::-1] for at in range(0, len(raw), 4))
            address = ipaddress.ip_address(b"".join(words))
            yield getattr(address, "ipv4_mapped", None) or address


def test_a_new_configuration_rolls_out(release):
    before = release.workers()
    with release.load():
        release.upgrade({"engine": {"kv_blocks": 200}}, *WAIT)
        release.settle()
    after = release.workers()
    assert not before.keys() & after.keys() and release.hands_off()
    assert [worker["blocks"]["total"] for worker in after.values()] == [200, 200]


def test_a_revision_that_cannot_start_keeps_its_pods_and_costs_no_worker(release):
    before = release.lives()
    with release.load():
        release.upgrade({"decode": {"engine": {"model": "/missing"}}})
        problem = release.until(lambda: release.status()["scaling"]["problem"])
        assert "'/missing' is not a folder" in problem
        (new,) = release.workers().keys() - before.keys()
        release.until(lambda: release.namespace.kubectl("logs", new).count("is not a folder") > 3)
        assert release.lives()[new] == (None, 0)
        release.namespace.helm("rollback", "splitserve", *WAIT)
        release.settle()
    assert release.lives() == before


def test_a_new_image_rolls_out_and_is_rolled_back(release, next_image_tag):
    def have_the_next_code():
        script = "import splitserve; print(hasattr(splitserve, 'IS_NEXT'))"
        pods = (pod for pod in release.pods() if part_of(pod) not in ("redis", "ray-store"))
        return {
            release.namespace.kubectl("exec", n, "--", "python", "-c", script) for n in names(pods)
        }

    with release.load():
        release.upgrade({"image": {"tag": next_image_tag}}, *WAIT)
        release.settle()
        assert have_the_next_code() == {"True\n"}
        release.namespace.helm("rollback", "splitserve", *WAIT)
        release.settle()
        assert have_the_next_code() == {"False\n"}
    assert release.hands_off()


def test_scale_adds_a_pod_and_changes_a_role_that_outlasts_a_restart_of_all(release):
    def roles():
        return sorted(worker["role"] for worker in release.workers().values())

    with release.load():
        before = names(release.pods())
        started = release.scale("--decode=2").partition(": starts as decode\n")[0]
        (added,) = names(release.pods()) - before
        assert started in (added, "new-decode-1")  # Kubernetes may not have named it by then
        lives = release.lives()
        assert "from decode to prefill" in release.scale("--prefill=2", "--decode=1")
        assert release.lives() == lives
        before = names(release.pods()) - {"splitserve-ray-store-0"}
        release.namespace.kubectl("rollout", "restart", "deployments")
        release.until(lambda: not names(release.pods()) & before)
        release.settle()
        assert roles() == ["decode", "prefill", "prefill"]
        assert "drains, from prefill" in release.scale("--prefill=1")
        release.settle()
    assert roles() == ["decode", "prefill"] and release.hands_off()


def test_one_worker_at_a_time_is_evicted_and_drains(release):
    def evict(pod):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(pod)}}
        path = f"/api/v1/namespaces/{release.namespace.name}/pods/{name_of(pod)}/eviction"
        arguments = "create", f"--raw={path}", "--filename=-"
        return release.namespace.kubectl(*arguments, stdin=json.dumps(body), check=False)

    (prefill,), (decode,) = release.pods("prefill"), release.pods("decode")
    with release.load():
        assert "Success" in evict(decode)
        assert "disruption budget" in evict(prefill)
        release.settle()
    assert name_of(decode) not in release.workers() and release.hands_off()
    assert f"{name_of(decode)}: draining" in release.namespace.kept_log(name_of(decode))


@pytest.mark.parametrize("part", PARTS)
def test_a_deleted_pod_is_replaced_and_ends_no_other_worker(release, part):
    pod, lives = name_of(release.pods(part)[0]), release.lives()
    with release.load():
        release.namespace.kubectl("delete", "pod", pod)
        release.settle()
    lives.pop(pod, None)
    assert release.lives().items() >= lives.items() and release.hands_off()


def test_a_killed_container_gets_its_worker_back(release):
    """Its Ray node says no farewell, and the next one has the same pod."""
    (pod,) = names(release.pods("decode"))
    with release.load():
        release.process(pod, 1).kill()
        release.until(lambda: restarts_of(release.pods("decode")[0]))
        release.settle()
    assert release.hands_off().decode_worker == pod


def test_workers_of_any_size_outlive_five_minutes_without_the_head(release):
    """The head runs on, and hears nothing of them. Meanwhile one freezes, and is ended."""
    canary = {"share": 0.2, "decode": {"replicas": 1}}
    release.upgrade({"engine": {"prefill_tensor_parallel_size": 2}, "canary": canary}, *WAIT)
    release.settle()
    lives = release.lives()
    (frozen,) = names(release.pods("canary-decode"))
    with release.client() as client:
        release.until(lambda: release.same(client).decode_worker == frozen)
    with release.load():
        with cut_off(release.pods("head")[0]):
            ends_s = time.monotonic() + HEADLESS_S
            worker = release.process(frozen, lives.pop(frozen)[0])
            worker.suspend()
            release.until(lambda: not worker.is_running())
            release.until(lambda: time.monotonic() > ends_s, HEADLESS_S + 60)
        release.settle()
    assert release.lives().items() > lives.items()
    assert not any(restarts_of(pod) for pod in release.pods() if name_of(pod) == frozen)
    release.until(release.hands_off)


def test_an_install_right_after_an_uninstall_works(release, values, tmp_path):
    """This time with mutual TLS between the parts, and a pool."""
    namespace = release.namespace
    files = write_certificates(tmp_path)
    pems = zip(("ca.crt", "tls.crt", "tls.key"), files, strict=True)
    namespace.kubectl(
        "create", "secret", "generic", "pems", *(f"--from-file={k}={f}" for k, f in pems)
    )
    values = values | {"tls": {"clusterSecret": "pems"}}
    values["engine"] = values["engine"] | {"pools": {"long": {"min_prompt_tokens": 400}}}
    namespace.helm("uninstall", "splitserve")
    release.install(values)
    assert "8 out" in namespace.helm("test", "splitserve", "--logs")
    release.settle()
    with release.client() as client:
        assert release.same(client, 450).decode_worker.startswith("splitserve-pool-long-")
    assert release.hands_off()
