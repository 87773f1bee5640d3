"""Allocates each rank's window, and finds those of its peers. All processes take part."""

import os
import socket
from typing import Any, Protocol

import jax

from jax_ep import _native
from jax_ep._jax_compat import cuda_ordinal
from jax_ep._rendezvous import Rendezvous
from jax_ep._topology import Member

_OUT_OF_MEMORY = (
    "This memory lies outside XLA's pool. Shrink the pool with XLA_PYTHON_CLIENT_MEM_FRACTION, "
    "or set XLA_PYTHON_CLIENT_PREALLOCATE=false."
)


class Windows(Protocol):
    def allocate(self, members: list[Member], size: int) -> None: ...

    def addresses(self, member: Member) -> list[int]:
        """The windows of the member's peers by rank, as its GPU sees them."""

    def free(self) -> None:
        """No rank may be using the windows any more."""


class PeerWindows:
    """For copies of a group that lie within one process: plain peer access."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._windows: dict[Any, int] = {}

    def allocate(self, members: list[Member], size: int) -> None:
        self._rendezvous.attempt("allocate windows", lambda: self._allocate(members, size))

    def addresses(self, member: Member) -> list[int]:
        return [self._windows[peer] for peer in member.peers]

    def free(self) -> None:
        while self._windows:
            device, window = self._windows.popitem()
            _native.load().free_window(cuda_ordinal(device), window)

    def _allocate(self, members: list[Member], size: int) -> None:
        native = _native.load()
        for device, _, peers in members:
            for peer in peers:
                if not native.enable_peer_access(cuda_ordinal(device), cuda_ordinal(peer)):
                    raise RuntimeError(
                        f"{device} has no peer access to {peer}. "
                        "Put the group on GPUs that NVLink connects."
                    )
            try:
                self._windows[device] = native.allocate_window(cuda_ordinal(device), size)
            except RuntimeError as error:
                raise RuntimeError(f"On {device}, {error}. {_OUT_OF_MEMORY}") from None


class HeapWindows:
    """For one process on each GPU: NVSHMEM's heap, in which a process's PE is its index."""

    _joined = False

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._window: int | None = None

    def allocate(self, members: list[Member], size: int) -> None:
        hosts = self._rendezvous.attempt("count their GPUs", self._host)
        self._device = cuda_ordinal(jax.local_devices()[0])
        if not HeapWindows._joined:
            self._join(one_host=len(set(hosts.values())) == 1)
            HeapWindows._joined = True

        def allocate() -> int:
            try:
                return _native.load().heap_allocate(self._device, size)
            except RuntimeError as error:
                raise RuntimeError(
                    f"{error}; its heap grows in steps of 512 MiB. {_OUT_OF_MEMORY}"
                ) from None

        self._window = self._rendezvous.attempt("allocate windows", allocate)[jax.process_index()]

    def addresses(self, member: Member) -> list[int]:
        find = _native.load().heap_peer_window
        addresses = [find(self._window, peer.process_index) for peer in member.peers]
        if 0 in addresses:
            raise RuntimeError(
                f"Rank {member.rank} reaches rank {addresses.index(0)} only over the network, and "
                "the kernels need peer memory. Put the group on GPUs that NVLink connects, or use "
                'backend="xla".'
            )
        return addresses

    def free(self) -> None:
        window, self._window = self._window, None
        if window is not None:
            _native.load().heap_release(self._device, window)

    @staticmethod
    def _host() -> str:
        if (count := jax.local_device_count()) != 1:
            raise RuntimeError(
                f"The group spans processes, so each must have one GPU, but this one has {count}. "
                "Start one process for each GPU, as `jax-ep launch` does."
            )
        return socket.gethostname()

    def _join(self, *, one_host: bool) -> None:
        native, me = _native.load(), jax.process_index()
        os.environ.setdefault("NVSHMEM_DISABLE_NCCL", "1")  # No NVSHMEM collective carries data.
        if one_host:
            os.environ.setdefault("NVSHMEM_REMOTE_TRANSPORT", "none")

        def unique_id() -> str | None:
            native.heap_check_version()
            return native.heap_unique_id().hex() if me == 0 else None

        ids = self._rendezvous.attempt("find NVSHMEM", unique_id)
        self._rendezvous.attempt(
            "start NVSHMEM",
            lambda: native.heap_join(self._device, bytes.fromhex(ids[0]), me, jax.process_count()),
        )
