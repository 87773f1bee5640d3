"""The gated MLP on rows that lie by expert, and its gradient, in steps that are one kernel each.

No step has a derivative of its own. Rows after the last group are never read, and hold anything in
a result. M counts rows, H is the hidden size and W an expert's width.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ep._core import fp8
from jax_ep._experts import cuda, gemm
from jax_ep._experts.activations import ClampedSwiGLU, Gating
from jax_ep._experts.mlp import GatedMLP, activate_rows, bias_of_each_row
from jax_ep._experts.operation import Operation, Type
from jax_ep._experts.weights import BlockScaled, Experts, TransposedFp8, widened

Fp8Rows = Sequence[jax.Array]  # As from `dispatch_fp8`.


def fits(mlp: GatedMLP, experts: Experts) -> bool:
    activation = mlp.gating.activation
    return (
        (activation is jax.nn.silu or type(activation) is ClampedSwiGLU)
        and mlp.grouped_gemm is gemm.grouped_gemm
        and isinstance(experts.gate_up, BlockScaled) == isinstance(experts.down, BlockScaled)
        # That bias's gradient would need the activation's before the weight scales it.
        and not (mlp.gating.weigh_inputs and experts.gate_up_bias is not None)
    )


def forward(
    gating: Gating, experts: Experts, sizes: jax.Array, rows: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The weighted results, and the first product."""
    inner, projected = activate(
        sizes, rows, experts.gate_up, weights, experts.gate_up_bias, gating=gating
    )
    bias = None if experts.down_bias is None else (experts.down_bias, gating.after(weights))
    (y,) = project(sizes, inner, experts.down, bias, transposed=False)
    return y, projected


def forward_fp8(
    gating: Gating,
    experts: Experts,
    sizes: jax.Array,
    rows: Fp8Rows,
    weights: jax.Array,
    dtype: Any,
) -> tuple[jax.Array, jax.Array]:
    def multiply(rows: Fp8Rows, kernels: Any) -> jax.Array:
        transposed = isinstance(kernels, TransposedFp8)
        return multiply_fp8(sizes, rows, kernels, transposed=transposed, dtype=dtype)[0]

    projected = multiply(rows, experts.gate_up)
    inner = activate_fp8(sizes, projected, weights, experts.gate_up_bias, gating=gating)
    y = multiply(inner, experts.down)
    if experts.down_bias is not None:
        y += bias_of_each_row(experts.down_bias, gating.after(weights), sizes)
    return y, projected


def backward(
    gating: Gating,
    experts: Experts,
    sizes: jax.Array,
    saved: tuple[jax.Array, jax.Array, jax.Array],
    cotangent: jax.Array,
) -> tuple[jax.Array, jax.Array, Experts]:
    """The gradients of the rows, the weights and the experts."""
    rows, weights, projected = saved
    inner, by_projected, by_weights = pull_back(
        sizes, cotangent, experts.down, projected, weights, experts.gate_up_bias, gating=gating
    )
    (by_rows,) = project(sizes, by_projected, experts.gate_up, None, transposed=True)
    (by_gate_up,) = gemm.sum_outer_products(sizes, rows, by_projected)
    (by_down,) = gemm.sum_outer_products(sizes, inner, cotangent)
    gradients = Experts(by_gate_up, by_down)

    if experts.gate_up_bias is not None:
        spread = functools.partial(bias_of_each_row, factors=jnp.ones_like(weights), sizes=sizes)
        (by_bias,) = jax.vjp(spread, experts.gate_up_bias)[1](by_projected)
        gradients = gradients._replace(gate_up_bias=by_bias)
    if experts.down_bias is not None:
        by_bias, through_bias = jax.vjp(
            lambda bias, weights: bias_of_each_row(bias, gating.after(weights), sizes),
            experts.down_bias,
            weights,
        )[1](cotangent)
        gradients, by_weights = gradients._replace(down_bias=by_bias), by_weights + through_bias
    return by_rows, by_weights, gradients


