"""Windows for groups that use the network, with a process on each GPU: NVSHMEM's heap."""

from collections.abc import Callable
from typing import Any

from jax_ep._core.checks import round_up
from jax_ep._job.rendezvous import Rendezvous
from jax_ep._runtime import extension
from jax_ep._runtime.process import World
from jax_ep._runtime.topology import Member
from jax_ep._runtime.windows import nvshmem
from jax_ep._runtime.windows.deadline import within_deadline
from jax_ep._runtime.windows.peer import OUT_OF_MEMORY


class HeapWindows:
    def __init__(self, world: World, rendezvous: Rendezvous, timeout: float) -> None:
        self._world, self._rendezvous, self._timeout = world, rendezvous, timeout
        self._window: int | None = None
        self._size = 0

    def mapped(self, members: list[Member]) -> list[list[bool]]:
        return [[self._world.mapped[peer.process_index] for peer in m.peers] for m in members]

    def network(self) -> str:
        return f"NVSHMEM ({self._world.transport})"

    def allocate(self, members: list[Member], size: int) -> None:
        native, world = extension.load(), self._world

        def check_room() -> None:
            # If NVSHMEM fails to grow its heap, it frees all of it, with every open window.
            free = native.describe_device(world.device).free_bytes
            if size > world.spare_bytes and round_up(size + 128, nvshmem.HEAP_STEP) > free:
                raise RuntimeError(
                    f"The group needs {size} bytes of NVSHMEM's heap, which grows in steps of "
                    f"512 MiB, but the GPU has {free} free. {OUT_OF_MEMORY}"
                )

        def allocate() -> int:
            try:
                return native.heap_allocate(world.device, size)
            except RuntimeError as error:
                raise RuntimeError(
                    f"{error}; its heap grows in steps of 512 MiB. {OUT_OF_MEMORY}"
                ) from None

        self._rendezvous.attempt("look for room", check_room)
        self._window = self._collectively("allocate windows", allocate)
        self._size, world.spare_bytes = size, max(world.spare_bytes - size, 0)

    def addresses(self, member: Member) -> list[int]:
        find = extension.load().heap_peer_window
        return [find(self._window, peer.process_index) for peer in member.peers]

    def free(self) -> None:
        window, self._window = self._window, None
        if window is not None:
            release = extension.load().heap_release
            self._collectively("free windows", lambda: release(self._world.device, window))
            self._world.spare_bytes = max(self._world.spare_bytes, self._size)

    def _collectively(self, purpose: str, call: Callable[[], Any]) -> Any:
        return within_deadline(self._rendezvous, self._world.hosts, self._timeout, purpose, call)
