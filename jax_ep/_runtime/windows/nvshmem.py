"""Starts NVSHMEM. A process joins one world, once, and its PE is its index."""

import functools
import os
import re
from pathlib import Path

import jax

from jax_ep._core.jax_compat import cuda_ordinal
from jax_ep._job.rendezvous import Rendezvous
from jax_ep._runtime import extension
from jax_ep._runtime.process import THIS_PROCESS, Hosts, World
from jax_ep._runtime.windows import hardware, nvshmem_settings
from jax_ep._runtime.windows.deadline import within_deadline
from jax_ep._runtime.windows.peer import OUT_OF_MEMORY

HEAP_STEP = 2**29
_ORDERED_FOR_OWNER = 100  # cudaGPUDirectRDMAWritesOrderingOwner.


def join(rendezvous: Rendezvous, hosts: Hosts, timeout: float) -> World:
    """A start that has failed is not tried again: only some processes would take part."""
    if THIS_PROCESS.nvshmem is None:
        device = cuda_ordinal(jax.local_devices()[0])
        assert device is not None
        rendezvous.attempt("look for room", lambda: _check_room(device))
        try:
            THIS_PROCESS.nvshmem = _start(rendezvous, hosts, device, timeout)
        except (RuntimeError, TimeoutError) as error:
            THIS_PROCESS.nvshmem = str(error)
            raise
    if isinstance(THIS_PROCESS.nvshmem, str):
        raise RuntimeError(THIS_PROCESS.nvshmem)
    return THIS_PROCESS.nvshmem


def _check_room(device: int) -> None:
    """If only some processes failed to allocate inside NVSHMEM, the others would hang there."""
    if (free := extension.load().describe_device(device).free_bytes) < HEAP_STEP:
        raise RuntimeError(
            f"NVSHMEM needs {HEAP_STEP >> 20} MiB to start, but the GPU has {free >> 20} MiB free. "
            f"{OUT_OF_MEMORY}"
        )


def _start(rendezvous: Rendezvous, hosts: Hosts, device: int, timeout: float) -> World:
    native, me, count = extension.load(), jax.process_index(), jax.process_count()
    collectively = functools.partial(within_deadline, rendezvous, hosts.names, timeout)

    versions = rendezvous.attempt("find NVSHMEM", check_version)
    if other := next((each for each in versions if versions[each] != versions[0]), None):
        raise RuntimeError(
            f"NVSHMEM is {versions[0]} on {hosts.names[0]} but {versions[other]} on "
            f"{hosts.names[other]}. Use one environment on every host."
        )
    for name, value in nvshmem_settings.defaults(_describe_cluster(rendezvous, hosts)).items():
        os.environ.setdefault(name, value)
    ids = rendezvous.attempt("make an id", lambda: me == 0 and native.heap_unique_id().hex())

    def start() -> str:
        # A GPU that orders a NIC's writes for its own kernels needs no flush after a signal.
        needs_flush = native.describe_device(device).rdma_write_ordering < _ORDERED_FOR_OWNER
        try:
            state = native.heap_join(device, bytes.fromhex(ids[0]), me, count, needs_flush)
        except RuntimeError as error:
            raise RuntimeError(f"{error}. {what_is_missing(hosts.count)}".strip()) from None
        if not state.has_heap:
            raise RuntimeError(_why_no_heap(native.describe_device(device).free_bytes, hosts.count))
        return name_transport(state.uses_ibgda, Path("/proc/self/maps").read_text())

    def find_mapped() -> list[bool]:
        window = native.heap_allocate(device, 1)
        mapped = [native.heap_peer_window(window, pe) != 0 for pe in range(count)]
        native.heap_release(device, window)
        return mapped

    transport = collectively("start NVSHMEM", start)
    mapped = collectively("reach each other's heaps", find_mapped)
    return World(device, hosts.names, mapped, transport)


def _describe_cluster(rendezvous: Rendezvous, hosts: Hosts) -> nvshmem_settings.Cluster:
    own = hardware.has_only_efa(), hardware.has_imex_channel()
    efa, imex = zip(*rendezvous.gather("describe their hosts", own).values(), strict=True)
    return nvshmem_settings.Cluster(
        num_processes=len(hosts.names),
        num_hosts=hosts.count,
        needs_nic=not hosts.map_each_other(hosts.names),
        has_only_efa=all(efa),
        has_imex_channels=all(imex),
    )


def check_version() -> str:
    """Returns NVSHMEM's version, if the library that is loaded is the one that was built on.

    Its own check lets a later library pass. But the kernels hold its device code, which reads the
    library's tables: 3.4.5 and 3.5 order IBGDA's queue pairs differently, so that a put would go
    to another peer. Nothing says when such a layout changes, so only equal versions are trusted.
    """
    native = extension.load()
    built, loaded = (
        ".".join(map(str, each))
        for each in (native.heap_built_version(), native.heap_loaded_version())
    )
    if built != loaded:
        raise RuntimeError(
            f"NVSHMEM {loaded} is loaded, but jax_ep was built on {built}, and they must be equal. "
            f"Run `pip install nvidia-nvshmem-cu{native.cuda_version[0]}=={built}`, and take other "
            f"copies out of LD_LIBRARY_PATH and LD_PRELOAD. To keep {loaded}, reinstall jax_ep "
            "with NVSHMEM_HOME set to its folder."
        )
    return loaded


def name_transport(uses_ibgda: bool, memory_map: str) -> str:
    """The map names the proxy's plugin. It can list IBGDA's even after that failed to connect."""
    if uses_ibgda:
        return "IBGDA"
    if plugins := set(re.findall(r"nvshmem_transport_(\w+)\.so", memory_map)) - {"ibgda"}:
        return f"{min(plugins).upper()} through the CPU proxy"
    return "no NIC: through peer memory"


def what_is_missing(num_hosts: int, root: Path = Path("/")) -> str:
    """Says what this host lacks to reach others, with the remedy. Empty if nothing is known."""
    if num_hosts > 1 and not hardware.has_rdma_nic(root):
        return (
            f"The job spans {num_hosts} hosts, but this one has no RDMA NIC. Give it one (in a "
            'container, pass /dev/infiniband), or use backend="xla".'
        )
    if num_hosts > 1 and hardware.has_only_efa(root) and not hardware.has_gdrcopy(root):
        return f"EFA needs GDRCopy, which this host lacks. {hardware.GDRCOPY_REMEDY}"
    return ""


def _why_no_heap(free_bytes: int, num_hosts: int) -> str:
    cause = what_is_missing(num_hosts) or (
        f"The GPU has {free_bytes >> 20} MiB free, and the heap takes {HEAP_STEP >> 20} MiB for "
        f"each process. {OUT_OF_MEMORY} If there is room, the NIC could not register GPU memory: "
        "run `jax-ep doctor` on these hosts."
    )
    return f"NVSHMEM could not allocate and register its heap. {cause}"
