"""The five operations as JAX primitives: their types, derivatives, transposes and batching.

`dispatch` and `combine` transpose into each other, as do `dispatch_weights` and `collect_weights`.
Except in `plan`, the operands are the plan's routes followed by the data. None has an effect.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ep._backends import Backend, Routes
from jax_ep._config import Sizes, describe_mesh
from jax_ep._jax_compat import aval_like, lowering_mesh, vary_together
from jax_ep._topology import copies

SUMMABLE = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16), jnp.dtype(jnp.float32))


@dataclasses.dataclass(frozen=True)
class Call:
    """The parameter that every primitive has."""

    backend: Backend
    sizes: Sizes

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The routes and the data."""
        count = len(self.backend.route_shapes(self.sizes))
        return operands[:count], operands[count:]

    def bind(self, primitive: Primitive, *operands: Any, **options: Any) -> Any:
        # Results vary as the operands do. Typed as replicated, they would get a hidden psum.
        operands = tuple(vary_together(operands, self.backend.config.axis_name))
        return primitive.bind(*operands, call=self, **options)

    def __repr__(self) -> str:
        return f"{type(self.backend).__name__}{dataclasses.astuple(self.sizes)}"


def plan(call: Call, expert_ids: jax.Array) -> list[jax.Array]:
    return call.bind(_plan_p, expert_ids)


def dispatch(call: Call, routes: Routes, arrays: Sequence[Any], zero_tail: bool) -> list[jax.Array]:
    return call.bind(_dispatch_p, *routes, *arrays, zero_tail=zero_tail) if arrays else []


def combine(call: Call, routes: Routes, *data: jax.Array) -> jax.Array:
    """`data` is rows alone, or any number of (rows, weights) whose results are added.

    With both terms of a derivative in one primitive, its transpose dispatches the cotangent once.
    """
    return call.bind(_combine_p, *routes, *data)[0]


def dispatch_weights(call: Call, routes: Routes, weights: jax.Array) -> jax.Array:
    return call.bind(_dispatch_weights_p, *routes, weights)[0]


def collect_weights(call: Call, routes: Routes, values: jax.Array) -> jax.Array:
    return call.bind(_collect_weights_p, *routes, values)[0]


# Lowering, and with it the types of the results.


def _primitive(name: str, run: Callable[..., Any], results: Callable[..., Any]) -> Primitive:
    primitive = Primitive(f"jax_ep_{name}")
    primitive.multiple_results = True

    @primitive.def_abstract_eval
    def _(*avals: Any, call: Call, **options: Any) -> list[Any]:
        return [aval_like(avals[0], shape, dtype) for shape, dtype in results(call, avals)]

    def lower(context: Any, *operands: Any, call: Call, **options: Any) -> Any:
        _check_devices(context, call)
        return mlir.lower_fun(functools.partial(run, call, **options))(context, *operands)

    mlir.register_lowering(primitive, lower)
    batching.primitive_batchers[primitive] = functools.partial(_batch_one_by_one, primitive)
    return primitive


def _check_devices(context: Any, call: Call) -> None:
    """The kernels know a rank by its device, so another order of devices would misplace rows."""
    config, mesh = call.backend.config, lowering_mesh(context)
    if mesh is None or mesh == config.mesh:
        return
    ours, theirs = ({*map(tuple, copies(m, config.axis_name))} for m in (config.mesh, mesh))
    if ours != theirs:
        raise ValueError(
            f"The group was made on the mesh {describe_mesh(config.mesh)}, but is used on "
            f"{describe_mesh(mesh)}. Give `jax.shard_map` the group's mesh."
        )


def _plan_results(call: Call, avals: Sequence[Any]) -> list[Any]:
    shapes = [*[(call.sizes.num_local_experts,)] * 3, *call.backend.route_shapes(call.sizes)]
    return [(shape, jnp.int32) for shape in shapes]


def _run_dispatch(call: Call, *operands: jax.Array, zero_tail: bool) -> list[jax.Array]:
    routes, arrays = call.split(operands)
    sent = [_to_bytes(x) for x in arrays if x.size]  # XLA can crash on empty operands.
    rows = iter(call.backend.dispatch(call.sizes, routes, sent, zero_tail) if sent else ())
    return [
        _from_bytes(next(rows), x.dtype) if x.size else _empty(call.sizes.num_rows, x)
        for x in arrays
    ]


