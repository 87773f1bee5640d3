"""Cuts groups of rows into tiles, and multiplies tiles."""

import jax
import jax.numpy as jnp


def dot(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32)


def group_bounds(sizes: jax.Array, length: int) -> jax.Array:
    """Where each group starts, then the tail, then the end. All lie within the rows."""
    ends = jnp.minimum(jnp.cumsum(jnp.maximum(sizes, 0), dtype=jnp.int32), length)
    return jnp.pad(ends, 1, constant_values=(0, length))


def row_tiles(sizes: jax.Array, length: int, height: int) -> jax.Array:
    """[3, tiles]: each tile's group, first row and group's end. The tail is one more group."""
    bounds = group_bounds(sizes, length)
    counts = (jnp.diff(bounds) + height - 1) // height
    after = jnp.cumsum(counts, dtype=jnp.int32)
    tile = jnp.arange(-(-length // height) + len(sizes), dtype=jnp.int32)
    group = (tile[:, None] >= after[:-1]).sum(1, dtype=jnp.int32)
    first = bounds[group] + (tile - (after - counts)[group]) * height
    return jnp.stack([group, first, bounds[group + 1]])
