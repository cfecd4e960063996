"""Which NIXL loads, what its UCX can drive, and the settings that UCX gets."""

import importlib
import importlib.util
import logging
import os
from typing import Any

import torch

logger = logging.getLogger(__name__)
# NIXL's wheels carry their own libibverbs with this one provider, and cannot use the system's.
RDMA_DRIVER = "mlx5"
RDMA_LANES = ("rc_mlx5", "rc_verbs")  # their UCX is built without dc
# Without these, UCX quietly stages a GPU's bytes through host memory where GPUDirect is missing.
_GPUDIRECT_ONLY = {
    "UCX_PROTO_EMULATION_ENABLE": "n",
    "UCX_PROTOS": "^get/rndv",  # the pipeline through host buffers
    "UCX_IB_TX_INLINE_RESP": "0",  # or the smallest reads would need the emulation
    "UCX_CUDA_IPC_ENABLE_SAME_PROCESS": "n",  # so that a read of its own pool tries the device
}


def nixl_package() -> str | None:
    """The installed build of NIXL. Of two, the one for torch's CUDA."""
    installed = [name for name in ("nixl_cu12", "nixl_cu13") if importlib.util.find_spec(name)]
    matching = _package_for_torch()
    return matching if matching in installed else next(iter(installed), None)


def nixl_advice() -> str:
    return f"pip install {_package_for_torch().replace('_', '-')}"


def load_nixl() -> Any:
    if not (package := nixl_package()):
        raise ImportError(f"it is not installed: {nixl_advice()}")
    return importlib.import_module(f"{package}._bindings")


def default_settings(on_gpu: bool) -> dict[str, str]:
    """NIXL applies each of these unless its UCX_* variable is set."""
    settings = {}
    # Over TCP, both ends copy one segment at a time, and on a GPU each copy waits for the device.
    # This is as large as a peer takes by default. A segment larger than the reader's
    # UCX_TCP_RX_SEG_SIZE breaks the read and can abort the source.
    if not {"UCX_TCP_RX_SEG_SIZE", "UCX_RX_SEG_SIZE", "UCX_TX_SEG_SIZE"} & os.environ.keys():
        settings["TCP_TX_SEG_SIZE"] = "64k"
    if on_gpu:  # or GPUs that share only PCIe would read from each other over TCP
        settings["CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
    return settings


def require_gpudirect() -> None:
    """Makes every later agent of this process fail a read that it would have to stage."""
    for name, value in _GPUDIRECT_ONLY.items():
        for spelling in (name, f"NIXL_{name}"):  # the second wins where NIXL knows it
            if (given := os.environ.pop(spelling, value)) != value:
                logger.warning("require_rdma overrides %s=%s with %s", spelling, given, value)
        os.environ[name] = value


def _package_for_torch() -> str:
    return "nixl_cu13" if (torch.version.cuda or "").startswith("13.") else "nixl_cu12"
