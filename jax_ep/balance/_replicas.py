"""Sums gradients over an expert's replicas. Rank `r` adds up slice `r` of every slot."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_ep._core.config import Config
from jax_ep._core.jax_compat import vary_together
from jax_ep._core.vmap import one_by_one
from jax_ep._ops.group import Group, backend_for_call
from jax_ep.balance._slices import from_slices, slice_size, to_slices
from jax_ep.balance._slots import Slots, checked_leaves, checked_placement

Tree = TypeVar("Tree")
Arrays = list[jax.Array]


def sum_replicas(grads: Tree, placement: ArrayLike, group: Group) -> Tree:
    """Gives each slot the sum of the gradients of all slots that hold its expert.

    It runs inside `shard_map`. A sum is taken once, in at least float32 and in a fixed order, so
    all replicas get the same bits. The traffic grows with the most replicas on one rank.

    Args:
        grads: A pytree of floating-point arrays [S, ...], for this rank's slots.
        placement: [R, S], the same on every rank. It may be traced.
        group: The ranks that take part.
    """
    config = backend_for_call(group, "sum_replicas").config
    placement = checked_placement("placement", placement, config)
    leaves, structure = checked_leaves("grads", grads, placement)
    if wrong := [x.dtype for x in leaves if not jnp.issubdtype(x.dtype, jnp.inexact)]:
        raise TypeError(
            f"`grads` holds an array of {wrong[0]}, but must hold only floating-point gradients. "
            "Leave that one out."
        )
    sums = one_by_one(functools.partial(_sum_replicas, config))(leaves, placement)
    return jax.tree.unflatten(structure, sums)


def _sum_replicas(config: Config, grads: Arrays, placement: jax.Array) -> Arrays:
    # In round n, each rank takes its nth slot whose expert has another. One that has run out
    # takes some other slot, which adds to no total and is left as it was.
    is_shared = Slots(placement).count(placement) > 1
    turns = jnp.argsort(~is_shared, stable=True)
    experts = jnp.take_along_axis(jnp.where(is_shared, placement, placement.size), turns, 1)
    rounds, me = is_shared.sum(1).max(), lax.axis_index(config.axis_name)

    def collect(n: jax.Array, totals: jax.Array, x: jax.Array) -> jax.Array:
        slices = to_slices(x[turns[me, n]][None], config)[:, 0].astype(totals.dtype)

        def add(rank: jax.Array, totals: jax.Array) -> jax.Array:
            return totals.at[experts[rank, n]].add(slices[rank], mode="drop")

        return lax.fori_loop(0, config.num_ranks, add, totals)  # One scatter would fix no order.

    def hand_out(n: jax.Array, x: jax.Array, totals: jax.Array) -> jax.Array:
        total = from_slices(totals[experts[:, n], None].astype(x.dtype), x.shape[1:], config)[0]
        slot = turns[me, n]
        return x.at[slot].set(jnp.where(is_shared[me, slot], total, x[slot]))

    def no_totals(x: jax.Array) -> jax.Array:
        dtype = x.dtype if x.dtype.itemsize > 4 else jnp.float32
        return vary_together([jnp.zeros((placement.size, slice_size(x, config)), dtype), x], ())[0]

    def in_rounds(step: Any, states: Arrays, inputs: Arrays) -> Arrays:
        def each(n: jax.Array, states: Arrays) -> Arrays:
            return [step(n, *pair) for pair in zip(states, inputs, strict=True)]

        return lax.fori_loop(0, rounds, each, states)

    grads = [vary_together([x, placement], config.axis_name)[0] for x in grads]
    totals = in_rounds(collect, list(map(no_totals, grads)), grads)
    return in_rounds(hand_out, grads, totals)
