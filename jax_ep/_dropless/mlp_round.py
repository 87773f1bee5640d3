"""One round of the MLP with one gradient rule, so that only its steps pass over the rows.

Each part of the batch has a plan. A shared expert has None, and its rows stay where they are.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jax_ep._core.formats import POW2_ROWS
from jax_ep._core.jax_compat import StageAxes, stage_axes, vary_together, varying_axes
from jax_ep._core.quantized import Master, Matrix, Quantized, Rows, row_format
from jax_ep._dropless.parts import Split
from jax_ep._dropless.pipeline import BACKWARD, FORWARD, Job, Stage, run_staggered
from jax_ep._experts import biases, fp8_training, steps
from jax_ep._experts.mlp import MLP
from jax_ep._experts.operation import operations_with
from jax_ep._experts.rounding import round_for
from jax_ep._experts.steps import Bias, Gate, Product
from jax_ep._experts.weights import Experts, as_read
from jax_ep._ops import api
from jax_ep._ops.plan import Plan

Wire = Literal["fp8"] | None


class _Options(NamedTuple):
    split: Split
    wire: Wire
    stages: StageAxes
    yields: bool
    expected_rows: int | None
    has_master: tuple[bool, ...]  # For each matrix.


class _Part(NamedTuple):
    plan: Plan | None
    sizes: Array
    mlp: MLP

    def move(self, transfer: Callable[..., Any], x: Array, **options: Any) -> Any:
        return transfer(x, self.plan, **options) if self.plan else x

    def dispatch(self, x: Any, weights: Matrix | None = None, wire: Wire = None) -> Any:
        zero_tail = self.mlp.down_gemm is not None  # A GEMM of the user's own may read the tail.
        if weights is None or not (format := row_format(weights)):
            return self.move(api.dispatch, x, wire=wire, zero_tail=zero_tail)
        if self.plan is None:
            return round_for(weights, x)
        pair = api.dispatch_fp8(
            x, self.plan, power_of_two_scales=format == POW2_ROWS, zero_tail=zero_tail
        )
        return Quantized(*pair, format, x.dtype)


def mlp_round(
    mlp: MLP,
    plans: Sequence[Plan | None],
    split: Split,
    wire: Wire,
    *operands: Any,
    yields: bool = False,
    expected_rows: int | None = None,
) -> Array:
    """The operands are the experts, the tokens and their routing weights.

    The keywords are those of `operations_with`. The products of a layer in parts always yield.
    """
    leaves, tree = jax.tree.flatten(operands)
    experts, x, weights = jax.tree.unflatten(tree, vary_together(leaves, varying_axes(plans)))

    def part(plan: Plan | None) -> _Part:
        rows = plan._sizes.capacity if plan else len(x)
        sizes = plan.group_sizes if plan else jnp.int32([rows])
        return _Part(plan, vary_together([sizes, x], ())[0], mlp.traced(experts, rows, x))

    has_master = tuple(isinstance(each, Master) for each in experts[:2])
    yields = yields or split.num_parts > 1
    options = _Options(split, wire, stage_axes(), yields, expected_rows, has_master)
    return _round(options, list(map(part, plans)), experts, x, weights)


def _forward(options: _Options, parts: list[_Part], experts: Experts, *tokens: Array) -> Any:
    split, wire, stages, yields, expected_rows, _ = options

    def job(part: _Part, x: Array, weights: Array) -> Job:
        _, sizes, mlp = part
        saved = checkpoint_name(part.move(api.dispatch_weights, weights), "jax_ep.weights")
        x, weights = yield Stage.DISPATCH, (x, saved)
        rows = part.dispatch(x, experts.gate_up, wire)
        arrived, weights = yield Stage.GATE_UP, (rows, weights)
        gate = Gate(mlp.activation, weights, experts.gate_up_bias, row_format(experts.down))
        results = steps.activate(Product(sizes, arrived, experts.gate_up, mlp.gate_up_gemm), gate)
        # Through the barriers, the first product keeps its step when remat computes it again.
        preactivation, inner = yield Stage.DOWN, results
        bias = None if experts.down_bias is None else gate.on_outputs(experts.down_bias)
        y = steps.project(Product(sizes, inner, experts.down, mlp.down_gemm), bias)
        y, preactivation = yield Stage.COMBINE, (y, preactivation)
        y = yield Stage.END, part.move(api.combine, y)
        rows = jax.tree.map(lambda x: checkpoint_name(x, "jax_ep.rows"), rows)
        return y, (saved, rows, checkpoint_name(preactivation, "jax_ep.gate_up"))

    with stages.restored(), operations_with(yields=yields, expected_rows=expected_rows):
        if format := parts[0].mlp.format:
            experts, for_backward = fp8_training.round_experts(experts, format, tokens[1].size)
        else:
            experts = for_backward = as_read(experts)
        jobs = list(map(job, parts, *map(split.cut, tokens)))
        results, saved = zip(*run_staggered(jobs, split.shares, FORWARD), strict=True)
        return split.join(results), (parts, for_backward, saved)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _round(options: _Options, *operands: Any) -> Array:
    """It writes the preactivation too, so XLA can merge it with a differentiated call."""
    return _forward(options, *operands)[0]


def _backward(options: _Options, kept: Any, cotangent: Array) -> Any:
    """It takes the activation unrounded. Unless it trains in FP8, it is in the tokens' dtype."""
    (split, _, stages, yields, _, has_master), (parts, experts, saved) = options, kept
    in_fp8 = parts[0].mlp.format is not None
    way: Any = fp8_training if in_fp8 else steps
    ups: list[steps.Part] = []
    downs: list[steps.Part] = []
    spread: list[tuple[Bias | None, Bias | None]] = []

    def job(part: _Part, saved: tuple[Array, Rows, Array], cotangent: Array) -> Job:
        (_, sizes, mlp), (weights, rows, preactivation) = part, saved
        sent = fp8_training.round_cotangent(cotangent) if in_fp8 else cotangent
        sent = yield Stage.DISPATCH, sent
        d_y = yield Stage.DOWN, part.dispatch(sent)
        back = Product(sizes, d_y, experts.down, mlp.down_gemm)
        gate = Gate(mlp.activation, weights, experts.gate_up_bias)
        inner, d_preactivation, d_gate, d_bias = biases.down_gradients(
            back, preactivation, gate, experts.down_bias, way
        )
        d_preactivation = yield Stage.GATE_UP, d_preactivation
        spread.append(biases.of_products(gate, experts.down_bias))
        downs.append((back._replace(rows=inner), d_y))
        ups.append((Product(sizes, rows, experts.gate_up, mlp.gate_up_gemm), d_preactivation))
        d_rows = way.rows_gradient(*ups[-1])
        # The routing weights' call waits behind all barriers, or it would come between products.
        d_rows, d_weights = yield Stage.COMBINE, (d_rows, d_gate.routing_weights)
        d_x, d_weights = yield Stage.END, (part.move(api.combine, d_rows), d_weights)
        d_weights = part.move(api.collect_weights, d_weights)
        return d_x, d_weights, d_gate.activation, (d_gate.bias, d_bias)

    def weight_gradient(which: int, products: list[steps.Part], has_master: bool) -> Job:
        yield Stage.WEIGHT_GRADIENT, None
        (first, d_y), d_weights, d_bias, d_gemms = products[0], None, None, [None] * len(products)
        is_plain = not isinstance(first.weights, Quantized)
        dtype = jnp.float32 if has_master else cotangent.dtype
        if is_plain and parts[0].plan is None:
            # A lone expert has too few of our tiles for all SMs, and XLA may split the depth.
            d_weights = jnp.dot(first.dense().rows.T, d_y, preferred_element_type=dtype)[None]
        elif first.gemm:  # The user's own rounds its gradient to its operands' dtype.
            d_weights, d_gemms = steps.weight_gradient(*products)
            d_weights = jax.tree.map(lambda x: x.astype(dtype), d_weights) if is_plain else None
        elif in_fp8:
            d_weights = fp8_training.weight_gradient(*products)
        elif is_plain:
            unread = jax.tree.map(lambda x: jnp.zeros_like(x, dtype), first.weights)
            products = [(x._replace(weights=unread), y) for x, y in products]
            d_weights, d_bias = biases.weight_gradient([each[which] for each in spread], products)
        d_weights = yield Stage.END, d_weights
        return Master(None, d_weights) if has_master else d_weights, d_bias, d_gemms

    with stages.restored(), operations_with(yields=yields):
        jobs = list(map(job, parts, saved, split.cut(cotangent)))
        last = map(weight_gradient, range(2), (ups, downs), has_master)
        *results, d_gate_up, d_down = run_staggered(jobs, split.shares, BACKWARD, *last)
        d_x, d_weights, d_activations, d_biases = zip(*results, strict=True)
        d_matrices, fused, d_gemms = zip(d_gate_up, d_down, strict=True)
        d_parts = [(None, None, mlp) for mlp in map(MLP, d_activations, *d_gemms)]
        apart = jax.tree.map(steps.add_in_float32, *d_biases)  # XLA drops those that are fused.
        d_biases = tuple(b if a is None else a for a, b in zip(fused, apart, strict=True))
        d_experts = Experts._make(d_matrices + d_biases)
        return list(map(_Part._make, d_parts)), d_experts, split.join(d_x), split.join(d_weights)


_round.defvjp(_forward, _backward)
