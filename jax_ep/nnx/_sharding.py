"""Sharding that Flax, Orbax and optimisers can see."""

import dataclasses
from typing import Any

import jax
from flax import nnx
from flax.core.spmd import get_logical_axis_rules
from jax import lax
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from jax_ep._core.config import Config
from jax_ep.moe._mesh import restrict


def mesh_axes(names: Any, config: Config) -> tuple[Any, ...]:
    """Looks logical names up in Flax's rules. A rule's axes that hold the experts are left out."""
    rules = dict(get_logical_axis_rules())

    def on_mesh(name: Any) -> list[Any]:
        if name not in rules:
            return [name]
        return [axis for axis in _as_tuple(rules[name]) if axis not in config.axis_name]

    return tuple(axis for name in _as_tuple(names) for axis in on_mesh(name))


def _as_tuple(names: Any) -> tuple[Any, ...]:
    return () if names is None else tuple(names) if isinstance(names, tuple | list) else (names,)


def sharded(kind: type[nnx.Variable], value: jax.Array, spec: P, mesh: Mesh) -> nnx.Variable:
    if not spec:
        return kind(value)
    hook = _KeepSharded(mesh.abstract_mesh)
    names = (*spec, *[None] * (value.ndim - len(spec)))
    return kind(value, out_sharding=names, eager_sharding=False, on_create_value=hook)


@dataclasses.dataclass(frozen=True)
class _KeepSharded:
    """A hook that an optimiser's state inherits. Under `jit`, XLA would replicate its zeros.

    Flax's eager sharding does this too, but only with a mesh in context whose axes have one type,
    and it refuses state of another rank, such as Adafactor's.
    """

    # Not compared, so that the states of layers on different meshes are trees of one structure.
    mesh: AbstractMesh = dataclasses.field(compare=False)

    def __call__(self, variable: nnx.Variable, value: Any) -> Any:
        spec = variable.get_metadata("out_sharding")
        if not isinstance(value, jax.core.Tracer) or value.ndim != len(spec):
            return value
        current = jax.sharding.get_abstract_mesh()
        # The model's mesh, which is in context, may not be the one that the experts lie on.
        mesh = current if set(current.axis_names) >= set(self.mesh.axis_names) else self.mesh
        return _shard(value, spec, mesh)

    def __bool__(self) -> bool:
        """Or Flax tells users to replace the hook by a subclass, which no state would inherit."""
        return False


def _shard(value: jax.Array, spec: tuple[Any, ...], mesh: AbstractMesh) -> jax.Array:
    with jax.sharding.use_abstract_mesh(mesh):
        if any(typed := restrict(spec, mesh.explicit_axes)):
            value = jax.sharding.reshard(value, typed)
        if any(restrict(spec, mesh.auto_axes)):
            free = restrict(spec, mesh.auto_axes, P.UNCONSTRAINED)
            value = lax.with_sharding_constraint(value, free)
    return value
