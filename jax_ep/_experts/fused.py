"""The gated MLP on rows that lie by expert, and its gradient, in steps that are one kernel each.

No step has a derivative of its own. Rows after the last group are never read, and hold anything in
a result. M counts rows, H is the hidden size and W an expert's width.
"""

import functools
from collections.abc import Iterable, Sequence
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
Rows = jax.Array | Fp8Rows  # In FP8 if the kernels are.
Factors = tuple[jax.Array, jax.Array, jax.Array]  # Sizes, a product's rows, and its cotangent.


def fits(mlp: GatedMLP, experts: Experts) -> bool:
    activation = mlp.gating.activation
    return (
        (activation is jax.nn.silu or type(activation) is ClampedSwiGLU)
        and mlp.grouped_gemm is gemm.grouped_gemm
        and isinstance(experts.gate_up, BlockScaled) == isinstance(experts.down, BlockScaled)
        # That bias's gradient would need the activation's before the weight scales it.
        and not (mlp.gating.weigh_inputs and experts.gate_up_bias is not None)
    )


def has_kernels(devices: Iterable[Any], experts: Experts, dtype: Any) -> bool:
    """Whether each step is one of Hopper's kernels, and not its definition."""
    operand = fp8.DTYPE if isinstance(experts.down, BlockScaled) else dtype
    return dtype != jnp.float32 and cuda.fuses(devices, Type(experts.down.shape, operand))


def first_product(
    gating: Gating, experts: Experts, sizes: jax.Array, rows: Rows, weights: jax.Array, dtype: Any
) -> tuple[Rows, jax.Array]:
    """The weighted activation, and the product itself."""
    kernels, bias = experts.gate_up, experts.gate_up_bias
    if isinstance(kernels, BlockScaled):
        projected = _in_fp8(sizes, rows, kernels, dtype)
        return activate_fp8(sizes, projected, weights, bias, gating=gating), projected
    inner, projected = activate(sizes, rows, kernels, weights, bias, gating=gating)
    return inner, projected


def second_product(
    gating: Gating, experts: Experts, sizes: jax.Array, inner: Rows, weights: jax.Array, dtype: Any
) -> jax.Array:
    bias = None if experts.down_bias is None else (experts.down_bias, gating.after(weights))
    if isinstance(experts.down, BlockScaled):
        y = _in_fp8(sizes, inner, experts.down, dtype)
        return y if bias is None else y + bias_of_each_row(*bias, sizes)
    return project(sizes, inner, experts.down, bias, transposed=False)[0]


def through_second_product(
    gating: Gating,
    experts: Experts,
    sizes: jax.Array,
    saved: tuple[jax.Array, jax.Array],
    cotangent: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array, tuple[Any, Any]]:
    """The activation again, and the gradients of the first product, the weights and the biases."""
    weights, projected = saved
    inner, by_projected, by_weights = pull_back(
        sizes, cotangent, experts.down, projected, weights, experts.gate_up_bias, gating=gating
    )
    by_gate_up_bias = by_down_bias = None
    if experts.gate_up_bias is not None:
        spread = functools.partial(bias_of_each_row, factors=jnp.ones_like(weights), sizes=sizes)
        (by_gate_up_bias,) = jax.vjp(spread, experts.gate_up_bias)[1](by_projected)
    if experts.down_bias is not None:
        by_down_bias, through_bias = jax.vjp(
            lambda bias, weights: bias_of_each_row(bias, gating.after(weights), sizes),
            experts.down_bias,
            weights,
        )[1](cotangent)
        by_weights += through_bias
    return inner, by_projected, by_weights, (by_gate_up_bias, by_down_bias)


def through_first_product(experts: Experts, sizes: jax.Array, cotangent: jax.Array) -> jax.Array:
    return project(sizes, cotangent, experts.gate_up, None, transposed=True)[0]


def gradient_of_kernels(parts: Sequence[Factors]) -> jax.Array:
    return (sum_over_parts(*parts) if len(parts) > 1 else gemm.sum_outer_products(*parts[0]))[0]


def add_in_float32(first: jax.Array, *others: jax.Array) -> jax.Array:
    return sum(others, first.astype(jnp.float32)).astype(first.dtype)


def _in_fp8(sizes: jax.Array, rows: Rows, kernels: BlockScaled, dtype: Any) -> jax.Array:
    transposed = isinstance(kernels, TransposedFp8)
    return multiply_fp8(sizes, rows, kernels, transposed=transposed, dtype=dtype)[0]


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


def _sum_over_parts(*parts: Factors) -> Any:
    return [add_in_float32(*(gemm.sum_outer_products(*part)[0] for part in parts))]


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
# (sizes, [M, K], [M, N]) for each part -> [L, K, N]: `left.T @ right` over a group's rows in all.
sum_over_parts = Operation(
    _sum_over_parts, lambda first, *_: gemm.outer_products_type(*first), cuda.sum_over_parts
)
multiply_fp8 = Operation(_multiply_fp8, _multiply_fp8_results, cuda.multiply_fp8)
# (sizes, first product, weights, bias) -> the weighted activation as FP8 rows.
activate_fp8 = Operation(_activate_fp8, _activate_fp8_results, cuda.activate_fp8)
