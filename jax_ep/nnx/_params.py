"""Parameters whose sharding Flax, Orbax and optimisers can see."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike


def make_param(
    key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike, mesh: Mesh, axes: tuple[Hashable, ...]
) -> nnx.Param:
    """LeCun-normal matrices in the last two axes. The first is split over the mesh's `axes`."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        value = _initializer(shape, jnp.dtype(dtype), mesh, axes)(key)
    if not axes:
        return nnx.Param(value)
    spec = (axes if len(axes) > 1 else axes[0], *[None] * (len(shape) - 1))
    hook = _KeepSharded(mesh.abstract_mesh)
    return nnx.Param(value, out_sharding=spec, eager_sharding=False, on_create_value=hook)


@functools.cache
def _initializer(shape: tuple[int, ...], dtype: Any, mesh: Mesh, axes: tuple[Hashable, ...]) -> Any:
    """No device ever holds more than its own experts."""
    lecun = jax.nn.initializers.lecun_normal(batch_axis=tuple(range(len(shape) - 2)))
    typed = P(tuple(axis for axis in axes if axis in mesh.explicit_axes))

    def draw(key: jax.Array) -> jax.Array:
        # A draw in half precision has a skewed mean, and few distinct values.
        wide = dtype if dtype.itemsize > 4 else jnp.float32
        return lecun(key, shape, wide, typed if mesh.explicit_axes else None).astype(dtype)

    return jax.jit(draw, out_shardings=NamedSharding(mesh, P(axes)))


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
        mesh = self.mesh if current.empty else current
        return _shard(value, spec, mesh)

    def __bool__(self) -> bool:
        """Or Flax tells users to replace the hook by a subclass, which no state would inherit."""
        return False


def _shard(value: jax.Array, spec: tuple[Any, ...], mesh: AbstractMesh) -> jax.Array:
    entries = [entry if isinstance(entry, tuple) else (entry,) for entry in spec]

    def over(axes: tuple[Hashable, ...], otherwise: Any) -> P:
        return P(*(tuple(a for a in entry if a in axes) or otherwise for entry in entries))

    with jax.sharding.use_abstract_mesh(mesh):
        if any(typed := over(mesh.explicit_axes, None)):
            value = jax.sharding.reshard(value, typed)
        if any(over(mesh.auto_axes, None)):
            value = lax.with_sharding_constraint(value, over(mesh.auto_axes, P.UNCONSTRAINED))
    return value
