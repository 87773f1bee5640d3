"""What a host offers NVSHMEM. The start of NVSHMEM and the doctor both ask."""

import contextlib
import ctypes
import os
from pathlib import Path

GDRCOPY_REMEDY = "Install GDRCopy, load its module gdrdrv, and pass /dev/gdrdrv into a container."
_ROOT = Path("/")


def has_rdma_nic(root: Path = _ROOT) -> bool:
    return any(root.glob("sys/class/infiniband/*"))


def has_only_efa(root: Path = _ROOT) -> bool:
    """Whether the RDMA NICs are all AWS's EFA, which NVSHMEM drives only through libfabric."""
    nics = root.glob("sys/class/infiniband/*")
    return {(nic / "device/driver").resolve().name for nic in nics} == {"efa"}


def has_gdrcopy(root: Path = _ROOT) -> bool:
    """EFA has no atomics, so NVSHMEM's CPU proxy applies them to GPU memory through GDRCopy."""
    return os.access(root / "dev/gdrdrv", os.R_OK | os.W_OK) and has_library("libgdrapi.so.2")


def has_imex_channel(root: Path = _ROOT) -> bool:
    """Without one, CUDA refuses to allocate memory that NVLink shares between hosts."""
    return any(os.access(each, os.R_OK) for each in root.glob("dev/nvidia-caps-imex-channels/*"))


def has_library(name: str) -> bool:
    with contextlib.suppress(OSError):
        return bool(ctypes.CDLL(name))
    return False
