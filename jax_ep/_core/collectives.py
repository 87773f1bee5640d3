"""JAX's collectives, which refuse a mesh axis that its types leave out."""

from collections.abc import Hashable
from typing import Any

import jax
from jax import lax

from jax_ep._core.jax_compat import typed_axes

Axes = tuple[Hashable, ...]


def all_gather(x: jax.Array, axes: Axes, *, axis: int = 0, to: str = "varying") -> jax.Array:
    axes = typed_axes(axes)
    return lax.all_gather(x, axes, axis=axis, tiled=True, to=to) if axes else x


def all_to_all(x: jax.Array, axes: Axes) -> jax.Array:
    axes = typed_axes(axes)
    return lax.all_to_all(x, axes, 0, 0, tiled=True) if axes else x


def psum(tree: Any, axes: Axes) -> Any:
    axes = typed_axes(axes)
    return lax.psum(tree, axes) if axes else tree


def pmax(x: jax.Array, axes: Axes) -> jax.Array:
    axes = typed_axes(axes)
    return lax.pmax(x, axes) if axes else x
