"""Checks what this process can use of its machine: GPU, RDMA, locked and shared memory."""

import contextlib
import logging
import os
import re
import resource
import shutil
from collections.abc import Iterable
from pathlib import Path

import torch

from splitserve.config import Config
from splitserve.core.check import Check, Status
from splitserve.core.errors import StartupError
from splitserve.kv_transfer.ucx_setup import RDMA_DRIVER, nixl_advice, nixl_package

logger = logging.getLogger(__name__)
ROOT = Path("/")
_MIB = 2**20
_UCX_LOCKED_BYTES = 512 * _MIB  # room for its queues and buffers, beside the pool
_SHARED_BYTES = 128 * _MIB  # a private Ray's object store is 80 MiB
_CAP_IPC_LOCK = 1 << 14
# The names in UCX_TLS that select each transport that can read a peer's memory.
_RDMA_NAMES = ({"ib", "rc", "rc_v", "rc_verbs"}, {"ib", "rc", "rc_x", "rc_mlx5"})


def check_machine(config: Config, pool: torch.Tensor | None = None) -> list[Check]:
    """What stands in RDMA's way fails under `require_rdma`, and warns if there is a device."""
    ports = rdma_ports()
    obstacle: Status = "warn" if ports else "ok"
    if config.require_rdma:
        obstacle = "fail"
    pinned_bytes = 0 if pool is None or pool.is_cuda else pool.nbytes
    return [
        _gpu(config.device),
        _rdma(ports, config.transport, obstacle),
        _memlock(pinned_bytes + _UCX_LOCKED_BYTES, obstacle),
        _shared_memory(),
    ]


def enforce(worker_id: str, checks: Iterable[Check]) -> None:
    """Logs the warnings, and raises with every failure. A loaded worker can fail only on RDMA."""
    failures = []
    for name, status, detail in checks:
        if status == "warn":
            logger.warning("%s: %s: %s", worker_id, name, detail)
        elif status == "fail":
            failures.append(f"{name}: {detail}")
    if failures:
        raise StartupError(f"require_rdma cannot be met. {'; '.join(failures)}")


def rdma_ports() -> dict[str, bool]:
    """Those that UCX can drive, by their names there, such as mlx5_0:1. True for an active one."""
    drivers = _rdma_drivers()
    return {
        f"{device}:{state.parent.name}": "ACTIVE" in _text(state)
        for state in sorted(ROOT.glob("sys/class/infiniband/*/ports/*/state"))
        if drivers[device := state.parents[2].name].startswith(RDMA_DRIVER)
    }


def ucx_allows(variable: str, names: set[str]) -> bool:
    """Whether one of UCX's lists, where a leading ^ negates, admits a thing with these names."""
    value = os.environ.get(variable) or "all"
    listed = {name.lstrip("\\") for name in value.removeprefix("^").split(",")}
    return bool(listed & {"all", *names}) != value.startswith("^")


def _rdma_drivers() -> dict[str, str]:
    """By device. udev may have renamed one, so its name counts only where it has no driver."""
    drivers = {}
    for device in sorted(ROOT.glob("sys/class/infiniband/*")):
        link = device / "device/driver"
        drivers[device.name] = link.readlink().name if link.is_symlink() else device.name
    return drivers


def _gpu(device: str) -> Check:
    if device == "cpu":
        return Check("gpu", "ok", "not used: device is cpu")
    if torch.cuda.is_available():
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        found = ", ".join(f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards)
        return Check("gpu", "ok", found)
    problem = (
        f"torch {torch.__version__} finds no GPU: check nvidia-smi, CUDA_VISIBLE_DEVICES, and "
        "that torch is built for the driver's CUDA"
    )
    if device == "cuda":
        return Check("gpu", "fail", f"device is cuda, but {problem}")
    if (ROOT / "dev/nvidiactl").exists():
        return Check("gpu", "warn", f"there is an NVIDIA driver, but {problem}")
    return Check("gpu", "ok", "none, so models run on the CPU")


def _rdma(ports: dict[str, bool], transport: str, obstacle: Status) -> Check:
    active = [port for port, is_active in ports.items() if is_active]
    devices = os.environ.get("UCX_NET_DEVICES")
    if not ports and (drivers := _rdma_drivers()):
        found = ", ".join(f"{device} ({driver})" for device, driver in drivers.items())
        problem = (
            f"NIXL's UCX cannot drive {found}, only {RDMA_DRIVER} devices (NVIDIA ConnectX-4 "
            "and later), so KV blocks would cross machines over TCP"
        )
        obstacle = "fail" if obstacle == "fail" else "warn"
    elif not ports and obstacle == "ok":
        problem = "no device, so KV blocks cross machines over TCP"
    elif not ports:
        problem = "no device in /sys/class/infiniband: use a machine with one, or drop require_rdma"
    elif not active:
        problem = f"no active port among {', '.join(ports)}: check the link and the subnet manager"
    elif not any(os.access(f, os.R_OK | os.W_OK) for f in ROOT.glob("dev/infiniband/uverbs*")):
        problem = "cannot open /dev/infiniband/uverbs*: give the container an RDMA device"
    elif transport == "grpc":
        problem = "transport is grpc, which has no RDMA: set --transport ucx"
    elif not nixl_package():
        problem = f"NIXL is missing: {nixl_advice()}"
    elif not any(ucx_allows("UCX_TLS", names) for names in _RDMA_NAMES):
        problem = f"UCX_TLS={os.environ['UCX_TLS']} excludes RDMA: unset it, or allow rc"
    elif devices != "lo" and not any(  # a cluster on loopback has no use for the network
        ucx_allows("UCX_NET_DEVICES", {port, port.partition(":")[0]}) for port in active
    ):
        problem = f"UCX_NET_DEVICES={devices} excludes RDMA: unset it, or allow {active[0]}"
    else:
        return Check("rdma", "ok", f"active: {', '.join(active)}")
    return Check("rdma", obstacle, problem)


def _memlock(needed_bytes: int, obstacle: Status) -> Check:
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    capabilities = re.search(r"CapEff:\s*(\w+)", _text(ROOT / "proc/self/status"))
    if limit_bytes == resource.RLIM_INFINITY:
        return Check("memlock", "ok", "unlimited")
    if capabilities and int(capabilities[1], 16) & _CAP_IPC_LOCK:
        return Check("memlock", "ok", "unlimited, through CAP_IPC_LOCK")
    if limit_bytes >= needed_bytes:
        return Check("memlock", "ok", _mib(limit_bytes))
    if obstacle == "ok":
        return Check("memlock", "ok", f"{_mib(limit_bytes)}; only RDMA would need more")
    problem = f"the limit is {_mib(limit_bytes)}, and RDMA needs {_mib(needed_bytes)}"
    return Check("memlock", obstacle, f"{problem}: set ulimit -l unlimited, or grant IPC_LOCK")


def _shared_memory() -> Check:
    free_bytes = 0
    with contextlib.suppress(OSError):
        free_bytes = shutil.disk_usage(ROOT / "dev/shm").free
    found = f"{_mib(free_bytes)} free in /dev/shm"
    if free_bytes >= _SHARED_BYTES:
        return Check("shm", "ok", found)
    advice = "raise --shm-size, or mount an emptyDir of medium Memory there"
    return Check("shm", "warn", f"{found}, and Ray and UCX want {_mib(_SHARED_BYTES)}: {advice}")


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _mib(size_bytes: int) -> str:
    return f"{size_bytes // _MIB:,} MiB"
