"""Finds out at run time what the types would say, in a `shard_map` with `check_vma=False`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._core.collectives import Axes, all_gather, pmax

_SAMPLED_COLUMNS = 16
_TOLERANCE = 0.1  # Devices that each compute the same token may round it differently.


def sum_within_stage(tree: Any, router: jax.Array, axes: Axes) -> Any:
    """Sums over the devices along `axes` that hold this router. The others hold other layers."""
    if _count_devices(axes) == 1:
        return tree
    bits = lax.stop_gradient(router).astype(jnp.float32).view(jnp.uint32).ravel()
    # Odd factors make the sum depend on the order, and on every bit.
    checksum = (bits * (2 * jnp.arange(bits.size, dtype=jnp.uint32) + 1)).sum(dtype=jnp.uint32)
    is_same = all_gather(checksum[None], axes) == checksum

    def total(x: jax.Array) -> jax.Array:
        counts = jnp.expand_dims(is_same, range(1, x.ndim + 1))
        return jnp.where(counts, all_gather(x[None], axes), 0).sum(0, dtype=x.dtype)

    return jax.tree.map(total, tree)


def nan_where_tokens_differ(y: jax.Array, x: jax.Array, tensor_axes: Axes) -> jax.Array:
    """The devices along a tensor axis add their results, so they must have the same tokens."""
    if _count_devices(tensor_axes) == 1:
        return y
    step = -(-x.shape[1] // _SAMPLED_COLUMNS)
    sample = lax.stop_gradient(x[:, ::step]).astype(jnp.float32)
    extremes = pmax(jnp.stack([sample, -sample]), tensor_axes)
    differs = extremes.sum(0).max(1) > _TOLERANCE * extremes.max((0, 2))
    # As a factor, NaN reaches the gradients too.
    return y * jnp.where(differs, jnp.nan, 1).astype(y.dtype)[:, None]


def _count_devices(axes: Axes) -> int:
    return math.prod(map(lax.axis_size, axes))
