"""Moves weights and gradients between slots.

Both calls cut every array into R slices, and give rank `r` slice `r` of every slot. There, any
copy or sum between slots is local. So the collectives have one shape for all placements, and a
rank needs only a few times the memory of its own slots.
"""

import functools
import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_ep._core.checks import as_array, is_key
from jax_ep._core.config import Config
from jax_ep._core.jax_compat import vary_together
from jax_ep._core.vmap import one_by_one
from jax_ep._ops.group import Group, backend_for_call
from jax_ep.balance._slots import Slots, checked_placement

Tree = TypeVar("Tree")
Arrays = list[jax.Array]


def move(params: Tree, old: ArrayLike, new: ArrayLike, group: Group) -> Tree:
    """Takes weights, or an optimiser's state, from one placement to another.

    It runs inside `shard_map`. Each slot gets a copy of its expert's first slot in `old`. An empty
    slot gets zeros, and one whose expert is not in `old` gets NaN. It is differentiable.

    Args:
        params: A pytree of arrays [S, ...], for this rank's slots in `old`.
        old: [R, S], the same on every rank. It may be traced.
        new: The same, but it may have another number of slots.
        group: The ranks that take part.
    """
    config = backend_for_call(group, "move").config
    old, new = checked_placement("old", old, config), checked_placement("new", new, config)
    leaves, structure = _leaves("params", params, old)
    sources = Slots(old).find(new)

    def moved(x: jax.Array) -> jax.Array:
        slices = _to_slices(x, config).reshape(old.size, -1).at[sources].get(mode="fill")
        slices = jnp.where(new[..., None] < 0, jnp.zeros((), x.dtype), slices)
        return _from_slices(slices, x.shape[1:], config)

    return jax.tree.unflatten(structure, map(moved, leaves))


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
    leaves, structure = _leaves("grads", grads, placement)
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
        slices = _to_slices(x[turns[me, n]][None], config)[:, 0].astype(totals.dtype)

        def add(rank: jax.Array, totals: jax.Array) -> jax.Array:
            return totals.at[experts[rank, n]].add(slices[rank], mode="drop")

        return lax.fori_loop(0, config.num_ranks, add, totals)  # One scatter would fix no order.

    def hand_out(n: jax.Array, x: jax.Array, totals: jax.Array) -> jax.Array:
        total = _from_slices(totals[experts[:, n], None].astype(x.dtype), x.shape[1:], config)[0]
        slot = turns[me, n]
        return x.at[slot].set(jnp.where(is_shared[me, slot], total, x[slot]))

    def no_totals(x: jax.Array) -> jax.Array:
        dtype = x.dtype if x.dtype.itemsize > 4 else jnp.float32
        return vary_together([jnp.zeros((placement.size, _slice_size(x, config)), dtype), x], ())[0]

    def in_rounds(step: Any, states: Arrays, inputs: Arrays) -> Arrays:
        def each(n: jax.Array, states: Arrays) -> Arrays:
            return [step(n, *pair) for pair in zip(states, inputs, strict=True)]

        return lax.fori_loop(0, rounds, each, states)

    grads = [vary_together([x, placement], config.axis_name)[0] for x in grads]
    totals = in_rounds(collect, list(map(no_totals, grads)), grads)
    return in_rounds(hand_out, grads, totals)


def _slice_size(x: jax.Array, config: Config) -> int:
    return -(-math.prod(x.shape[1:]) // config.num_ranks)


def _to_slices(x: jax.Array, config: Config) -> jax.Array:
    """From this rank's slots [S, ...] to its slice of all ranks' slots, [R, S, slice]."""
    flat, ranks, size = x.reshape(len(x), -1), config.num_ranks, _slice_size(x, config)
    cut = jnp.pad(flat, [(0, 0), (0, ranks * size - flat.shape[1])]).reshape(len(x), ranks, size)
    return lax.all_to_all(cut.swapaxes(0, 1), config.axis_name, 0, 0, tiled=True)


def _from_slices(slices: jax.Array, shape: tuple[int, ...], config: Config) -> jax.Array:
    """The inverse of `_to_slices`, for slots of the given shape."""
    cut = lax.all_to_all(slices, config.axis_name, 0, 0, tiled=True).swapaxes(0, 1)
    return cut.reshape(len(cut), -1)[:, : math.prod(shape)].reshape(len(cut), *shape)


def _leaves(name: str, tree: Any, placement: jax.Array) -> tuple[Arrays, Any]:
    paths, structure = jax.tree.flatten_with_path(tree)
    arrays = []
    for path, leaf in paths:
        label = name + jax.tree_util.keystr(path)
        arrays.append(x := as_array(label, leaf))
        if is_key(x):
            raise TypeError(
                f"`{label}` holds random keys, which cannot travel. Pass `jax.random.key_data` of "
                "it, or leave it out."
            )
        if x.shape[:1] != placement.shape[1:]:
            raise ValueError(
                f"`{label}` has shape {x.shape}, but must begin with this rank's "
                f"{placement.shape[1]} slots. Shard its first axis over the group, and leave out "
                "arrays that belong to no expert."
            )
    return arrays, structure
