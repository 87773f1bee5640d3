"""Keeps the programs that calls outside `jit` compile, for as long as their groups are open."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jax_ep._core.jax_compat import is_being_staged
from jax_ep._ops.group import Group
from jax_ep.moe._options import Options

Program = Callable[..., Any]
_MOST_PROGRAMS = 64  # For each group.


def jit_once(function: Program, key: Hashable, *groups: Group) -> Program:
    """`jax.jit(function)`, or that of an earlier function with the same key.

    The first group holds it, and closing any of them drops it. A static argument of `jit` would
    keep the groups alive.
    """
    programs = groups[0]._programs
    if any(group._closed for group in groups):
        return jax.jit(function)
    if key not in programs:
        if len(programs) == _MOST_PROGRAMS:
            del programs[next(iter(programs))]
        programs[key] = jax.jit(function)
        for group in groups:
            group._on_close.callback(programs.clear)
    return programs[key]


def run_compiled(function: Program, layer: Options, group: Group, *arguments: Any) -> Any:
    """Returns `function(layer, group, *arguments)`, which outside `jit` is compiled only once.

    An option may be a module with arrays of its own, such as a learnt router. Those arrays are
    arguments of the program, so that it sees their changes.
    """
    if is_being_staged():
        return function(layer, group, *arguments)
    options = {field.name: getattr(layer, field.name) for field in dataclasses.fields(Options)}
    leaves, structure = jax.tree.flatten(options)
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}
    static = tuple(None if i in arrays else x for i, x in enumerate(leaves))

    def run(arrays: dict[int, Any], *arguments: Any) -> Any:
        options = jax.tree.unflatten(structure, [arrays.get(i, x) for i, x in enumerate(static)])
        return function(Options(**options), group, *arguments)

    if not _is_hashable(key := (function, group, structure, static)):
        return jax.jit(functools.partial(function, layer, group))(*arguments)
    return jit_once(run, key, layer.group, group)(arrays, *arguments)


def _is_hashable(key: Any) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True
