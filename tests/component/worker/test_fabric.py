"""What a worker checks before it is ready, and a fall to TCP afterwards."""

import asyncio
import resource
from types import SimpleNamespace

import pytest

from splitserve.config import Config
from splitserve.core.errors import StartupError
from splitserve.kv_transfer.grpc_transport import GrpcTransport
from splitserve.kv_transfer.ucx import UcxTransport
from splitserve.kv_transfer.ucx_log import UcxLog
from splitserve.worker.lane_watch import LaneWatch
from splitserve.worker.loading import load_engine
from splitserve.worker.server import serve_worker
from splitserve.worker.slot import WorkerSlot
from support.clusters import DEFAULTS, cluster_of, random_prompt
from support.machines import fake_machine, without_nixl
from support.waiting import until


async def add_tcp_worker(cluster, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCX_TLS", "tcp")  # UCX reads it for each agent
        await cluster.add_worker(name)


async def hand_off(cluster, source, reader):
    front = await cluster.add_router(source, reader)
    reply = await cluster.same(random_prompt(40, source + reader), front=front)
    assert reply.route.transferred_tokens == 32


async def test_rdma_required_but_absent_fails_with_every_reason(tiny, monkeypatch, tmp_path):
    fake_machine(monkeypatch, tmp_path, state=None, ipc_lock=False)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**23, 2**23))
    with pytest.raises(StartupError, match=r"rdma: no device.*memlock: the limit is 8 MiB"):
        async with cluster_of(tiny, ["decode-0"], require_rdma=True):
            pass


async def test_rdma_required_does_not_fall_back_to_grpc(tiny, monkeypatch, tmp_path):
    fake_machine(monkeypatch, tmp_path)
    monkeypatch.setattr(UcxTransport, "_start_agent", lambda *_: __import__("no_such_nixl"))
    with pytest.raises(StartupError, match="require_rdma is set, but NIXL does not load"):
        async with cluster_of(tiny, ["decode-0"], require_rdma=True):
            pass
    without_nixl(monkeypatch)
    with pytest.raises(StartupError, match="NIXL is missing"):
        async with cluster_of(tiny, ["decode-0"], require_rdma=True):
            pass


@pytest.mark.parametrize(("name", "kind"), [("ucx", UcxTransport), ("grpc", GrpcTransport)])
async def test_a_worker_is_ready_only_once_real_bytes_have_moved(tiny, monkeypatch, name, kind):
    async with cluster_of(tiny, [], transport=name) as cluster:
        await cluster.add_worker("decode-0")
        host = cluster.workers["decode-0"]
        assert not host.transfers.counters
        monkeypatch.setattr(kind, "read", lambda *_: asyncio.sleep(0))
        with pytest.raises(StartupError, match=f"{name}.* own pool .other bytes arrived"):
            await cluster.add_worker("decode-1")


@pytest.mark.parametrize("transport", ["ucx", "grpc"])
@pytest.mark.parametrize("state", ["1: DOWN", None])
async def test_tcp_beside_an_rdma_device_is_reported_once(
    tiny, monkeypatch, tmp_path, caplog, transport, state
):
    fake_machine(monkeypatch, tmp_path, state)
    monkeypatch.setenv("UCX_TLS", "tcp")
    async with cluster_of(tiny, transport=transport) as cluster:
        assert ("decode-0: rdma: no active port" in caplog.text) == bool(state)
        for seed in range(2):
            await cluster.same(random_prompt(40, seed))
        prefill, decode = cluster.workers.values()
        assert decode.report().counters["transport_degraded"] == bool(state)
        assert caplog.text.count("read KV blocks over TCP") == bool(state)
        assert not prefill.transfers.counters["transport_degraded"] and not decode.fatal.done()


async def test_only_a_workers_own_read_over_tcp_is_fatal(tiny, monkeypatch, tmp_path):
    fake_machine(monkeypatch, tmp_path)
    async with cluster_of(tiny, []) as cluster:
        await cluster.add_worker("decode-0", require_rdma=True)
        strict = cluster.workers["decode-0"]
        if strict.transfers.transport.describe() == "ucx/tcp":
            pytest.skip("UCX has no lane but TCP here")
        await cluster.add_worker("prefill-fast")
        await add_tcp_worker(cluster, "prefill-slow")
        await cluster.workers["prefill-slow"].transfers.transport.read(
            strict.engine.layout.groups[0], strict.transfers.transport.endpoint, [0], [0]
        )
        await hand_off(cluster, "prefill-fast", "decode-0")
        assert strict.transfers.transport.peer_lanes() == {"cma"}
        assert strict.transfers.transport.describe() == "ucx/cma"
        assert not strict.fatal.done()

        await hand_off(cluster, "prefill-slow", "decode-0")
        await until(strict.fatal.done)
        assert "decode-0 read KV blocks over TCP" in str(strict.fatal.exception())


async def test_one_rank_of_several_that_reads_over_tcp_is_fatal():
    lanes = {"rc_mlx5", "tcp"}  # the ranks' together
    host = SimpleNamespace(fatal=asyncio.Future(), info=SimpleNamespace(id="w"))
    transport = SimpleNamespace(peer_lanes=lambda: lanes)
    host.transfers = SimpleNamespace(transport=transport, counters={})
    watch = LaneWatch(host, require_rdma=True)
    watch.note_read(SimpleNamespace(boot_id="peer"))
    with pytest.raises(StartupError, match="w read KV blocks over TCP"):
        await asyncio.wait_for(host.fatal, 30)


async def test_a_fatal_read_ends_the_worker(tiny, monkeypatch, tmp_path):
    fake_machine(monkeypatch, tmp_path)
    config = Config(model=tiny, **DEFAULTS, require_rdma=True)
    assignment = WorkerSlot(id="decode-0", role="decode", neighbours=64)
    monkeypatch.setattr("gc.freeze", lambda: None)
    loaded, ready = load_engine(config, assignment, lambda _: None), asyncio.Future()
    async with cluster_of(tiny, []) as cluster:
        await add_tcp_worker(cluster, "prefill-0")
        serving = asyncio.create_task(
            serve_worker(config, assignment, loaded, ready.set_result, asyncio.Event())
        )
        cluster.addresses["decode-0"] = await asyncio.wait_for(ready, 30)
        await cluster.same(
            random_prompt(40, 0), front=await cluster.add_router("prefill-0", "decode-0")
        )
        with pytest.raises(StartupError, match=r"require_rdma is set, but decode-0 read .* TCP"):
            await asyncio.wait_for(serving, 30)


async def test_rdma_cannot_be_required_where_ucxs_log_goes_elsewhere(tiny, monkeypatch, tmp_path):
    fake_machine(monkeypatch, tmp_path)
    async with cluster_of(tiny, ["decode-0"]) as cluster:  # UCX opens its log once a process
        monkeypatch.setattr("splitserve.kv_transfer.ucx.process_log", UcxLog)
        monkeypatch.setenv("UCX_LOG_LEVEL", "warn")
        await cluster.add_worker("decode-1")
        assert cluster.workers["decode-1"].transfers.transport.describe() == "ucx"
        with pytest.raises(StartupError, match="unset UCX_LOG_LEVEL"):
            await cluster.add_worker("decode-2", require_rdma=True)
