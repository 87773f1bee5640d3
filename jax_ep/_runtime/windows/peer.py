"""Windows for copies of a group that lie within one process: plain peer access."""

from typing import Any

import jax

from jax_ep._core.jax_compat import cuda_ordinal
from jax_ep._job.rendezvous import Rendezvous
from jax_ep._runtime import extension
from jax_ep._runtime.topology import Member

OUT_OF_MEMORY = (
    "This memory lies outside XLA's pool. Shrink the pool with XLA_PYTHON_CLIENT_MEM_FRACTION, "
    "or set XLA_PYTHON_CLIENT_PREALLOCATE=false."
)


def allocate_window(device: Any, size: int) -> int:
    try:
        return extension.load().allocate_window(cuda_ordinal(device), size)
    except RuntimeError as error:
        raise RuntimeError(f"On {device}, {error}. {OUT_OF_MEMORY}") from None


class PeerWindows:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._windows: dict[Any, int] = {}

    def mapped(self, members: list[Member]) -> list[list[bool]]:
        def enable() -> list[list[bool]]:
            access = extension.load().enable_peer_access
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
            for member in members:
                self._windows[member.device] = allocate_window(member.device, size)

        self._rendezvous.attempt("allocate windows", allocate)

    def addresses(self, member: Member) -> list[int]:
        return [self._windows[peer] for peer in member.peers]

    def free(self) -> None:
        while self._windows:
            device, window = self._windows.popitem()
            extension.load().free_window(cuda_ordinal(device), window)
