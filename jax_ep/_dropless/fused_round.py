"""One round of `expert_mlp` with one gradient rule, so that only kernels pass over the rows."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from jax_ep._core import fp8
from jax_ep._core.jax_compat import StageAxes, stage_axes, vary_together, varying_axes
from jax_ep._dropless.parts import Split
from jax_ep._dropless.pipeline import Job, run_staggered
from jax_ep._experts import fused
from jax_ep._experts.activations import Gating
from jax_ep._experts.weights import BlockScaled, Experts, widened
from jax_ep._ops import api
from jax_ep._ops.plan import Plan


class _Options(NamedTuple):
    gating: Gating
    wire: Literal["fp8"] | None
    split: Split
    stages: StageAxes


class _Saved(NamedTuple):
    """What the backward pass keeps of a part."""

    plan: Plan
    weights: jax.Array
    rows: Any
    projected: jax.Array


def fused_round(
    gating: Gating,
    wire: Literal["fp8"] | None,
    split: Split,
    x: jax.Array,
    weights: jax.Array,
    experts: Experts,
    plans: Sequence[Plan],
) -> jax.Array:
    leaves, structure = jax.tree.flatten((x, weights, experts))
    moving = jax.tree.unflatten(structure, vary_together(leaves, varying_axes(plans)))
    return _round(_Options(gating, wire, split, stage_axes()), plans, *moving)


def _forward(
    options: _Options, plans: Sequence[Plan], x: jax.Array, weights: jax.Array, experts: Experts
) -> Any:
    gating, split = options.gating, options.split

    def part(plan: Plan, x: jax.Array, weights: jax.Array) -> Job:
        sizes = plan.group_sizes
        weights = checkpoint_name(api.dispatch_weights(weights, plan), "jax_ep.weights")
        x, factors = yield x, weights
        if isinstance(experts.gate_up, BlockScaled):
            rows: Any = api.dispatch_fp8(x, plan, zero_tail=False)
        else:
            rows = api.dispatch(x, plan, wire=options.wire, zero_tail=False)
        arrived, factors = yield rows, factors
        inner, projected = fused.first_product(gating, experts, sizes, arrived, factors, x.dtype)
        # Through the barriers, the first product keeps its step when remat computes it again.
        inner, projected = yield inner, projected
        y = fused.second_product(gating, experts, sizes, inner, factors, x.dtype)
        y, projected = yield y, projected
        y = yield api.combine(y, plan)
        rows = jax.tree.map(lambda x: checkpoint_name(x, "jax_ep.rows"), rows)
        return y, _Saved(plan, weights, rows, checkpoint_name(projected, "jax_ep.gate_up"))

    with options.stages.restored():
        parts = list(map(part, plans, split.cut(x), split.cut(weights)))
        results, saved = zip(*run_staggered(parts, split.shares, longer_product=0), strict=True)
        return split.join(results), (experts, saved)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _round(options: _Options, *operands: Any) -> jax.Array:
    """It writes the first product too, so XLA can merge it with a differentiated call."""
    return _forward(options, *operands)[0]


def _backward(options: _Options, kept: Any, cotangent: jax.Array) -> Any:
    """With FP8 kernels it works in the tokens' dtype, and takes the activation unrounded."""
    (given, saved), split, dtype = kept, options.split, cotangent.dtype
    for_gate_up: list[fused.Factors] = []
    for_down: list[fused.Factors] = []

    def widen(experts: Experts) -> Experts:
        gate_up, down = (widened(kernels, dtype) for kernels in experts[:2])
        return experts._replace(gate_up=gate_up, down=down)

    def part(saved: _Saved, cotangent: jax.Array) -> Job:
        plan, weights, rows, projected = saved
        sizes = plan.group_sizes
        if isinstance(given.gate_up, BlockScaled):
            rows = fp8.dequantize(rows[0], rows[1], dtype)
        cotangent = yield cotangent
        by_row = yield api.dispatch(cotangent, plan, zero_tail=False)
        inner, by_projected, by_weights, by_biases = fused.through_second_product(
            options.gating, experts, sizes, (weights, projected), by_row
        )
        by_projected = yield by_projected
        for_gate_up.append((sizes, rows, by_projected))
        for_down.append((sizes, inner, by_row))
        by_rows = fused.through_first_product(experts, sizes, by_projected)
        # The weights' call waits behind all barriers, or it would come between a part's products.
        by_rows, by_weights = yield by_rows, by_weights
        by_tokens, by_weights = yield api.combine(by_rows, plan), by_weights
        return by_tokens, api.collect_weights(by_weights, plan), by_biases

    def kernels(factors: list[fused.Factors]) -> Job:
        yield None
        return (yield fused.gradient_of_kernels(factors))

    with options.stages.restored():
        experts, narrow = jax.vjp(widen, given)
        *by_parts, by_gate_up, by_down = run_staggered(
            list(map(part, saved, split.cut(cotangent))),
            split.shares,
            longer_product=1,
            after=[kernels(for_gate_up), kernels(for_down)],
        )
        by_x, by_weights, by_biases = zip(*by_parts, strict=True)
        by_experts = Experts(by_gate_up, by_down, *jax.tree.map(fused.add_in_float32, *by_biases))
        return None, split.join(by_x), split.join(by_weights), *narrow(by_experts)


_round.defvjp(_forward, _backward)
