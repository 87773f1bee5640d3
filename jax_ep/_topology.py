"""Which devices form each copy of a group."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh


class Member(NamedTuple):
    """A device of this process, and its place in its copy of the group."""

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
