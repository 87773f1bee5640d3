"""Starts NVSHMEM. A process joins one world, once, and its PE is its index."""

import functools
import os
import re
from collections.abc import MutableMapping
from pathlib import Path

import jax

from jax_ep._core.jax_compat import cuda_ordinal
from jax_ep._job.rendezvous import Rendezvous
from jax_ep._runtime import extension
from jax_ep._runtime.process import THIS_PROCESS, Hosts, World
from jax_ep._runtime.windows.deadline import within_deadline


def join(rendezvous: Rendezvous, hosts: Hosts, timeout: float) -> World:
    """A start that has failed is not tried again: only some processes would take part."""
    if THIS_PROCESS.nvshmem is None:
        try:
            THIS_PROCESS.nvshmem = _start(rendezvous, hosts, timeout)
        except (RuntimeError, TimeoutError) as error:
            THIS_PROCESS.nvshmem = str(error)
            raise
    if isinstance(THIS_PROCESS.nvshmem, str):
        raise RuntimeError(THIS_PROCESS.nvshmem)
    return THIS_PROCESS.nvshmem


def _start(rendezvous: Rendezvous, hosts: Hosts, timeout: float) -> World:
    native, me, count = extension.load(), jax.process_index(), jax.process_count()
    device, num_hosts = cuda_ordinal(jax.local_devices()[0]), hosts.count
    assert device is not None
    collectively = functools.partial(within_deadline, rendezvous, hosts.names, timeout)

    versions = rendezvous.attempt("find NVSHMEM", check_version)
    if other := next((each for each in versions if versions[each] != versions[0]), None):
        raise RuntimeError(
            f"NVSHMEM is {versions[0]} on {hosts.names[0]} but {versions[other]} on "
            f"{hosts.names[other]}. Use one environment on every host."
        )
    set_defaults(os.environ, num_hosts, needs_nic=not hosts.map_each_other(hosts.names))
    ids = rendezvous.attempt("make an id", lambda: me == 0 and native.heap_unique_id().hex())

    def start_host_side() -> None:
        try:
            native.heap_join(device, bytes.fromhex(ids[0]), me, count)
        except RuntimeError as error:
            raise RuntimeError(f"{error}. {what_is_missing(num_hosts)}".strip()) from None

    def find_mapped() -> list[bool]:
        native.heap_start_device_side(device)
        window = native.heap_allocate(device, 1)
        mapped = [native.heap_peer_window(window, pe) != 0 for pe in range(count)]
        native.heap_release(device, window)
        return mapped

    collectively("start NVSHMEM", start_host_side)
    return World(device, hosts.names, collectively("reach each other's heaps", find_mapped))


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


def set_defaults(env: MutableMapping[str, str], num_hosts: int, *, needs_nic: bool) -> None:
    """What the user has set stays as it is."""
    defaults = {
        # No collective of NVSHMEM's carries data, and a failure to set up multicast is fatal.
        "NVSHMEM_DISABLE_NCCL": "1",
        "NVSHMEM_DISABLE_NVLS": "1",
        # With no NIC to drive, the proxy would spin on a core only to serve timeouts.
        "NVSHMEM_DISABLE_LOCAL_ONLY_PROXY": "1",
    }
    if num_hosts == 1:
        defaults["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = "lo"
    if needs_nic:
        # Messages are few and large, so queues depend on neither experts nor tokens. A full
        # queue only makes a put wait.
        defaults |= {
            "NVSHMEM_IB_ENABLE_IBGDA": "1",
            "NVSHMEM_IBGDA_NUM_RC_PER_PE": "2",
            "NVSHMEM_QP_DEPTH": "1024",
        }
    else:
        defaults["NVSHMEM_REMOTE_TRANSPORT"] = "none"
    for name, value in defaults.items():
        env.setdefault(name, value)


def loaded_transport(memory_map: str) -> str:
    """NVSHMEM has no call that says so, but it unloads each plugin that fails to start."""
    plugins = set(re.findall(r"nvshmem_transport_(\w+)\.so", memory_map))
    if "ibgda" in plugins:
        return "IBGDA"
    if plugins:
        return f"{min(plugins).upper()} through the CPU proxy"
    return "no NIC: through peer memory"


def what_is_missing(num_hosts: int, rdma: Path = Path("/sys/class/infiniband")) -> str:
    if num_hosts == 1 or any(rdma.glob("*")):
        return ""
    return (
        f"The job spans {num_hosts} hosts, but this one has no RDMA NIC in {rdma}. "
        'Give it one (in a container, pass /dev/infiniband), or use backend="xla".'
    )
