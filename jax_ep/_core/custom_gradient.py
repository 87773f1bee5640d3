"""A gradient rule that knows which inputs are differentiated.

`custom_vjp` can tell its rule as much, but a traced call remembers only the last structure of
residuals. So a jitted layer that is differentiated in two ways would mix them up. Here, each
derivative carries its own pull-back.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree import unflatten

from jax_ep._core.jax_compat import stage_axes, varying_axes
from jax_ep._core.vmap import batch_together, vmap_over_stages

Results = TypeVar("Results")
Inputs = dict[int, Any]  # Some of the inputs, by their indices.
_Transpose = Callable[[Sequence[Any], Sequence[Any]], list[Any]]


def with_gradient(
    function: Callable[[list[Any]], Results],
    rule: Callable[[Inputs, Inputs], tuple[Results, Any]],
    inputs: Sequence[Any],
) -> Results:
    """`function(inputs)`, which has reverse mode only. Neither function closes over a tracer.

    `rule(moving, fixed)` returns what `vjp_in` would. The `moving` inputs are differentiated.
    """
    stages = stage_axes()

    def derivative(primals: Any, tangents: Any) -> Any:
        tangents = {i: x for i, x in enumerate(tangents) if _is_moving(x)}
        fixed = {i: x for i, x in enumerate(primals) if i not in tangents}
        with stages.restored():
            results, pull_back = rule({i: primals[i] for i in tangents}, fixed)
            results = batch_together(results, primals)
            (saved, saved_tree), (leaves, tree) = map(jax.tree.flatten, (pull_back, results))
            types = _tangent_types(leaves)

            def transpose(saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
                pairs = zip(cotangents, types, strict=True)
                d_results = unflatten(tree, [ad.Zero(t) if dy is None else dy for dy, t in pairs])
                with stages.restored():
                    return jax.tree.leaves(unflatten(saved_tree, saved)(d_results))

            return results, unflatten(tree, _bind(transpose, saved, [*tangents.values()], types))

    run = jax.custom_jvp(lambda *inputs: batch_together(function([*inputs]), inputs))
    run.defjvp(derivative, symbolic_zeros=True)
    return jax.jit(run, inline=True)(*inputs)  # Outside `jit`, `shard_map` has no symbolic zeros.


def _is_moving(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def vjp_in(function: Callable[[list[Any]], Any], moving: Inputs, fixed: Inputs) -> Any:
    """The results, and the pytree that pulls their cotangents back to the `moving` inputs."""
    return jax.vjp(lambda moving: function(merge(moving, fixed)), moving)


def merge(moving: Inputs, fixed: Inputs) -> list[Any]:
    inputs = moving | fixed
    return [inputs[i] for i in range(len(inputs))]


# The results' tangents. It is linear in the inputs' tangents, and only its transpose can run.
_tangents_p = Primitive("jax_ep_tangents")
_tangents_p.multiple_results = True


def _tangent_types(results: list[Any]) -> tuple[Any, ...]:
    return tuple(jax.typeof(x).to_tangent_aval() for x in results)


def _bind(transpose: _Transpose, saved: list[Any], tangents: list[Any], types: Any) -> Any:
    params = {"num_saved": len(saved), "types": types, "seen": varying_axes((saved, tangents))}
    return _tangents_p.bind(*saved, *tangents, transpose=transpose, **params)


def _transpose(cotangents: Any, *operands: Any, transpose: Any, num_saved: int, **_: Any) -> Any:
    """An unused result gets None. A cotangent of zeros could turn to NaN on its way back."""
    cotangents = [None if isinstance(each, ad.Zero) else each for each in cotangents]
    if all(each is None for each in cotangents):
        return [None] * len(operands)
    gradients = transpose(operands[:num_saved], cotangents)
    pairs = zip(operands, [None] * num_saved + gradients, strict=True)
    return [gradient if ad.is_undefined_primal(x) else None for x, gradient in pairs]


def _batch(batch: Any, operands: Any, axes: Any, **params: Any) -> Any:
    """Tangents that the batch shares are broadcast, so JAX will add their gradients up.

    Even with nothing batched, the transpose may hold a collective over the batch's name.
    """
    count, axis = params["num_saved"], 0 if any(each is not None for each in axes) else None
    vmap = functools.partial(
        vmap_over_stages,
        hidden=varying_axes(operands) - params["seen"],
        out_axes=axis,
        axis_name=batch.name,
        axis_size=batch.size,
    )
    tangents, like = vmap(
        lambda *each: ([*each[count:]], list(map(ad.zeros_like_aval, params["types"]))), tuple(axes)
    )(*operands)
    transpose = vmap(params["transpose"], (tuple(axes[:count]), axis))
    return _bind(transpose, [*operands[:count]], tangents, _tangent_types(like)), [axis] * len(like)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "jax_ep's layers have reverse mode only. For `jvp` or second derivatives, write the layer "
        "with `plan`, `dispatch` and `combine`."
    )


_tangents_p.def_abstract_eval(lambda *_, types, **__: types)
_tangents_p.def_impl(_refuse)
mlir.register_lowering(_tangents_p, _refuse)
ad.primitive_transposes[_tangents_p] = _transpose
batching.fancy_primitive_batchers[_tangents_p] = _batch
