import os
import resource
import signal

import pytest
import torch

from splitserve.config import Config
from splitserve.kv_transfer.directory.check import check_redis
from splitserve.worker.machine_checks import check_machine
from support.machines import fake_machine
from support.redis_server import RedisServer


def found(name, pool=None, **settings):
    return next(check for check in check_machine(Config(**settings), pool) if check.name == name)


@pytest.mark.parametrize(
    ("machine", "variables", "status", "words"),
    [
        ({"state": None}, {}, "ok", "no device"),
        ({"state": "1: DOWN"}, {}, "warn", "no active port among mlx5_0:1"),
        ({"device_file": False}, {}, "warn", "/dev/infiniband"),
        ({}, {"UCX_TLS": "tcp,cuda_copy"}, "warn", "UCX_TLS"),
        ({"device": "rdmap0s6", "driver": "efa"}, {}, "warn", "cannot drive rdmap0s6 (efa)"),
        ({"device": "mlx4_0", "driver": "mlx4_core"}, {}, "warn", "only mlx5 devices"),
        ({"device": "rxe0", "driver": None}, {}, "warn", "cannot drive rxe0"),
        ({}, {"UCX_TLS": "dc,cuda_copy"}, "warn", "UCX_TLS"),
        ({}, {"UCX_TLS": "^ib"}, "warn", "UCX_TLS"),
        ({}, {"UCX_NET_DEVICES": "eth0"}, "warn", "UCX_NET_DEVICES"),
    ],
)
def test_what_stands_in_the_way_of_rdma(monkeypatch, tmp_path, machine, variables, status, words):
    fake_machine(monkeypatch, tmp_path, **machine)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    usual, required = found("rdma"), found("rdma", require_rdma=True)
    assert (usual.status, required.status) == (status, "fail")
    assert words in usual.detail and words in required.detail


@pytest.mark.parametrize("lanes", ["all", "rc,cuda", "^tcp", "^dc", "\\rc_mlx5,ud"])
def test_variables_that_allow_rdma(monkeypatch, tmp_path, lanes):
    fake_machine(monkeypatch, tmp_path)
    monkeypatch.setenv("UCX_TLS", lanes)
    monkeypatch.setenv("UCX_NET_DEVICES", "eth0,mlx5_0:1")
    assert found("rdma", require_rdma=True).status == "ok"


def test_a_device_is_known_by_its_driver_whatever_its_name(monkeypatch, tmp_path):
    fake_machine(monkeypatch, tmp_path, device="ibp24s0")
    fake_machine(monkeypatch, tmp_path, device="irdma0", driver="ice")
    assert found("rdma", require_rdma=True)[1:] == ("ok", "active: ibp24s0:1")


def test_memlock_must_hold_a_pool_in_host_memory_where_there_is_rdma(monkeypatch, tmp_path):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**30, 2**30))
    pool = torch.empty(2**30, dtype=torch.uint8, device="meta")
    fake_machine(monkeypatch, tmp_path, state=None, ipc_lock=False)
    assert found("memlock", pool).status == "ok"
    fake_machine(monkeypatch, tmp_path, ipc_lock=False)
    assert found("memlock").status == "ok"
    assert found("memlock", pool).status == "warn"
    assert "1,024 MiB, and RDMA needs 1,536 MiB" in found("memlock", pool).detail
    fake_machine(monkeypatch, tmp_path, ipc_lock=True)
    assert found("memlock", pool, require_rdma=True).status == "ok"


def test_no_shared_memory_and_a_gpu_that_torch_cannot_use(monkeypatch, tmp_path):
    monkeypatch.setattr("splitserve.worker.machine_checks.ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert found("shm").status == "warn"
    assert (found("gpu").status, found("gpu", device="cuda").status) == ("ok", "fail")
    (tmp_path / "dev/shm").mkdir(parents=True)
    (tmp_path / "dev/nvidiactl").touch()
    assert found("shm").status == "ok"
    assert (found("gpu").status, found("gpu", device="cpu").status) == ("warn", "ok")


@pytest.mark.parametrize(
    ("options", "status"),
    [
        (["--requirepass", "hunter2"], "ok"),
        (["--requirepass", "another"], "fail"),
        (["--rename-command", "AUTH", ""], "fail"),  # its error quotes the password
        (["--requirepass", "hunter2", "--rename-command", "EVAL", ""], "fail"),
        (["--requirepass", "hunter2", "--min-replicas-to-write", 1], "fail"),
    ],
)
async def test_redis_must_take_scripts_that_write_and_no_password_shows(options, status):
    with RedisServer(*options) as server:
        check = await check_redis(server.url.replace("//", "//:hunter2@"))
    assert check.status == status
    assert str(server.port) in check.detail and "hunter2" not in check.detail


async def test_a_frozen_redis(redis_server, monkeypatch):
    monkeypatch.setattr("splitserve.kv_transfer.directory.check._TIMEOUT_S", 0.2)
    os.kill(redis_server.process.pid, signal.SIGSTOP)
    assert "no answer in 0.2 s" in (await check_redis(redis_server.url)).detail
