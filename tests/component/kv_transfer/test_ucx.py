"""UCX's settings, and the lane that it is said to read over."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from splitserve.core.cache_layout import CacheGroup
from splitserve.core.errors import StartupError
from splitserve.kv_transfer import ucx_setup
from splitserve.kv_transfer.transport import TransferError
from splitserve.kv_transfer.ucx import UcxTransport
from splitserve.kv_transfer.ucx_log import ReadTables
from splitserve.worker.open_pool import check_gpudirect
from support.clusters import cluster_of
from support.machines import fake_machine, without_nixl

BLOCK_BYTES = 2**20
GROUP = CacheGroup(part_bytes=BLOCK_BYTES)
READ_OWN_POOL = """
import asyncio, torch
from splitserve.core.cache_layout import CacheGroup
from splitserve.kv_transfer.ucx import UcxTransport
ucx = UcxTransport(torch.zeros(2, 64, dtype=torch.uint8), "agent")
asyncio.run(ucx.read(CacheGroup(part_bytes=64), ucx.endpoint, [1], [0]))
"""


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ, UCX_TLS="tcp"):
        yield


def agent(**variables):
    pool = torch.randint(256, (4, BLOCK_BYTES), dtype=torch.uint8)
    with mock.patch.dict(os.environ, variables):
        return UcxTransport(pool, os.urandom(16).hex()), pool


@pytest.mark.parametrize(
    ("source_variables", "reader_variables"),
    [
        ({}, {}),
        ({}, {"UCX_TCP_TX_SEG_SIZE": "8k", "UCX_TCP_RX_SEG_SIZE": "64k"}),  # UCX's defaults
        ({"UCX_TCP_RX_SEG_SIZE": "16k"}, {"UCX_TCP_RX_SEG_SIZE": "16k"}),
    ],
)
async def test_the_default_segments_suit_any_peer(source_variables, reader_variables):
    (source, held), (reader, pool) = agent(**source_variables), agent(**reader_variables)
    await reader.read(GROUP, source.endpoint, range(4), range(4))
    assert torch.equal(pool, held)
    assert (reader.describe(), reader.peer_lanes()) == ("ucx/tcp", {"tcp"})
    assert not source.peer_lanes()


def test_tcp_carries_segments_of_64_kib_unless_the_operator_says_otherwise():
    def segment_bytes(**variables):
        """The largest message that UCX says it would send in one piece."""
        variables |= {"UCX_PROTO_INFO": "*active message*", "UCX_LOG_LEVEL": "warn"}
        command = [sys.executable, "-c", READ_OWN_POOL]
        shown = subprocess.check_output(command, env=os.environ | variables, text=True)
        return max(map(int, re.findall(r"\.\.(\d+) \| short", shown)))

    assert 63 * 1024 < segment_bytes() <= 64 * 1024
    assert 15 * 1024 < segment_bytes(UCX_TCP_TX_SEG_SIZE="16k") <= 16 * 1024


async def test_gpudirect_overrides_the_operator_and_fails_a_staged_read(caplog):
    source, _ = agent()
    os.environ["UCX_PROTO_EMULATION_ENABLE"] = "y"
    ucx_setup.require_gpudirect()
    assert "require_rdma overrides UCX_PROTO_EMULATION_ENABLE=y" in caplog.text
    reader, _ = agent()
    with pytest.raises(TransferError):
        await reader.read(GROUP, source.endpoint, [0], [0])
    assert reader.describe() == "ucx" and "No zero-copy protocol" in caplog.text


async def test_a_worker_that_needs_gpudirect_and_would_stage_does_not_start(
    tiny, monkeypatch, tmp_path
):
    """A pool in host memory that only TCP reaches is staged just as one on such a GPU is."""
    fake_machine(monkeypatch, tmp_path)
    os.environ["UCX_TLS"] = "tcp,rc"
    monkeypatch.setattr("splitserve.worker.open_pool._needs_gpudirect", lambda *_: True)
    with pytest.raises(StartupError, match=r"own pool.*needs GPUDirect RDMA: load nvidia-peermem"):
        async with cluster_of(tiny, ["decode-0"], require_rdma=True):
            pass


@pytest.mark.parametrize(
    ("own_read", "usual", "required"),
    [
        ("ucx/rc_mlx5", [], []),
        ("ucx/rc_mlx5-staged", ["warn"], ["fail"]),
        ("ucx/cuda_ipc", [], ["fail"]),
        ("ucx/tcp", [], ["fail"]),
    ],
)
def test_only_a_direct_read_over_rdma_shows_gpudirect(own_read, usual, required):
    assert [check.status for check in check_gpudirect(own_read, False)] == usual
    assert [check.status for check in check_gpudirect(own_read, True)] == required


def table(thread, agent, operation, *rows):
    lines = [f"{agent} intra-node cfg#1 |", f"{operation} into cuda/GPU0 from cuda/dev[0] |"]
    lines += ["Range | Description | Config |", *rows]
    return [f"[1.5] [pod:7:{thread}]   | {line}" for line in lines]


READ = "remote memory read by ucp_get*(multi)"
RAILS = "50% on rc_mlx5/mlx5_0:1 and 50% on rc_mlx5/mlx5_1:1"


@pytest.mark.parametrize(
    ("rows", "lane"),
    [
        (["0..inf | software emulation | tcp/eth0 |"], "tcp"),
        (["0..inf | zero-copy | cuda_ipc/cuda |"], "cuda_ipc"),
        (["1..64 | copy-out | rc_mlx5/mlx5_0:1 |", f"65..inf | zero-copy | {RAILS} |"], "rc_mlx5"),
        (["0..inf | software emulation | rc_mlx5/mlx5_0:1 |"], "rc_mlx5-staged"),
        (
            ["0..inf | rndv using zero-copy, frag host | cma/memory |"],
            "cma-staged",
        ),
        (["0..inf | zero-copy | 90% on rc_mlx5/mlx5_0:1 and 10% on tcp/eth0 |"], "tcp"),
    ],
)
def test_the_lane_is_that_of_the_reads_whatever_else_is_logged(rows, lane):
    offered = "[1.4] [pod:7:1] UCX INFO a intra-node cfg#1 rma_am(tcp/eth0) device(cuda_ipc/cuda)"
    other = table(2, "b", "active message by ucp_am_send*", "0..inf | short | sysv/memory |")
    reads, tables = table(1, "a", READ, *rows), ReadTables()
    for line in [offered, *reads[:2], *other, *reads[2:]]:
        tables.feed(line)
    assert tables.lanes == {"a": [("intra-node", lane)]}


@pytest.mark.parametrize(
    ("installed", "cuda", "chosen"),
    [
        (["nixl_cu12"], "13.0", "nixl_cu12"),
        (["nixl_cu13"], None, "nixl_cu13"),
        (["nixl_cu12", "nixl_cu13"], "13.0", "nixl_cu13"),
        (["nixl_cu12", "nixl_cu13"], "12.8", "nixl_cu12"),
    ],
)
def test_either_build_of_nixl_loads_and_torchs_own_first(
    monkeypatch, tmp_path, installed, cuda, chosen
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules, nixl_cu12=None, nixl_cu13=None):
        for package in installed:
            (tmp_path / package).mkdir()
            (tmp_path / package / "__init__.py").touch()
            (tmp_path / package / "_bindings.py").touch()
            del sys.modules[package]
            sys.modules.pop(f"{package}._bindings", None)
        assert Path(ucx_setup.load_nixl().__file__).parent == tmp_path / chosen


def test_the_missing_build_is_named_after_torchs_cuda(monkeypatch):
    without_nixl(monkeypatch)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(ImportError, match="pip install nixl-cu13"):
        ucx_setup.load_nixl()
