import asyncio
import itertools
import signal

import psutil
import pytest

from splitserve.kv_transfer.probe import Prober
from splitserve.router.api.admin import doctor
from support.clusters import cluster_of, random_prompt
from support.machines import fake_machine
from support.processes import Server
from support.waiting import until


async def examine(front):
    checks = (await front.http.post("/admin/doctor")).json()["checks"]
    return {(row["subject"], row["name"]): row for row in checks}


@pytest.fixture
def probers(monkeypatch):
    """Those of the workers in this process, in the order of their starts."""
    made = []

    def make(*arguments):
        made.append(Prober(*arguments))
        return made[-1]

    monkeypatch.setattr("splitserve.worker.server.Prober", make)
    return made


@pytest.mark.parametrize("transport", ["ucx", "grpc"])
async def test_every_worker_and_pair_is_checked_and_no_block_changes(
    tiny, redis_server, monkeypatch, tmp_path, transport, probers
):
    fake_machine(monkeypatch, tmp_path, state=None)
    names = ["prefill-0", "decode-0", "decode-1"]
    settings = {"transport": transport, "redis_url": redis_server.url, "cluster_secret": "s"}
    async with cluster_of(tiny, names, **settings) as cluster:
        await cluster.same(random_prompt(200, 0))
        await cluster.idle()

        def state():
            hosts = cluster.workers.values()
            pools = [prober._pool for prober in probers]
            assert len(pools) == len(names)
            books = [(host.engine.ledger, dict(host.transfers.counters)) for host in hosts]
            return books, [pool.numpy().tobytes() for pool in pools]

        before = state()
        rows = await examine(cluster.front)
        assert state() == before
        assert {row["status"] for row in rows.values()} == {"ok"}
        for key in itertools.product(names, ["gpu", "rdma", "memlock", "shm", "redis"]):
            del rows[key]
        assert {(r["source"], r["reader"]) for r in rows.values()} == {
            *itertools.permutations(names, 2)
        }
        assert all(r["transport"].startswith(transport) and r["bytes_per_s"] for r in rows.values())

        descriptors = psutil.Process().num_fds()
        for _ in range(2):
            await examine(cluster.front)
        await until(lambda: psutil.Process().num_fds() < descriptors + 10, 10)
        load = (cluster.same(random_prompt(100, seed), 30) for seed in range(3))
        await asyncio.gather(examine(cluster.front), examine(cluster.front), *load)


async def test_each_pair_has_its_own_lane_and_verdict(tiny, monkeypatch, tmp_path):
    fake_machine(monkeypatch, tmp_path)
    async with cluster_of(tiny, []) as cluster:
        await cluster.add_worker("decode-a")
        if cluster.workers["decode-a"].transfers.transport.describe() == "ucx/tcp":
            pytest.skip("UCX has no lane but TCP here")
        await cluster.add_worker("decode-strict", require_rdma=True)
        with monkeypatch.context() as patch:
            patch.setenv("UCX_TLS", "tcp")
            await cluster.add_worker("decode-tcp")
        await cluster.add_worker("decode-grpc", transport="grpc")
        await cluster.add_worker("decode-wide", block_size=32)
        rows = await examine(await cluster.add_router())

        def pair(source, reader, field):
            row = rows[f"decode-{source} -> decode-{reader}", "pair"]
            return row["status"], row[field]

        assert pair("strict", "a", "transport") == pair("a", "strict", "transport")
        assert pair("strict", "a", "transport") == ("ok", "ucx/cma")
        assert pair("tcp", "a", "transport") == ("warn", "ucx/tcp")
        assert pair("tcp", "strict", "transport") == ("fail", "ucx/tcp")
        assert not cluster.workers["decode-strict"].fatal.done()
        status, detail = pair("grpc", "a", "detail")
        assert status == "fail" and "the peer's transport is grpc" in detail
        status, detail = pair("wide", "a", "detail")
        assert status == "warn" and "fingerprints differ in block_size" in detail
        assert rows["decode-a", "redis"]["status"] == "warn"


async def test_pairs_that_time_leaves_out_are_counted(tiny, monkeypatch):
    monkeypatch.setattr(doctor, "_ROUNDS_S", -1)
    async with cluster_of(tiny) as cluster:
        assert "only 0 of 2" in (await examine(cluster.front))["cluster", "pairs"]["detail"]


async def test_a_worker_that_freezes_and_then_dies(tiny, monkeypatch, probers):
    flags = ["--device", "cpu", "--dtype", "float32", "--kv-blocks", 64, "--name", "far"]
    with Server("worker", "--model", tiny, *flags) as far:
        async with cluster_of(tiny, [], peer_timeout_s=60) as cluster:
            await cluster.add_worker("decode-0")
            cluster.addresses["far"] = far.wait_for(r"ready on (\S+)\n")[1]
            front = await cluster.add_router("decode-0", "far")
            (prober,) = probers
            assert (await examine(front))["far -> decode-0", "pair"]["bytes_per_s"]

            measure = prober.measure

            def freeze_and_measure(*arguments):
                far.process.send_signal(signal.SIGSTOP)
                return measure(*arguments)

            monkeypatch.setattr(doctor, "_CALL_S", 2)
            monkeypatch.setattr(prober, "measure", freeze_and_measure)
            try:
                assert "no answer" in (await examine(front))["far -> decode-0", "pair"]["detail"]
                rows = await examine(front)
                assert rows["far", "worker"]["status"] == "fail" and ("decode-0", "shm") in rows
            finally:
                far.process.kill()
            await until(lambda: not prober._running and len(front.router.registry.connections) == 1)
            row = (await examine(front))[cluster.addresses["far"], "worker"]
            assert row["status"] == "fail" and "unreachable" in row["detail"]
