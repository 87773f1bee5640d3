"""Runs code on a mesh whose axes have any types, and some of which may hold a pipeline's stages."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ep._core.jax_compat import mesh_context, stage_axes


def with_auto_axes(function: Callable[..., Any], mesh: Mesh, out_specs: Any) -> Callable[..., Any]:
    """The compiler reshapes and pads what the rules of explicit sharding would refuse to."""
    stages = stage_axes().explicit
    if not (explicit := tuple(axis for axis in mesh.explicit_axes if axis not in stages)):
        return function
    typed = jax.tree.map(lambda spec: restrict(spec, explicit), out_specs)
    return jax.sharding.auto_axes(function, axes=explicit, out_sharding=typed)


def shard_map_on(mesh: Mesh, function: Callable[..., Any], **specs: Any) -> Callable[..., Any]:
    """A `shard_map` on the mesh's devices, whose axes have the types in context when it is called.

    Given no devices, JAX would number the ranks by the mesh of `set_mesh`, which may be another.
    """

    def mapped(*arguments: Any) -> Any:
        typed = Mesh(mesh.devices, mesh.axis_names, jax.sharding.get_abstract_mesh().axis_types)
        return jax.shard_map(function, mesh=typed, **specs)(*arguments)

    return mapped


def mesh_of(value: Any) -> AbstractMesh:
    """The mesh in an array's type. It is empty for an array that lies on none."""
    return jax.typeof(value).sharding.mesh


def is_elsewhere(value: Any, mesh: Mesh) -> bool:
    return not mesh_of(value).empty and mesh_of(value) != mesh.abstract_mesh


def between_meshes(
    function: Callable[..., Any], mesh: Mesh, home: AbstractMesh, out_specs: Any
) -> Callable[..., Any]:
    """Runs on `mesh`, for arguments on any mesh of its devices, and gives the results on `home`.

    The arrays cross over with all axes Auto, so that the compiler moves only what must move.
    """
    if stages := tuple(stage_axes().explicit):
        raise ValueError(
            f"A `vmap` round the layer lies on the Explicit axes {stages} of {home}, but the group "
            f"lies on {mesh.abstract_mesh}. Make the group on the mesh that holds the stages."
        )
    auto = mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
    typed = jax.tree.map(lambda s: NamedSharding(home, restrict(s, home.explicit_axes)), out_specs)

    def run(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(auto):
            results = function(*jax.sharding.reshard(arguments, NamedSharding(auto, P())))
        with jax.sharding.use_abstract_mesh(home):
            return jax.sharding.reshard(results, typed)

    return run


def name_finest_mesh(value: jax.Array, mesh: Mesh) -> jax.Array:
    """Replicates it on Auto axes of prime sizes, of which each of the mesh's axes is a product.

    The compiler restates all of a program's meshes on that with the most axes, and leaves a result
    whole along any axis that has become part of another.
    """
    sizes = [factor for size in mesh.axis_sizes for factor in _prime_factors(size)]
    names = tuple(f"factor_{number}" for number in range(len(sizes)))
    finest = Mesh(mesh.devices.reshape(sizes), names).abstract_mesh
    with jax.sharding.use_abstract_mesh(finest):
        value = jax.sharding.reshard(value, NamedSharding(finest, P()))
        value = jax.lax.with_sharding_constraint(value, P())
    return jax.sharding.reshard(value, P())


def _prime_factors(number: int) -> list[int]:
    least = next((each for each in range(2, number) if number % each == 0), number)
    return [least, *_prime_factors(number // least)] if least < number else [number]


def pinned(value: Any, mesh: Mesh, spec: P) -> jax.Array:
    """Lays it out on the mesh's devices. A program then names them, even if no input does."""
    with mesh_context(mesh):
        if is_elsewhere(value, mesh) and isinstance(value, jax.core.Tracer):
            value = jax.sharding.reshard(value, NamedSharding(mesh.abstract_mesh, P()))
        return jax.jit(_same, out_shardings=NamedSharding(mesh, spec))(value)


def _same(value: Any) -> Any:
    return value


def restrict(spec: Iterable[Any], axes: Iterable[Hashable], otherwise: Any = None) -> P:
    """Keeps only `axes` in a spec. An entry that is left with none becomes `otherwise`."""
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return P(*(tuple(axis for axis in entry if axis in axes) or otherwise for entry in entries))
