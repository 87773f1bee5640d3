"""Finds one layer's arrays in a model's parameters, and in an optimiser's state."""

from collections.abc import Collection, Sequence
from typing import Any

import jax

Path = tuple[str, ...]


def names_of_leaves(
    params: Any, optimizer_state: Any, names: Collection[str], path: Sequence[Any] | None
) -> list[str | None]:
    """For each leaf of both trees, which of the layer's arrays it belongs to, if any.

    An optimiser's state holds trees like `params`, so its leaves' paths end as theirs do.
    """
    in_params = [_split(keys, names) for keys in _paths(params)]
    layers = [parent for parent, name in in_params if name == "router_kernel"]
    own = _choose(layers, None if path is None else tuple(map(str, path)))
    if missing := set(names) - {name for parent, name in in_params if parent == own}:
        raise ValueError(f"`params` lacks the layer's {sorted(missing)}. Pass all of them.")

    def is_own(parent: Path) -> bool:
        matches = (each for each in layers if parent[len(parent) - len(each) :] == each)
        return max(matches, key=len, default=None) == own

    in_state = [_split(keys, names) for keys in _paths(optimizer_state)]
    return [name if parent == own else None for parent, name in in_params] + [
        name if is_own(parent) else None for parent, name in in_state
    ]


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
