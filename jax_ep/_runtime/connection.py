"""Opens and closes the native side of a group. All processes take part."""

import collections
import contextlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_ep._core.config import Config
from jax_ep._core.jax_compat import cuda_ordinal
from jax_ep._job.rendezvous import Rendezvous
from jax_ep._runtime import extension, grids, topology, tuning, watchdog, windows
from jax_ep._runtime.endpoints import Endpoints
from jax_ep._runtime.process import THIS_PROCESS
from jax_ep._runtime.rig import make_rig
from jax_ep._runtime.survival import Survival, check_survival

_OLDEST_GPU = 8  # Compute capability.
_CLOSING_SECONDS = 10


def make_shape(config: Config, ranks_per_node: int, gpus: grids.Gpus) -> Any:
    nodes = config.num_ranks // ranks_per_node
    overlaps = config.overlap or nodes > 1  # A network leaves the SMs time for other work.
    channels, blocks = grids.choose(
        config.num_sms, gpus, overlaps=overlaps, has_peers=config.num_ranks > 1
    )
    buffers = tuning.current().buffers(
        config, nodes=nodes, channels=channels, ranks_per_gpu=gpus.ranks
    )
    shape = extension.load().Shape(
        num_ranks=config.num_ranks,
        ranks_per_node=ranks_per_node,
        num_experts=config.num_experts,
        top_k=config.top_k,
        num_channels=channels,
        latency_blocks=blocks,
        has_halves=overlaps,
        can_lose_ranks=config.can_lose_ranks,
        shared_bytes=gpus.shared_bytes,
        **buffers._asdict(),
    )
    shape.check_limits()
    return shape


def compile_only_shape(config: Config) -> Any:
    """For devices that can run nothing. Unless told, it takes each of their hosts for a node."""
    gpu = config.mesh.devices.flat[0]
    capability = str(getattr(gpu, "compute_capability", "none"))
    if not (major := capability.partition(".")[0]).isdigit() or int(major) < _OLDEST_GPU:
        raise RuntimeError(
            f"The kernels need NVIDIA GPUs of compute capability {_OLDEST_GPU}.0 or later, but "
            f'that of the compile-only devices is {capability}. Use backend="xla".'
        )
    ranks_per_node = config.ranks_per_node or topology.host_size(config.mesh, config.axis_name)
    gpus = grids.Gpus(gpu.core_count, gpu.shared_memory_per_block_optin)
    return make_shape(config, ranks_per_node, gpus)


class Counters(NamedTuple):
    """What one rank has counted since its group was made. Times are seconds, for each rank."""

    device: Any
    rank: int
    waited_for_arrival: NDArray[np.float64]
    waited_for_rows: NDArray[np.float64]
    waited_for_room: NDArray[np.float64]
    loads: NDArray[np.int64]  # Assignments to each local expert, before any drop.

    def plus(self, other: "Counters") -> "Counters":
        return Counters(self.device, self.rank, *map(np.add, self[2:], other[2:]))


