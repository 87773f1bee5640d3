"""Finds one layer's part of an optimiser's state."""

from typing import Any

import jax
from flax import nnx

Path = tuple[Any, ...]


def variables_of(
    optimizer: nnx.Optimizer, layer: nnx.Module, names: list[str], model: nnx.Module | None
) -> list[tuple[str, nnx.Variable]]:
    """The optimiser's variables that belong to the layer's arrays `names`, each with its name.

    An optimiser does not know its model. But its state holds trees of the model's shape.
    """
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"`optimizer` is a {type(optimizer).__name__}, but must be an `nnx.Optimizer`. For "
            "other state, use `jax_ep.moe.Layer.rebalance`."
        )
    trees = jax.tree.leaves(optimizer.opt_state, is_leaf=lambda x: isinstance(x, nnx.State))
    found = [
        (path, variable)
        for tree in trees
        if isinstance(tree, nnx.State)
        for path, variable in nnx.to_flat_state(tree)
        if path[-1] in names
    ]
    owners = {path[:-1] for path, variable in found if _is_sharded_like(variable, layer, path[-1])}
    if model is not None:
        if (own := _path_of(layer, model)) not in owners and owners:
            raise ValueError(
                f"The layer lies at {own} in `model`, but the optimiser trains experts only at "
                f"{sorted(owners, key=str)}. It was not made for `model`, or not for this layer: "
                "pass the right module, or no optimiser."
            )
        owners = {own}
    elif len(owners) > 1:
        raise ValueError(
            f"The optimiser trains experts at {sorted(owners, key=str)}, and cannot tell which are "
            "this layer's. Pass the module that it was made for as `model`."
        )
    return [(path[-1], variable) for path, variable in found if path[:-1] in owners]


def _is_sharded_like(variable: nnx.Variable, layer: nnx.Module, name: str) -> bool:
    """Other modules may use the same names. An optimiser's variables inherit this metadata."""
    ours = getattr(layer, name).get_metadata("out_sharding")
    return variable.get_metadata("out_sharding", None) == ours


def _path_of(layer: nnx.Module, model: nnx.Module) -> Path:
    for path, node in nnx.iter_graph(model):
        if node is layer:
            return tuple(path)
    raise ValueError("`model` does not hold this layer. Pass what the optimiser was made for.")
