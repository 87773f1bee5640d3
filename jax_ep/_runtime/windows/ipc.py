"""Windows for copies of a group that lie within one host, with a process on each GPU: CUDA IPC."""

import socket
from pathlib import Path

import jax

from jax_ep._core.checks import round_up
from jax_ep._core.jax_compat import cuda_ordinal
from jax_ep._job.rendezvous import Rendezvous
from jax_ep._runtime import extension
from jax_ep._runtime.process import THIS_PROCESS, Hosts
from jax_ep._runtime.topology import Member
from jax_ep._runtime.windows.peer import allocate_window

_PAGE_BYTES = 2**21  # A handle shares whole pages, with whatever else lies in them.


def survey(rendezvous: Rendezvous) -> Hosts:
    """Tries, once, which processes can map each other."""
    if THIS_PROCESS.hosts is None:
        identities = rendezvous.attempt("count their GPUs", _identify_host)
        own = identities[jax.process_index()]
        probe = IpcWindows(rendezvous)
        try:
            reached = probe.share(1, [each for each in identities if identities[each] == own])
        except RuntimeError:
            probe.free()
            raise
        probe.free()
        names = {process: name for process, (name, _) in identities.items()}
        mapped = rendezvous.gather("say whom they map", reached)
        THIS_PROCESS.hosts = Hosts(names, mapped, len(set(map(tuple, identities.values()))))
    return THIS_PROCESS.hosts


def _identify_host() -> tuple[str, str]:
    if (count := jax.local_device_count()) != 1:
        raise RuntimeError(
            f"The group spans processes, so each must have one GPU, but this one has {count}. "
            "Start one process for each GPU, as `jax-ep launch` does."
        )
    return socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_text()


class IpcWindows:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._device = jax.local_devices()[0]
        self._own: int | None = None
        self._theirs: dict[int, int] = {}  # By process.

    def mapped(self, members: list[Member]) -> list[list[bool]]:
        return [[True] * len(member.peers) for member in members]

    def network(self) -> str:
        raise RuntimeError("The group lies within a host, but has more ranks than a node may.")

    def allocate(self, members: list[Member], size: int) -> None:
        peers = [peer.process_index for member in members for peer in member.peers]
        missing = sorted(set(peers) - set(self.share(size, peers)))

        def check() -> None:
            if missing:
                raise RuntimeError(f"CUDA could not map the windows of processes {missing}.")

        self._rendezvous.attempt("map windows", check)

    def share(self, size: int, processes: list[int]) -> list[int]:
        """Allocates a window, and returns those of `processes` whose own it could map."""
        native, ordinal, me = extension.load(), cuda_ordinal(self._device), jax.process_index()

        def export() -> str:
            self._own = allocate_window(self._device, round_up(size, _PAGE_BYTES))
            return native.export_window(ordinal, self._own).hex()

        handles = self._rendezvous.attempt("allocate windows", export)
        for process in set(processes) - {me}:
            if window := native.map_window(ordinal, bytes.fromhex(handles[process])):
                self._theirs[process] = window
        return [me, *self._theirs]

    def addresses(self, member: Member) -> list[int]:
        assert self._own
        windows = self._theirs | {jax.process_index(): self._own}
        return [windows[peer.process_index] for peer in member.peers]

    def free(self) -> None:
        native, ordinal = extension.load(), cuda_ordinal(self._device)
        while self._theirs:
            native.unmap_window(ordinal, self._theirs.popitem()[1])
        self._rendezvous.gather("unmap windows")
        own, self._own = self._own, None
        if own:
            native.free_window(ordinal, own)