def _empty(length: int, like: jax.Array) -> jax.Array:
    return like.reshape(length, *like.shape[1:])


def _to_bytes(x: jax.Array) -> jax.Array:
    """XLA packs elements narrower than a byte across rows, so each gets a byte for the trip."""
    if x.dtype == bool or (bits := jax.dtypes.itemsize_bits(x.dtype)) >= 8:
        return x
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}")).astype(jnp.uint8)


def _from_bytes(x: jax.Array, dtype: Any) -> jax.Array:
    if x.dtype == dtype:
        return x
    return lax.bitcast_convert_type(x.astype(f"uint{jax.dtypes.itemsize_bits(dtype)}"), dtype)


def _terms(data: Sequence[Any]) -> list[tuple[Any, Any]]:
    return [(data[0], None)] if len(data) == 1 else list(zip(data[::2], data[1::2], strict=True))


def _run_combine(call: Call, *operands: jax.Array) -> list[jax.Array]:
    routes, data = call.split(operands)
    if data[0].size == 0:
        return [_empty(call.sizes.num_tokens, data[0])]
    sums = (call.backend.combine(call.sizes, routes, *term) for term in _terms(data))
    return [functools.reduce(operator.add, sums)]


def _batch_one_by_one(
    primitive: Primitive, operands: Sequence[Any], axes: Sequence[int | None], **params: Any
) -> tuple[list[jax.Array], list[int]]:
    mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    results = lax.map(
        lambda one: primitive.bind(*(one.get(i, x) for i, x in enumerate(operands)), **params),
        mapped,
    )
    return results, [0] * len(results)


_plan_p = _primitive("plan", lambda call, ids: call.backend.plan(call.sizes, ids), _plan_results)
_dispatch_p = _primitive(
    "dispatch",
    _run_dispatch,
    lambda call, avals: [
        ((call.sizes.num_rows, *x.shape[1:]), x.dtype) for x in call.split(avals)[1]
    ],
)
_combine_p = _primitive(
    "combine",
    _run_combine,
    lambda call, avals: [
        ((call.sizes.num_tokens, *x.shape[1:]), x.dtype) for x in call.split(avals)[1][:1]
    ],
)
_dispatch_weights_p = _primitive(
    "dispatch_weights",
    lambda call, *xs: [call.backend.dispatch_weights(call.sizes, xs[:-1], xs[-1])],
    lambda call, _: [((call.sizes.num_rows,), jnp.float32)],
)
_collect_weights_p = _primitive(
    "collect_weights",
    lambda call, *xs: [call.backend.collect_weights(call.sizes, xs[:-1], xs[-1])],
    lambda call, _: [((call.sizes.num_tokens, call.backend.config.top_k), jnp.float32)],
)


# Batching. Under one plan, a batch is only a wider row.


def _batch_dispatch(
    operands: Sequence[Any], axes: Sequence[Any], *, call: Call, **options: Any
) -> Any:
    (routes, arrays), (route_axes, array_axes) = call.split(operands), call.split(axes)
    if any(axis is not None for axis in route_axes):
        return _batch_one_by_one(_dispatch_p, operands, axes, call=call, **options)
    wide = [
        x if a is None else jnp.moveaxis(x, a, 1) for x, a in zip(arrays, array_axes, strict=True)
    ]
    return dispatch(call, routes, wide, **options), [None if a is None else 1 for a in array_axes]


def _batch_combine(operands: Sequence[Any], axes: Sequence[Any], *, call: Call) -> Any:
    (routes, data), (route_axes, data_axes) = call.split(operands), call.split(axes)
    if None in data_axes[::2] or any(a is not None for a in (*route_axes, *data_axes[1::2])):
        return _batch_one_by_one(_combine_p, operands, axes, call=call)
    wide = [x if a is None else jnp.moveaxis(x, a, 1) for x, a in zip(data, data_axes, strict=True)]
    return [combine(call, routes, *wide)], [1]


batching.primitive_batchers[_dispatch_p] = _batch_dispatch
batching.primitive_batchers[_combine_p] = _batch_combine


