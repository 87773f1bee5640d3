"""Parameters whose sharding Flax, Orbax and optimisers can see."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding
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
    return nnx.Param(value, out_sharding=spec, eager_sharding=False, on_create_value=_KeepSharded())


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

    def __call__(self, variable: nnx.Variable, value: Any) -> Any:
        spec = variable.get_metadata("out_sharding")
        if not isinstance(value, jax.core.Tracer) or value.ndim != len(spec):
            return value
        mesh = jax.typeof(value).sharding.mesh

        def is_auto(entry: Any) -> bool:
            return set(entry if isinstance(entry, tuple) else [entry]) <= set(mesh.auto_axes)

        if not any(map(is_auto, spec)):  # Explicit axes are part of the value's type.
            return value
        wanted = P(*(entry if is_auto(entry) else P.UNCONSTRAINED for entry in spec))
        return lax.with_sharding_constraint(value, NamedSharding(mesh, wanted))

    def __bool__(self) -> bool:
        """Or Flax tells users to replace the hook by a subclass, which no state would inherit."""
        return False
