"""Runs code on a mesh whose axes have any types, and some of which may hold a pipeline's stages."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ep._core.jax_compat import stage_axes


def mesh_context(mesh: Mesh) -> AbstractContextManager[Any]:
    """So the caller need have no mesh in context."""
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def with_auto_axes(function: Callable[..., Any], mesh: Mesh, out_specs: Any) -> Callable[..., Any]:
    """The compiler reshapes and pads what the rules of explicit sharding would refuse to."""
    stages = stage_axes().explicit
    if not (explicit := tuple(axis for axis in mesh.explicit_axes if axis not in stages)):
        return function
    typed = jax.tree.map(lambda spec: restrict(spec, explicit), out_specs)
    return jax.sharding.auto_axes(function, axes=explicit, out_sharding=typed)


def pinned(value: Any, mesh: Mesh, spec: P) -> jax.Array:
    """Lays it out on the mesh's devices. A program then names them, though no input may."""
    with mesh_context(mesh):
        return jax.jit(_same, out_shardings=NamedSharding(mesh, spec))(value)


def _same(value: Any) -> Any:
    return value


def restrict(spec: Iterable[Any], axes: Iterable[Hashable], otherwise: Any = None) -> P:
    """Keeps only `axes` in a spec. An entry that is left with none becomes `otherwise`."""
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return P(*(tuple(axis for axis in entry if axis in axes) or otherwise for entry in entries))
