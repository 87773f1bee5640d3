"""Takes a training checkpoint that has placements to layers that have none."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from jax_ep._experts.weights import Experts
from jax_ep._ops.group import Group, config_of
from jax_ep.balance._slots import check_placement_dtype
from jax_ep.moe._given import first_slots, on_host
from jax_ep.moe._layout import PLACEMENT, SCALES
from jax_ep.moe._placement import check_experts

Tree = TypeVar("Tree")
Path = tuple[str, ...]
_NAMES = {PLACEMENT, *Experts._fields, "gate_up" + SCALES, "down" + SCALES}


def slots_to_experts(tree: Tree, state: Any, group: Group) -> Tree:
    """Returns the tree with expert `e` at index `e`, and with no `flat_placement`.

    It runs outside `jit`, through the host. Every array keeps its dtype and its sharding.

    Args:
        tree: Any pytree that holds trees like `params`, such as a whole checkpoint with its
            optimiser's state and its averages. The layers may be stacked.
        state: The layer's. For a model, a pytree that has each layer's `state` at the path at
            which the parameters have its `params`, as `nnx.state(model)` does.
        group: The one to train with. Its experts beyond the model's get zeros.
    """
    count = config_of(group, "slots_to_experts").num_experts
    placements = {
        path: _as_placement(leaf, count) for path, name, leaf in _leaves(state) if name == PLACEMENT
    }
    results, sizes = [], dict.fromkeys(placements, 0)
    for path, name, leaf in _leaves(tree):
        # An optimiser's state holds trees like the parameters, so its paths end as theirs do.
        layers = [each for each in placements if name and path[len(path) - len(each) :] == each]
        if (layer := max(layers, key=len, default=None)) is not None:
            label = "/".join((*path, name))
            if name == PLACEMENT:
                _check_same(label, leaf, placements[layer])
            elif np.size(leaf) > 1:  # A lone number is about all experts, or is a placeholder.
                sizes[layer] = max(sizes[layer], np.size(leaf))
                leaf = _by_expert(label, leaf, placements[layer], count)
        results.append(leaf)
    _check_found(tree, sizes)
    return _without_placements(jax.tree.unflatten(jax.tree.structure(tree), results))


def _leaves(tree: Any) -> list[tuple[Path, str, Any]]:
    """Each with its parent's path and its name, or "". Flax's boxes add keys after the name."""
    found = []
    for keys, leaf in jax.tree.leaves_with_path(tree):
        path = tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
        at = max((number for number, key in enumerate(path) if key in _NAMES), default=None)
        found.append((path, "", leaf) if at is None else (path[:at], path[at], leaf))
    return found


def _as_placement(value: Any, count: int) -> np.ndarray:
    check_placement_dtype(PLACEMENT, placement := on_host(value))
    if (experts := int(placement.max()) + 1) > count:
        raise ValueError(
            f"`{PLACEMENT}` holds {experts} experts, but the group has `num_experts={count}`. Make "
            "it with the model's number, rounded up to a multiple of the ranks."
        )
    for each in placement.reshape(-1, placement.shape[-1]):
        check_experts(PLACEMENT, each, experts)
    return placement


def _by_expert(label: str, leaf: Any, placement: np.ndarray, count: int) -> Any:
    if (by_slot := on_host(leaf)).shape[: placement.ndim] != placement.shape:
        raise ValueError(
            f"`{label}` has shape {by_slot.shape}, but must begin with the {placement.shape} slots "
            "of its placement. Leave it out, and start that part of the optimiser afresh."
        )
    stack, experts = placement.shape[:-1], int(placement.max()) + 1
    result = np.zeros((*stack, count, *by_slot.shape[placement.ndim :]), by_slot.dtype)
    for layer in np.ndindex(stack):
        result[layer][:experts] = by_slot[layer][first_slots(placement[layer], experts)]
    if not isinstance(leaf, jax.Array):
        return result
    if not leaf.committed:
        return jax.device_put(result)
    return jax.make_array_from_callback(result.shape, leaf.sharding, result.__getitem__)


def _check_same(label: str, leaf: Any, placement: np.ndarray) -> None:
    if not np.array_equal(on_host(leaf), placement):
        raise ValueError(
            f"`{label}` is {on_host(leaf).tolist()}, but `state` gives that layer "
            f"{placement.tolist()}. Pass the states of all layers, nested as their parameters are."
        )


def _check_found(tree: Any, sizes: dict[Path, int]) -> None:
    """`sizes` has the size of each layer's largest array."""
    if not sizes or not all(sizes.values()):
        raise ValueError(
            f"`state` has a `{PLACEMENT}` at the paths {list(sizes)}, but `tree` has experts at "
            f"{[path for path in sizes if sizes[path]]}. Pass the whole checkpoint, and its "
            "layers' states nested as their parameters are."
        )
    for path, _, leaf in _leaves(tree):
        if np.ndim(leaf) == 1 and np.size(leaf) > min(sizes.values()):
            raise ValueError(
                f"`{'/'.join(path)}` has shape {np.shape(leaf)}, so it may hold experts under no "
                "name, as the state of `optax.flatten` does. Unflatten it, or leave it out."
            )


def _without_placements(tree: Any) -> Any:
    def is_placed(node: Any) -> bool:
        return isinstance(node, Mapping) and PLACEMENT in node

    def drop(node: Any) -> Any:
        if not is_placed(node):
            return node
        return type(node)({k: _without_placements(v) for k, v in node.items() if k != PLACEMENT})

    return jax.tree.map(drop, tree, is_leaf=is_placed)
