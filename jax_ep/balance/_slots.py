"""Reads a placement, and the arrays that it orders, while tracing."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_ep._core.checks import as_array, check_integers, clip_to_int32, is_key
from jax_ep._core.config import Config
from jax_ep._core.ordinals import sums_before


class Slots:
    """Finds the slots of each expert. Slot `s` of rank `r` has the number `r * S + s`."""

    def __init__(self, placement: jax.Array) -> None:
        size = placement.size  # It also bounds the experts, whose number is not static.
        experts = jnp.where(placement < 0, size, placement).ravel()
        self._by_expert = jnp.argsort(experts, stable=True).astype(jnp.int32)
        self._counts = jnp.zeros(size, jnp.int32).at[experts].add(1, mode="drop")
        self._starts = sums_before(self._counts)

    def count(self, experts: jax.Array) -> jax.Array:
        """How many slots hold each of `experts`: 0 for a value that is no expert."""
        return self._counts.at[experts].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def find(self, experts: jax.Array, replica: jax.Array | int = 0) -> jax.Array:
        """The slot of each expert's given replica. Where there is none, R * S, which is no slot."""
        slots = self._by_expert[self._starts[experts] + replica]
        return jnp.where(replica < self.count(experts), slots, self._counts.size)


def check_placement_dtype(name: str, placement: Any) -> None:
    check_integers(name, placement, "Pass it as `place` returns it.")


def checked_placement(name: str, value: Any, config: Config) -> jax.Array:
    placement = as_array(name, value)
    check_placement_dtype(name, placement)
    if placement.ndim != 2 or len(placement) != config.num_ranks or not placement.size:
        raise ValueError(
            f"`{name}` has shape {placement.shape}, but must be [{config.num_ranks}, slots], with "
            "a row for each rank. Give every rank all of it, with `P()` in `in_specs`."
        )
    return clip_to_int32(value)


def checked_leaves(name: str, tree: Any, placement: jax.Array) -> tuple[list[jax.Array], Any]:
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
