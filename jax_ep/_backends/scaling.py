"""The backward pass of a weighted combine in plain JAX, from its cotangent's dispatched rows."""

import jax
import jax.numpy as jnp


def scale(spread: jax.Array, weights: jax.Array) -> jax.Array:
    """The rows' gradient. `weights` has the leading axes of `spread`."""
    by_row = jnp.expand_dims(weights, range(weights.ndim, spread.ndim))
    return (spread.astype(jnp.float32) * by_row).astype(spread.dtype)


def dot(spread: jax.Array, rows: jax.Array, leading: int) -> jax.Array:
    """A weight's gradient is taken where its row lies, so no [T, K, H] array exists."""
    products = spread.astype(jnp.float32) * rows.astype(jnp.float32)
    return products.sum(tuple(range(leading, spread.ndim)))


def scale_and_dot(spread: jax.Array, weights: jax.Array, *rows: jax.Array) -> list[jax.Array]:
    return [scale(spread, weights), *(dot(spread, each, weights.ndim) for each in rows)]