class Connection:
    """Raises in every process, with a ValueError or RuntimeError, if the kernels cannot serve."""

    def __init__(self, config: Config, rendezvous: Rendezvous) -> None:
        self._config = config
        self._rendezvous = rendezvous
        self._members = topology.local_members(config.mesh, config.axis_name)
        self._tuning = tuning.current()
        self.rigs: list[Any] = []
        self.survival: Survival | None = None

        offers = rendezvous.attempt("look at their GPUs", self._offer).values()
        self.id = THIS_PROCESS.last_group_id = 1 + max(offer["last_id"] for offer in offers)
        self._endpoints = Endpoints(self.id, self._members)
        uuids, sms, shared = zip(*(gpu for offer in offers for gpu in offer["gpus"]), strict=True)
        gpus = grids.Gpus(min(sms), min(shared), ranks=max(collections.Counter(uuids).values()))

        self.ranks_per_gpu, self.num_sms = gpus.ranks, gpus.num_sms
        simulates_network = self._tuning.simulation is not None
        self._windows = windows.choose(config, rendezvous, simulates_network=simulates_network)
        self.gated = topology.ranks_share_a_process(config.mesh, config.axis_name)
        self.ranks_per_node = self._choose_node_size()
        self.network = self._name_network()
        if config.can_lose_ranks:
            check_survival(ranks_share_a_process=self.gated, network=self.network)
        self.shape = make_shape(config, self.ranks_per_node, gpus)
        try:
            self._windows.allocate(self._members, self.shape.window_bytes)
            rendezvous.attempt("open their windows", self._open)
        except (ValueError, RuntimeError):
            self.abandon()
            self._windows.free()
            raise
        watchdog.start()

    @property
    def transport(self) -> str:
        if self.network is None:
            return "peer memory"
        return f"peer memory within nodes of {self.ranks_per_node}, and {self.network} between them"

    def close(self) -> None:
        may_free = not self.survival or self.survival.close()
        self.abandon()
        if not self.survival:
            self._free()
        elif may_free:  # A rank may be lost even now, and the windows are then kept.
            self._rendezvous.timeout = max(self._config.timeout, _CLOSING_SECONDS)
            with contextlib.suppress(TimeoutError):
                self._free()

    def _free(self) -> None:
        self._rendezvous.gather("close a group")
        self._windows.free()

    def abandon(self) -> None:
        """Ends this process's use of the group. It keeps the windows, which peers may yet touch."""
        self._endpoints.await_programs()
        if self.survival:
            self.survival.lookout.stop()
        self._endpoints.each(extension.load().close_endpoint)
        self.rigs = []

    def counters(self) -> list[Counters]:
        def read(member: topology.Member, counts: Any) -> Counters:
            arrival, rows, room = np.array([peer.waited_ns for peer in counts.peers]).T / 1e9
            return Counters(
                member.device, member.rank, arrival, rows, room, np.array(counts.loads, np.int64)
            )

        self._endpoints.await_programs()
        return list(map(read, self._members, self._endpoints.each(extension.load().read_counts)))

    def _offer(self) -> dict[str, Any]:
        for member in self._members:
            if cuda_ordinal(member.device) is None:
                raise RuntimeError(
                    f"The kernels need NVIDIA GPUs, but the mesh holds {member.device!r}. "
                    'Use backend="xla" or "auto".'
                )
        native = extension.load()
        gpus = [native.describe_device(cuda_ordinal(member.device)) for member in self._members]
        for member, gpu in zip(self._members, gpus, strict=True):
            if gpu.major < _OLDEST_GPU:
                raise RuntimeError(
                    f"The kernels need compute capability {_OLDEST_GPU}.0 or later, but the mesh "
                    f'holds a {member.device.device_kind}. Use backend="xla".'
                )
        return {
            "last_id": THIS_PROCESS.last_group_id,
            "gpus": [(gpu.uuid, gpu.num_sms, gpu.shared_bytes) for gpu in gpus],
        }

    def _choose_node_size(self) -> int:
        ranks, requested = self._config.num_ranks, self._config.ranks_per_node
        mapped = zip(self._members, self._windows.mapped(self._members), strict=True)
        own = topology.node_sizes(ranks, [(member.rank, peers) for member, peers in mapped])
        sizes = sorted(
            set.intersection(*map(set, self._rendezvous.gather("find their nodes", own).values()))
        )
        if requested is not None and requested not in sizes:
            raise ValueError(
                f"`ranks_per_node` is {requested}, but not every run of {requested} ranks shares "
                f"an NVLink domain. Use one of {sizes}, or order the mesh's devices by host."
            )
        if self._tuning.simulation and ranks not in sizes:
            raise ValueError("A simulated network needs all ranks on one machine.")
        return requested or sizes[-1]

    def _name_network(self) -> str | None:
        if self.ranks_per_node == self._config.num_ranks:
            return None
        return "a simulated network" if self._tuning.simulation else self._windows.network()

    def _open(self) -> None:
        native = extension.load()
        self.rigs = [make_rig(self._tuning, member) for member in self._members]
        if self._config.can_lose_ranks:
            self.survival = Survival(self._config, self._endpoints)
        gates = {  # One for each copy of the group.
            member.device: native.LaunchGate(cuda_ordinal(member.device), len(member.peers))
            for member in self._members
            if self.gated and member.rank == 0
        }
        for member, rig in zip(self._members, self.rigs, strict=True):
            native.open_endpoint(
                group=self.id,
                device=cuda_ordinal(member.device),
                rank=member.rank,
                shape=self.shape,
                windows=self._windows.addresses(member),
                pes=[peer.process_index for peer in member.peers],
                timeout=self._config.timeout,
                bulk_copies=self._tuning.bulk_copies,
                counters=self._config.counters,
                gate=gates.get(member.peers[0]),
                rig=rig,
                notices=self.survival.notices_address if self.survival else 0,
            )