# Derivatives.


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def _zero_like(x: jax.Array) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _dispatch_jvp(primals: Any, tangents: Any, *, call: Call, zero_tail: bool) -> Any:
    (routes, arrays), (_, dots) = call.split(primals), call.split(tangents)
    rows = dispatch(call, routes, arrays, zero_tail)
    moved = iter(dispatch(call, routes, [dot for dot in dots if not _is_zero(dot)], zero_tail))
    return rows, [
        _zero_like(y) if _is_zero(dot) else next(moved) for y, dot in zip(rows, dots, strict=True)
    ]


def _dispatch_transpose(cotangents: Any, *operands: Any, call: Call, zero_tail: bool) -> list[Any]:
    routes, arrays = call.split(operands)

    def add_up(x: Any, rows: Any) -> jax.Array | None:
        if _is_zero(rows) or not ad.is_undefined_primal(x):
            return None
        if rows.dtype in SUMMABLE:
            return combine(call, routes, rows)
        if rows.dtype.itemsize == 1:
            return combine(call, routes, rows.astype(jnp.bfloat16)).astype(rows.dtype)
        raise TypeError(
            f"The gradient of `dispatch` is summed in float32, which cannot hold {rows.dtype}. "
            "Dispatch bfloat16, float16 or float32, or wrap the array in `lax.stop_gradient`."
        )

    return [*[None] * len(routes), *map(add_up, arrays, cotangents)]


def _combine_jvp(primals: Any, tangents: Any, *, call: Call) -> Any:
    (routes, data), (_, dots) = call.split(primals), call.split(tangents)
    terms = []
    for (rows, weights), (rows_dot, weights_dot) in zip(_terms(data), _terms(dots), strict=True):
        if not _is_zero(rows_dot):
            terms += [rows_dot] if weights is None else [rows_dot, weights]
        if weights is not None and not _is_zero(weights_dot):
            terms += [rows, weights_dot]
    y = combine(call, routes, *data)
    return [y], [combine(call, routes, *terms) if terms else _zero_like(y)]


def _combine_transpose(cotangents: Any, *operands: Any, call: Call) -> list[Any]:
    routes, data = call.split(operands)
    if _is_zero(cotangents[0]):
        return [None] * len(operands)
    (spread,) = dispatch(call, routes, cotangents, zero_tail=True)
    if len(data) == 1:
        return [*[None] * len(routes), spread]

    # A weight's gradient is a dot product taken where its row lies, so no [T, K, H] array exists.
    wide, columns = spread.astype(jnp.float32), tuple(range(1, spread.ndim))
    results: list[Any] = [None] * len(routes)
    for rows, weights in _terms(data):
        if ad.is_undefined_primal(rows):
            factors = jnp.expand_dims(dispatch_weights(call, routes, weights), columns)
            results += [(wide * factors).astype(spread.dtype), None]
        elif ad.is_undefined_primal(weights):
            dots = (wide * rows.astype(jnp.float32)).sum(columns)
            results += [None, collect_weights(call, routes, dots)]
        else:
            results += [None, None]
    return results


def _make_linear(primitive: Primitive, transpose: Primitive) -> None:
    """For a primitive that is linear in its last operand."""

    def jvp(primals: Any, tangents: Any, *, call: Call) -> Any:
        (y,), dot = call.bind(primitive, *primals), tangents[-1]
        return [y], [_zero_like(y)] if _is_zero(dot) else call.bind(primitive, *primals[:-1], dot)

    def transposed(cotangents: Any, *operands: Any, call: Call) -> list[Any]:
        routes, (cotangent,) = operands[:-1], cotangents
        result = [None] if _is_zero(cotangent) else call.bind(transpose, *routes, cotangent)
        return [*[None] * len(routes), *result]

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transposed


ad.primitive_jvps[_dispatch_p] = _dispatch_jvp
ad.primitive_transposes[_dispatch_p] = _dispatch_transpose
ad.primitive_jvps[_combine_p] = _combine_jvp
ad.primitive_transposes[_combine_p] = _combine_transpose
_make_linear(_dispatch_weights_p, _collect_weights_p)
_make_linear(_collect_weights_p, _dispatch_weights_p)
