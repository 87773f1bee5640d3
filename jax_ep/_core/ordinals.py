"""Numbers the assignments to each expert."""

import jax
import jax.numpy as jnp
from jax import lax


def number_alike(experts: jax.Array, num_experts: int) -> tuple[jax.Array, jax.Array]:
    """How many earlier assignments chose the same expert, and how many chose each in all.

    `experts` holds int32 in `[-1, num_experts)`.
    """
    bins = experts.ravel() + 1
    histogram = jnp.zeros(num_experts + 1, jnp.int32).at[bins].add(1)
    positions = jnp.arange(bins.size, dtype=jnp.int32)
    sorted_at = jnp.zeros_like(bins).at[jnp.argsort(bins)].set(positions, unique_indices=True)
    return (sorted_at - sums_before(histogram)[bins]).reshape(experts.shape), histogram[1:]


def sums_before(x: jax.Array) -> jax.Array:
    return lax.cumsum(x) - x
