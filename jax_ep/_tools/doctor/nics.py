"""Checks what NVSHMEM needs of a host to reach other hosts."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator

from jax_ep._runtime.windows import hardware
from jax_ep._tools.doctor.findings import Finding, Level, some
from jax_ep._tools.doctor.machine import Machine

_PEER_MEMORY = ("sys/module/nvidia_peermem", "sys/kernel/mm/memory_peers/nv_mem")
_error = functools.partial(Finding, Level.ERROR, "NICs")
_warning = functools.partial(Finding, Level.WARNING, "NICs")


def check(machine: Machine, gpus: int) -> Iterator[Finding]:
    """The levels are those of a job that spans hosts."""
    is_efa = hardware.has_only_efa(machine.root)
    if not is_efa and os.environ.get("NVSHMEM_REMOTE_TRANSPORT") == "libfabric":  # As on Slingshot.
        yield Finding(Level.NOTE, "NICs", "Not checked: NVSHMEM is to use libfabric.")
        return
    ports = machine.find("sys/class/infiniband/*/ports/*")
    if not ports:
        text = "There is no RDMA NIC in /sys/class/infiniband, so the kernels cannot span hosts."
        yield _error(text, 'Load its driver (mlx5_ib or efa), or use backend="xla" across hosts.')
        return
    active, down = defaultdict(list), []
    for port in ports:
        name = f"{port.parents[1].name}:{port.name}"
        if machine.read(port / "state").endswith(": ACTIVE"):
            rate = machine.read(port / "rate").partition(" (")[0]
            active[f"{rate} {machine.read(port / 'link_layer')}"].append(name)
        else:
            down.append(name)
    for kind, names in active.items():
        yield Finding(Level.OK, "NICs", f"{len(names)} x {kind}: {some(names)}")
    yield from _check_number(len(ports) - len(down), down, gpus)
    yield from _check_access(machine)
    yield from _check_efa(machine) if is_efa else _check_gpudirect(machine)


def check_bootstrap() -> Iterator[Finding]:
    if os.environ.get("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME") == "lo":
        yield _error(
            "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME is lo, which no other host can reach.",
            "Across hosts, unset it or name an interface that they share.",
        )


def _check_number(active: int, down: list[str], gpus: int) -> Iterator[Finding]:
    if down:
        yield Finding(
            Level.ERROR if not active else Level.WARNING if active < gpus else Level.NOTE,
            "NICs",
            f"Not active: {some(down)}.",
            "If they should be, see `ibstat`, the cables and the subnet manager.",
        )
    if 0 < active < gpus:
        remedy = "Give each GPU a NIC, or expect only its share of the rate between hosts."
        yield _warning(f"{gpus} GPUs share {active} active port(s).", remedy)


def _check_access(machine: Machine) -> Iterator[Finding]:
    devices = machine.find("dev/infiniband/uverbs*")
    if not any(os.access(device, os.R_OK | os.W_OK) for device in devices):
        yield _error(
            "No /dev/infiniband/uverbs* can be opened.",
            "Load ib_uverbs. Pass /dev/infiniband into a container, or request an RDMA resource.",
        )
    if not hardware.has_library("libibverbs.so.1"):
        remedy = "Install rdma-core: libibverbs1 and ibverbs-providers on Debian and Ubuntu."
        yield _error("libibverbs.so.1 does not load.", remedy)
    if (limit := machine.lockable_bytes()) is not None and limit < 2**30:
        yield _warning(
            f"A process may lock only {limit // 1024} KiB, and RDMA queues are locked memory.",
            "Set `ulimit -l unlimited`, or give the container IPC_LOCK.",
        )


def _check_efa(machine: Machine) -> Iterator[Finding]:
    if not hardware.has_library("libfabric.so.1"):
        remedy = "Run AWS's EFA installer, and put /opt/amazon/efa/lib in LD_LIBRARY_PATH."
        yield Finding(Level.ERROR, "EFA", "libfabric.so.1 does not load.", remedy)
    if not hardware.has_gdrcopy(machine.root):
        yield Finding(Level.ERROR, "EFA", "GDRCopy is missing.", hardware.GDRCOPY_REMEDY)


def _check_gpudirect(machine: Machine) -> Iterator[Finding]:
    if any(map(machine.find, _PEER_MEMORY)):
        yield Finding(Level.OK, "GPUDirect", "The peer memory module is loaded")
    else:
        has_dmabuf = "Open Kernel Module" in machine.read("proc/driver/nvidia/version")
        yield Finding(
            Level.NOTE if has_dmabuf else Level.WARNING,
            "GPUDirect",
            "nvidia_peermem is not loaded, so a NIC reaches GPU memory only if DMA-BUF works.",
            "modprobe nvidia_peermem",
        )
    if "PeerMappingOverride=1" not in machine.read("proc/driver/nvidia/params"):
        yield Finding(
            Level.WARNING,
            "GPUDirect",
            "The driver lacks PeerMappingOverride=1, so IBGDA needs the CPU to ring the NIC.",
            'Put `options nvidia NVreg_RegistryDwords="PeerMappingOverride=1;"` in '
            "/etc/modprobe.d/nvidia.conf, rebuild the initramfs and reboot.",
        )
