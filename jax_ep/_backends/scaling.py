"""The backward pass of a weighted combine in plain JAX, from its cotangent's dispatched rows."""

import jax
import jax.numpy as jnp


def scale(dispatched: jax.Array, weights: jax.Array) -> jax.Array:
    """The rows' gradient. `weights` has the leading axes of `dispatched`."""
    by_row = jnp.expand_dims(weights, range(weights.ndim, dispatched.ndim))
    return (dispatched.astype(jnp.float32) * by_row).astype(dispatched.dtype)


def dot(dispatched: jax.Array, rows: jax.Array, leading: int) -> jax.Array:
    """A weight's gradient is taken where its row lies, so no [T, K, H] array exists."""
    products = dispatched.astype(jnp.float32) * rows.astype(jnp.float32)
    return products.sum(tuple(range(leading, dispatched.ndim)))


def scale_and_dot(dispatched: jax.Array, weights: jax.Array, *rows: jax.Array) -> list[jax.Array]:
    return [scale(dispatched, weights), *(dot(dispatched, each, weights.ndim) for each in rows)]
