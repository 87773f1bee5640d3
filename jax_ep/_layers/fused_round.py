"""One round of `expert_mlp` with one gradient rule, so that only kernels pass over the rows."""

import functools
from typing import Any, Literal, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from jax_ep._core import fp8
from jax_ep._core.jax_compat import StageAxes, stage_axes, vary_together, varying_axes
from jax_ep._experts import fused
from jax_ep._experts.activations import Gating
from jax_ep._experts.weights import BlockScaled, Experts, widened
from jax_ep._ops import api
from jax_ep._ops.plan import Plan


class _Options(NamedTuple):
    gating: Gating
    wire: Literal["fp8"] | None
    stages: StageAxes


def fused_round(
    gating: Gating,
    wire: Literal["fp8"] | None,
    x: jax.Array,
    weights: jax.Array,
    experts: Experts,
    plan: Plan,
) -> jax.Array:
    leaves, structure = jax.tree.flatten((x, weights, experts))
    moving = jax.tree.unflatten(structure, vary_together(leaves, varying_axes(plan)))
    return _round(_Options(gating, wire, stage_axes()), plan, *moving)


def _forward(
    options: _Options, plan: Plan, x: jax.Array, weights: jax.Array, experts: Experts
) -> Any:
    gating, sizes = options.gating, plan.group_sizes
    with options.stages.restored():
        weights = checkpoint_name(api.dispatch_weights(weights, plan), "jax_ep.weights")
        if isinstance(experts.gate_up, BlockScaled):
            rows: Any = api.dispatch_fp8(x, plan, zero_tail=False)
            y, projected = fused.forward_fp8(gating, experts, sizes, rows, weights, x.dtype)
        else:
            rows = api.dispatch(x, plan, wire=options.wire, zero_tail=False)
            y, projected = fused.forward(gating, experts, sizes, rows, weights)
        names = {"jax_ep.rows": rows, "jax_ep.gate_up": projected}
        saved = [jax.tree.map(lambda x, n=n: checkpoint_name(x, n), v) for n, v in names.items()]
        return api.combine(y, plan), (plan, experts, weights, *saved)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _round(options: _Options, *operands: Any) -> jax.Array:
    """It writes the first product too, so XLA can merge it with a differentiated call."""
    return _forward(options, *operands)[0]


def _backward(options: _Options, saved: Any, cotangent: jax.Array) -> Any:
    """With FP8 kernels it works in the tokens' dtype, and takes the activation unrounded."""
    plan, experts, weights, rows, projected = saved
    dtype = cotangent.dtype

    def widen(experts: Experts) -> Experts:
        gate_up, down = (widened(kernels, dtype) for kernels in experts[:2])
        return experts._replace(gate_up=gate_up, down=down)

    with options.stages.restored():
        if isinstance(experts.gate_up, BlockScaled):
            rows = fp8.dequantize(rows[0], rows[1], dtype)
        experts, narrow = jax.vjp(widen, experts)
        by_row = api.dispatch(cotangent, plan, zero_tail=False)
        by_rows, by_weights, by_experts = fused.backward(
            options.gating, experts, plan.group_sizes, (rows, weights, projected), by_row
        )
        by_tokens = api.combine(by_rows, plan), api.collect_weights(by_weights, plan)
        return None, *by_tokens, *narrow(by_experts)


_round.defvjp(_forward, _backward)
