"""Which devices form each copy of a group, and each node."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jax_ep._core.constants import MAX_NODE_RANKS


class Member(NamedTuple):
    """A device of this process, and its rank in its copy of the group."""

    device: Any
    rank: int
    peers: list[Any]  # The copy's devices by rank, this one included.


def copies(mesh: Mesh, axes: tuple[Hashable, ...]) -> list[list[Any]]:
    """Each copy's devices, in the order of `lax.axis_index(axes)`."""
    inner = [mesh.axis_names.index(axis) for axis in axes]
    devices = np.moveaxis(mesh.devices, inner, range(-len(inner), 0))
    return devices.reshape(-1, int(np.prod(devices.shape[-len(inner) :]))).tolist()


def local_members(mesh: Mesh, axes: tuple[Hashable, ...]) -> list[Member]:
    return [
        Member(device, rank, peers)
        for peers in copies(mesh, axes)
        for rank, device in enumerate(peers)
        if device.process_index == jax.process_index()
    ]


def spans_processes(devices: Any) -> bool:
    return len({device.process_index for device in devices}) > 1


def ranks_share_a_process(mesh: Mesh, axes: tuple[Hashable, ...]) -> bool:
    return any(len(peers) > 1 and not spans_processes(peers) for peers in copies(mesh, axes))


def node_sizes(num_ranks: int, mapped: list[tuple[int, list[bool]]]) -> list[int]:
    """The sizes of node in which each (rank, which peers it maps) would map all of its own."""

    def suits(size: int) -> bool:
        return all(all(peers[rank - rank % size :][:size]) for rank, peers in mapped)

    largest = min(num_ranks, MAX_NODE_RANKS)
    return [size for size in range(1, largest + 1) if num_ranks % size == 0 and suits(size)]


def host_size(mesh: Mesh, axes: tuple[Hashable, ...]) -> int:
    """The largest size of node in which no node would span processes."""
    hosts = np.array([[device.process_index for device in peers] for peers in copies(mesh, axes)])
    ranks = hosts.shape[1]
    sizes = (size for size in range(min(ranks, MAX_NODE_RANKS), 0, -1) if ranks % size == 0)
    return next(size for size in sizes if not np.ptp(hosts.reshape(-1, size), axis=1).any())