# The steps, where Hopper's kernels cannot take them.


def _activate(
    sizes: Any, rows: Any, gate_up: Any, weights: Any, bias: Any, *, gating: Gating
) -> Any:
    projected = gemm.grouped_gemm(rows, gate_up, sizes)
    return [_inner(gating, sizes, bias, projected, weights), projected]


def _project(sizes: Any, rows: Any, kernels: Any, bias: Any, *, transposed: bool) -> Any:
    (y,) = gemm.multiply(sizes, rows, kernels, transposed=transposed)
    return [y if bias is None else y + bias_of_each_row(bias[0], bias[1], sizes)]


def _pull_back(
    sizes: Any,
    cotangent: Any,
    down: Any,
    projected: Any,
    weights: Any,
    bias: Any,
    *,
    gating: Gating,
) -> Any:
    (by_inner,) = gemm.multiply(sizes, cotangent, down, transposed=True)
    inner, back = jax.vjp(functools.partial(_inner, gating, sizes, bias), projected, weights)
    return inner, *back(by_inner)


def _multiply_fp8(
    sizes: Any, rows: Fp8Rows, kernels: BlockScaled, *, transposed: bool, dtype: Any
) -> Any:
    values, scales = rows
    return [
        gemm.grouped_gemm(fp8.dequantize(values, scales, dtype), widened(kernels, dtype), sizes)
    ]


def _activate_fp8(sizes: Any, projected: Any, weights: Any, bias: Any, *, gating: Gating) -> Any:
    activated = activate_rows(gating, sizes, bias, projected, weights)
    values, scales = fp8.quantize(activated, power_of_two=False)
    return values, gating.after(weights)[:, None] * scales


def _inner(gating: Gating, sizes: Any, bias: Any, projected: Any, weights: Any) -> jax.Array:
    activated = activate_rows(gating, sizes, bias, projected, weights)
    return (gating.after(weights)[:, None] * activated).astype(projected.dtype)


def _activate_results(_: Any, rows: Any, gate_up: Any, *__: Any, gating: Any) -> Any:
    widths = gate_up.shape[2] // 2, gate_up.shape[2]
    return [Type((rows.shape[0], width), rows.dtype) for width in widths]


def _pull_back_results(_: Any, __: Any, down: Any, projected: Any, *___: Any, gating: Any) -> Any:
    length = projected.shape[0]
    shapes = (length, down.shape[1]), projected.shape
    return [*(Type(shape, projected.dtype) for shape in shapes), Type((length,), jnp.float32)]


def _multiply_fp8_results(_: Any, rows: Any, kernels: Any, *, transposed: bool, dtype: Any) -> Any:
    return [Type((rows[0].shape[0], kernels.shape[2]), dtype)]


def _activate_fp8_results(_: Any, projected: Any, *__: Any, gating: Any) -> Any:
    length, width = projected.shape[0], projected.shape[1] // 2
    return [Type((length, width), fp8.DTYPE), Type((length, fp8.num_blocks(width)), jnp.float32)]


# (sizes, rows, gate_up, weights, bias) -> the weighted activation [M, W], and the first product.
activate = Operation(_activate, _activate_results, cuda.activate)
# (sizes, rows, kernels, (bias, its factor for each row)) -> their product.
project = Operation(_project, gemm.product_type, cuda.project)
# (sizes, cotangent, down, first product, weights, bias) -> the weighted activation again, and the
# gradients of the first product and of the weights.
pull_back = Operation(_pull_back, _pull_back_results, cuda.pull_back)
multiply_fp8 = Operation(_multiply_fp8, _multiply_fp8_results, cuda.multiply_fp8)
# (sizes, first product, weights, bias) -> the weighted activation as FP8 rows.
activate_fp8 = Operation(_activate_fp8, _activate_fp8_results, cuda.activate_fp8)
