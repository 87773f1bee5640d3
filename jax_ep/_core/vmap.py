"""`vmap` inside `shard_map`, where the batch may lie on mesh axes, as a pipeline's stages do.

With `spmd_axis_name` those axes are manual. A device sees its own stages, and their types vary over
the axes, which `vmap` hides from the code under it. On an Explicit mesh the axes stay explicit, and
a device sees all stages as one sharded array.
"""

import functools
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.sharding import PartitionSpec as P

from jax_ep._core.jax_compat import checks_varying_axes, vary_together, varying_axes

Function = TypeVar("Function", bound=Callable[..., Any])


def explicit_stages(batch: jax.Array) -> Any:
    """The explicit mesh axes on which the leading axis lies, or None."""
    return jax.typeof(batch).sharding.spec[0]


def batch_by_looping(
    one: Callable[..., Any],
    stacked: Callable[..., Any],
    operands: Sequence[Any],
    axes: Sequence[int | None],
) -> Any:
    """A primitive's batching rule, whose results have the batch as their leading axis.

    `one` binds it for one element. A batch on explicit axes goes to `stacked`, which binds it with
    one more leading axis on every operand, to be looped over when it is lowered.
    """
    is_batched = [axis is not None for axis in axes]
    operands = [jnp.moveaxis(x, a, 0) if a else x for x, a in zip(operands, axes, strict=True)]
    batch = operands[is_batched.index(True)]
    if (stages := explicit_stages(batch)) is None:
        return map_own_stages(one, operands, is_batched)

    def for_each_stage(x: jax.Array) -> jax.Array:
        spec = P(stages, *jax.typeof(x).sharding.spec)
        return lax.broadcast(x, batch.shape[:1], out_sharding=spec)

    return stacked(
        *(x if b else for_each_stage(x) for x, b in zip(operands, is_batched, strict=True))
    )


def map_own_stages(
    function: Callable[..., Any], operands: Sequence[Any], is_batched: Sequence[bool]
) -> Any:
    """Loops `function` over a device's part of the batch, which is the leading axis."""

    def loop(*operands: Any) -> Any:
        batched = {i: x for i, x in enumerate(operands) if is_batched[i]}
        return lax.map(
            lambda one: function(*(one.get(i, x) for i, x in enumerate(operands))), batched
        )

    if (stages := explicit_stages(operands[is_batched.index(True)])) is None:
        return loop(*operands)
    # Keep this from reverse mode: JAX cannot lower the residuals of a nested `shard_map`.
    return jax.shard_map(
        loop,
        in_specs=tuple(P(stages) if each else P() for each in is_batched),
        out_specs=P(stages),
        axis_names=set(stages) if isinstance(stages, tuple) else {stages},
        check_vma=checks_varying_axes(),
    )(*operands)


def one_by_one(function: Function) -> Function:
    """Makes `vmap` loop over a function of pytrees, which closes over no traced array.

    The function is traced again with the types that one element really has. So it may use what JAX
    cannot batch over stages: control flow and gathers. It has no reverse mode.
    """
    looped = custom_vmap(function)

    @looped.def_vmap
    def _(_: int, is_batched: Any, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)

        def one(*leaves: Any) -> Any:
            return looped(*jax.tree.unflatten(structure, vary_together(leaves, ())))

        results = map_own_stages(one, leaves, jax.tree.leaves(is_batched))
        return results, jax.tree.map(lambda _: True, results)

    return looped  # type: ignore[return-value]


def vmap_over_stages(
    function: Function, in_axes: Any, hidden: Set[Hashable], **more: Any
) -> Function:
    """For a batching rule, whose operands vary over axes that were `hidden` from its caller."""
    names = tuple(a for a in jax.sharding.get_abstract_mesh().axis_names if a in hidden)
    return jax.vmap(function, in_axes, spmd_axis_name=names or None, **more)


def batch_together(results: Any, operands: Any) -> Any:
    """The results, all of which `vmap` batches if it batches any operand."""
    identity, seen = custom_vmap(lambda results, _: results), varying_axes((results, operands))

    @identity.def_vmap
    def _(_: int, is_batched: Any, results: Any, operands: Any) -> Any:
        hidden = varying_axes((results, operands)) - seen
        results = vmap_over_stages(lambda x, _: x, _axes(is_batched), hidden)(results, operands)
        return batch_together(results, operands), jax.tree.map(lambda _: True, results)

    return identity(results, operands)


def _axes(is_batched: Any) -> Any:
    return jax.tree.map(lambda each: 0 if each else None, tuple(is_batched))


def loop_in_step(
    end: jax.Array, step: Callable[[jax.Array, Any, Any], Any], state: Any, operands: Any
) -> Any:
    """`fori_loop(1, end)` over `step(number, state, operands)`, which closes over no traced array.

    The stages of a `vmap` may all take the steps of the longest, so further steps must do no harm.
    """

    def loop(end: jax.Array, state: Any, operands: Any) -> Any:
        return lax.fori_loop(1, end, lambda number, state: step(number, state, operands), state)

    # JAX would batch the loop with types that lack the stages' axes. So the loop stays outside.
    outside = custom_vmap(loop)
    seen = varying_axes((end, state, operands))

    @outside.def_vmap
    def _(_: int, is_batched: Any, end: jax.Array, state: Any, operands: Any) -> Any:
        hidden = varying_axes((end, state, operands)) - seen
        vmap = functools.partial(vmap_over_stages, hidden=hidden)
        in_axes = _axes(is_batched)
        states = vmap(lambda _, state, __: state, in_axes)(end, state, operands)
        steps = vmap(step, (None, 0, in_axes[2]))
        results = loop_in_step(jnp.max(end), steps, states, operands)
        return results, jax.tree.map(lambda _: True, results)

    return outside(end, state, operands)
