"""Cuts slots into R slices, and gives rank `r` slice `r` of each.

There, any copy or sum between slots is local. So XLA's collectives have one shape for all
placements, and a rank needs only a few times the memory of its own slots.
"""

import math

import jax
import jax.numpy as jnp

from jax_ep._core.collectives import all_to_all
from jax_ep._core.config import Config


def slice_size(x: jax.Array, config: Config) -> int:
    return -(-math.prod(x.shape[1:]) // config.num_ranks)


def to_slices(x: jax.Array, config: Config) -> jax.Array:
    """From this rank's slots [S, ...] to its slice of all ranks' slots, [R, S, slice]."""
    flat, ranks, size = x.reshape(len(x), -1), config.num_ranks, slice_size(x, config)
    cut = jnp.pad(flat, [(0, 0), (0, ranks * size - flat.shape[1])]).reshape(len(x), ranks, size)
    return all_to_all(cut.swapaxes(0, 1), config.axis_name)


def from_slices(slices: jax.Array, shape: tuple[int, ...], config: Config) -> jax.Array:
    """The inverse of `to_slices`, for slots of the given shape."""
    cut = all_to_all(slices, config.axis_name).swapaxes(0, 1)
    return cut.reshape(len(cut), -1)[:, : math.prod(shape)].reshape(len(cut), *shape)
