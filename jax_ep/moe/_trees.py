"""Finds one layer's arrays in a model's parameters, and in an optimiser's state."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from jax_ep.moe._layout import Entry

Path = tuple[str, ...]


def names_of_leaves(
    params: Any, optimizer_state: Any, entries: dict[str, Entry], path: Sequence[Any] | None
) -> list[str | None]:
    """For each leaf of both trees, which of the layer's arrays it belongs to, if any.

    An optimiser's state holds trees like `params`, so its leaves' paths end as theirs do.
    """
    in_params = [_split(keys, entries) for keys in _paths(params)]
    layers = [parent for parent, name in in_params if name == "router_kernel"]
    own = _choose(layers, None if path is None else tuple(map(str, path)))
    trained = {name for name, entry in entries.items() if entry.is_trained}
    if missing := trained - {name for parent, name in in_params if parent == own}:
        raise ValueError(f"`params` lacks the layer's {sorted(missing)}. Pass all of them.")

    def is_own(parent: Path) -> bool:
        matches = (each for each in layers if parent[len(parent) - len(each) :] == each)
        return max(matches, key=len, default=None) == own

    in_state = [_split(keys, entries) for keys in _paths(optimizer_state)]
    if not any(name for _, name in in_state):
        _refuse_flat_state(params, optimizer_state)
    return [name if parent == own else None for parent, name in in_params] + [
        name if is_own(parent) else None for parent, name in in_state
    ]


def slots_spec(name: str, shape: tuple[int, ...], entry: Entry, slots: int) -> P | None:
    """How a leaf of that name is split, or None if it holds nothing for each slot.

    An optimiser may keep a summary of each slot, or of all slots together.
    """
    if not entry.slot_axes or slots not in shape:
        return None
    if shape == (slots, *entry.shape):
        return entry.spec
    others = iter(entry.shape)
    may_lack_slots = all(size in others for size in shape if size > 1)
    if (shape[0] == slots) != may_lack_slots:
        return None if may_lack_slots else P(entry.slot_axes)
    raise ValueError(
        f"The optimiser keeps an array of shape {shape} for `{name}` of {(slots, *entry.shape)}, "
        "and its first axis cannot be told to be the slots. Use an optimiser that keeps a value "
        "for each weight, or a number of slots that is no other size."
    )


def _refuse_flat_state(params: Any, optimizer_state: Any) -> None:
    least = sum(map(np.size, jax.tree.leaves(params)))
    if flat := [x for x in jax.tree.leaves(optimizer_state) if np.size(x) >= least]:
        raise ValueError(
            f"The optimiser keeps an array of shape {np.shape(flat[0])} under no parameter's name, "
            "so its experts' part cannot move. Use it without `optax.flatten`."
        )


def _paths(tree: Any) -> list[Path]:
    return [
        tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
        for keys, _ in jax.tree.leaves_with_path(tree)
    ]


def _split(path: Path, names: Collection[str]) -> tuple[Path, str | None]:
    """At the last of the names. A box round an array, as Flax has, adds keys after it."""
    at = max((number for number, key in enumerate(path) if key in names), default=None)
    return (path, None) if at is None else (path[:at], path[at])


def _choose(layers: list[Path], path: Path | None) -> Path:
    if path is None and len(layers) == 1:
        return layers[0]
    if path is not None and path in layers:
        return path
    raise ValueError(
        f"`params` holds layers at the paths {layers}, and `path` is {path}. Pass parameters that "
        "hold this layer's under their own names, and if they hold several, its `path`."
    )
