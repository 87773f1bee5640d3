"""Allocates each rank's window, and finds those of its peers. All processes take part."""

import os
import re
import socket
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any, Protocol

import jax

from jax_ep import _native
from jax_ep._checks import round_up
from jax_ep._jax_compat import cuda_ordinal
from jax_ep._rendezvous import Rendezvous
from jax_ep._topology import Member

_HEAP_STEP = 2**29
_OUT_OF_MEMORY = (
    "This memory lies outside XLA's pool. Shrink the pool with XLA_PYTHON_CLIENT_MEM_FRACTION, "
    "or set XLA_PYTHON_CLIENT_PREALLOCATE=false."
)


class Windows(Protocol):
    def mapped(self, members: list[Member]) -> list[list[bool]]:
        """For each member, whether its GPU can address each of its peers."""

    def network(self) -> str:
        """What reaches the other peers, or a RuntimeError if nothing does."""

    def allocate(self, members: list[Member], size: int) -> None: ...

    def addresses(self, member: Member) -> list[int]:
        """The windows of the member's peers by rank, as its GPU sees them; 0 if it does not."""

    def free(self) -> None:
        """No rank may be using the windows any more."""


class PeerWindows:
    """For copies of a group that lie within one process: plain peer access."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._windows: dict[Any, int] = {}

    def mapped(self, members: list[Member]) -> list[list[bool]]:
        def enable() -> list[list[bool]]:
            access = _native.load().enable_peer_access
            return [
                [access(cuda_ordinal(m.device), cuda_ordinal(p)) for p in m.peers] for m in members
            ]

        return self._rendezvous.attempt("enable peer access", enable)[jax.process_index()]

    def network(self) -> str:
        raise RuntimeError(
            "The group has several nodes, by `ranks_per_node` or for want of peer access, and "
            "NVSHMEM connects those only with one process for each GPU. Use `jax-ep launch`."
        )

    def allocate(self, members: list[Member], size: int) -> None:
        def allocate() -> None:
            for device, _, _ in members:
                try:
                    self._windows[device] = _native.load().allocate_window(
                        cuda_ordinal(device), size
                    )
                except RuntimeError as error:
                    raise RuntimeError(f"On {device}, {error}. {_OUT_OF_MEMORY}") from None

        self._rendezvous.attempt("allocate windows", allocate)

    def addresses(self, member: Member) -> list[int]:
        return [self._windows[peer] for peer in member.peers]

    def free(self) -> None:
        while self._windows:
            device, window = self._windows.popitem()
            _native.load().free_window(cuda_ordinal(device), window)


class HeapWindows:
    """For one process on each GPU: NVSHMEM's heap, in which a process's PE is its index."""

    _mapped_pes: list[bool] | None = None  # Known once this process has joined.
    _spare_bytes = 2**26  # The largest window that may fit in the heap as it is.

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._window: int | None = None
        self._size = 0
        hosts = rendezvous.attempt("count their GPUs", self._host)
        self._device = cuda_ordinal(jax.local_devices()[0])
        if HeapWindows._mapped_pes is None:
            self._join(len(set(hosts.values())))

    def mapped(self, members: list[Member]) -> list[list[bool]]:
        assert self._mapped_pes
        return [[self._mapped_pes[peer.process_index] for peer in m.peers] for m in members]

    def network(self) -> str:
        return f"NVSHMEM ({loaded_transport(Path('/proc/self/maps').read_text())})"

    def allocate(self, members: list[Member], size: int) -> None:
        def check_room() -> None:
            # If NVSHMEM fails to grow its heap, it frees all of it, with every open window.
            free = _native.load().describe_device(self._device).free_bytes
            if size > self._spare_bytes and round_up(size + 128, _HEAP_STEP) > free:
                raise RuntimeError(
                    f"The group needs {size} bytes of NVSHMEM's heap, which grows in steps of "
                    f"512 MiB, but the GPU has {free} free. {_OUT_OF_MEMORY}"
                )

        def allocate() -> int:
            try:
                return _native.load().heap_allocate(self._device, size)
            except RuntimeError as error:
                raise RuntimeError(
                    f"{error}; its heap grows in steps of 512 MiB. {_OUT_OF_MEMORY}"
                ) from None

        self._rendezvous.attempt("look for room", check_room)
        self._window = self._rendezvous.attempt("allocate windows", allocate)[jax.process_index()]
        self._size = size

    def addresses(self, member: Member) -> list[int]:
        return [self._address(peer.process_index) for peer in member.peers]

    def free(self) -> None:
        window, self._window = self._window, None
        if window is not None:
            _native.load().heap_release(self._device, window)
            HeapWindows._spare_bytes = max(self._spare_bytes, self._size)

    def _address(self, pe: int) -> int:
        return _native.load().heap_peer_window(self._window, pe)

    @staticmethod
    def _host() -> str:
        if (count := jax.local_device_count()) != 1:
            raise RuntimeError(
                f"The group spans processes, so each must have one GPU, but this one has {count}. "
                "Start one process for each GPU, as `jax-ep launch` does."
            )
        return socket.gethostname()

    def _join(self, num_hosts: int) -> None:
        native, me, count = _native.load(), jax.process_index(), jax.process_count()
        set_nvshmem_defaults(os.environ, num_hosts)

        def unique_id() -> str | None:
            native.heap_check_version()
            return native.heap_unique_id().hex() if me == 0 else None

        def join() -> None:
            try:
                native.heap_join(self._device, bytes.fromhex(ids[0]), me, count)
            except RuntimeError as error:
                raise RuntimeError(f"{error}. {what_is_missing(num_hosts)}".strip()) from None

        ids = self._rendezvous.attempt("find NVSHMEM", unique_id)
        self._rendezvous.attempt("start NVSHMEM", join)
        self.allocate([], 1)
        HeapWindows._mapped_pes = [self._address(pe) != 0 for pe in range(count)]
        self.free()


def set_nvshmem_defaults(env: MutableMapping[str, str], num_hosts: int) -> None:
    """What the user has set stays as it is."""
    defaults = {"NVSHMEM_DISABLE_NCCL": "1"}  # No NVSHMEM collective carries data.
    if num_hosts == 1:
        defaults["NVSHMEM_REMOTE_TRANSPORT"] = "none"
    else:
        # Messages are few and large, so queues depend on neither experts nor tokens. A full
        # queue only makes a put wait.
        defaults |= {
            "NVSHMEM_IB_ENABLE_IBGDA": "1",
            "NVSHMEM_IBGDA_NUM_RC_PER_PE": "2",
            "NVSHMEM_QP_DEPTH": "1024",
        }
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
