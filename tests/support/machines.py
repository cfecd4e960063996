"""A folder that stands for the root of a machine with RDMA devices."""

import sys

from splitserve.worker import machine_checks as machine


def fake_machine(
    monkeypatch,
    root,
    state="4: ACTIVE",
    device_file=True,
    ipc_lock=True,
    device="mlx5_0",
    driver="mlx5_core",
):
    """With no `state` it has no device."""
    files = {"proc/self/status": f"CapEff:\t{ipc_lock << 14:016x}\n", "dev/shm/file": ""}
    if state:
        files[f"sys/class/infiniband/{device}/ports/1/state"] = state
        files[f"sys/class/infiniband/{device}/device/uevent"] = ""
    if state and device_file:
        files["dev/infiniband/uverbs0"] = ""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    link = root / f"sys/class/infiniband/{device}/device/driver"
    if state and driver and not link.is_symlink():
        link.symlink_to(f"../../../bus/pci/drivers/{driver}")
    monkeypatch.setattr(machine, "ROOT", root)


def without_nixl(monkeypatch):
    for package in ("nixl_cu12", "nixl_cu13"):
        monkeypatch.setitem(sys.modules, package, None)
