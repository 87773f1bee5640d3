"""The usual way in plain JAX: sort by rank, exchange, sort by expert; and back.

A local reordering stands in for the exchange. So this counts the rows that the usual way moves
through memory and nothing of any link, and it can run where the ranks share a GPU.
"""

import jax
import jax.numpy as jnp
from jax import lax


def routes(expert_ids: jax.Array, local_experts: int) -> list[jax.Array]:
    """The three reorderings of the assignments."""
    ids = expert_ids.ravel()
    by_rank = jnp.argsort(ids // local_experts)
    exchange = jnp.roll(jnp.arange(ids.size, dtype=by_rank.dtype), 1) + 0 * by_rank
    return [by_rank, exchange, jnp.argsort(ids[by_rank][exchange] % local_experts)]


def dispatch(x: jax.Array, expert_ids: jax.Array, local_experts: int) -> jax.Array:
    by_rank, exchange, by_expert = routes(expert_ids, local_experts)
    return _take(_take(_take(x, by_rank // expert_ids.shape[1]), exchange), by_expert)


def routes_back(expert_ids: jax.Array, local_experts: int) -> list[jax.Array]:
    return [jnp.argsort(order) for order in reversed(routes(expert_ids, local_experts))]


def combine(rows: jax.Array, orders: list[jax.Array], weights: jax.Array) -> jax.Array:
    arrived = _take(_take(rows, orders[0]), orders[1])
    terms = arrived.at[orders[2].reshape(weights.shape)].get(mode="promise_in_bounds")
    return (terms * weights[..., None]).sum(1).astype(rows.dtype)


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    # A collective's operand and result lie in memory, so XLA may not fuse the three steps.
    return lax.optimization_barrier(x.at[indices].get(mode="promise_in_bounds"))
