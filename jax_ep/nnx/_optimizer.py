"""Finds one layer's part of an optimiser's state, which does not know its model."""

from typing import Any

import jax
from flax import nnx

Path = tuple[Any, ...]


def variables_of(
    holder: Any, layer: nnx.Module, names: list[str], model: nnx.Module | None
) -> list[tuple[str, nnx.Variable]]:
    """The holder's variables that belong to the layer's arrays `names`, each with its name.

    Those that lie in no tree of the model's shape follow, with the name "".
    """
    parts = jax.tree.leaves(holder, is_leaf=lambda x: isinstance(x, nnx.State | nnx.Variable))
    trees = [part for part in parts if isinstance(part, nnx.State)]
    if not (trees or isinstance(holder, nnx.Optimizer)):
        raise TypeError(
            f"`optimizer` holds a {type(holder).__name__} with no `nnx.State` in it. Pass an "
            "`nnx.Optimizer`, an `nnx.EMA` or a state, or a list of them."
        )
    found = [
        (path, variable)
        for tree in trees
        for path, variable in nnx.to_flat_state(tree)
        if path[-1] in names and _sharding(variable) == _sharding(getattr(layer, path[-1]))
    ]
    own = _own_path({path[:-1] for path, _ in found}, holder, layer, model)
    loose = [("", part) for part in parts if isinstance(part, nnx.Variable)]
    return [(path[-1], variable) for path, variable in found if path[:-1] == own] + loose


def _sharding(variable: Any) -> Any:
    """Other modules may use the same names. An optimiser's variables inherit this metadata."""
    return isinstance(variable, nnx.Variable) and variable.get_metadata("out_sharding", None)


def _own_path(layers: set[Path], holder: Any, layer: nnx.Module, model: nnx.Module | None) -> Path:
    listed = sorted(layers, key=str)
    if model is None:
        leaves_none_out = getattr(holder, "wrt", None) is nnx.Param
        if layers <= {()} or (len(layers) == 1 and leaves_none_out):
            return next(iter(layers), ())
        raise ValueError(
            f"The optimiser holds experts at {listed}, and cannot tell which are this layer's. "
            "Pass the module that it was made for as `model`."
        )
    modules = {tuple(path): module for path, module in nnx.iter_modules(model)}
    if not layers <= modules.keys():
        raise ValueError(
            f"The optimiser holds experts at {listed}, but `model` has none there. Pass the module "
            "that it was made for."
        )
    if not (own := [path for path, module in modules.items() if module is layer]):
        raise ValueError("`model` does not hold this layer. Pass what the optimiser was made for.")
    return own[0]
