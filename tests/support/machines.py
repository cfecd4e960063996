"""A folder that stands for the root of a machine with RDMA devices."""

from splitserve.worker import machine_checks as machine


def fake_machine(monkeypatch, root, state="4: ACTIVE", device_file=True, ipc_lock=True):
    """With no `state` it has no device."""
    files = {"proc/self/status": f"CapEff:\t{ipc_lock << 14:016x}\n", "dev/shm/file": ""}
    if state:
        files["sys/class/infiniband/mlx5_0/ports/1/state"] = state
    if state and device_file:
        files["dev/infiniband/uverbs0"] = ""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.setattr(machine, "ROOT", root)
