"""The steps that `compute="fp8"` adds to those of a server with "fp8" weights."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_ep._core.constants import SCALE_BLOCK
from jax_ep._core.formats import GRADIENT_ROWS, Format
from jax_ep._core.quantized import Joined, Quantized
from jax_ep._experts import fp8_columns, steps
from jax_ep._experts.fp8_columns import Columns, by_blocks, round_columns
from jax_ep._experts.kernels import Launch, Type
from jax_ep._experts.operation import Operation
from jax_ep._experts.rounding import round_rows
from jax_ep._experts.steps import Gate, Product
from jax_ep._experts.weights import Experts

# With fewer rows for each expert, writing the plain copy takes longer than it saves.
_ROWS_FOR_A_SECOND_COPY = 512


class Cotangent(NamedTuple):
    """Rounded for both products that read it."""

    rows: Quantized
    columns: Columns


def round_experts(experts: Experts, format: Format, num_rows: int) -> tuple[Experts, Experts]:
    """For the forward pass, as a server's `load` gives them, and then for the backward pass."""
    twice = num_rows > _ROWS_FOR_A_SECOND_COPY * experts.down.shape[0]

    def join(home: Quantized, borrowed: Quantized) -> Quantized:
        values = Joined._make([home.values, borrowed.values])
        scales = jnp.vstack([home.scales, borrowed.scales])
        return dataclasses.replace(home, values=values, scales=scales)

    def one(weights: Any) -> Any:
        if isinstance(weights, Joined):
            return map(join, *map(one, weights))
        transposed, plain = round_weights(weights, format=format, twice=twice)
        return transposed, plain or transposed

    forward, backward = zip(*map(one, experts[:2]), strict=True)
    return Experts._make(forward + experts[2:]), Experts._make(backward + experts[2:])


def _round_weights(launch: Launch, types: Any, weights: Array, **_: Any) -> Any:
    launch = launch._replace(dtype=weights.dtype)
    return launch("round_weights", {"transposed": types[0], "plain": types[1]}, weights=weights)


@functools.partial(Operation, _round_weights)
def round_weights(
    weights: Array, *, format: Format, twice: bool
) -> tuple[Quantized, Quantized | None]:
    """Transposed, and if `twice` also plain. FP8 products are fastest along the last axis."""
    values, scales = format.encode(weights)
    plain = Quantized(values, scales, format, weights.dtype)
    transposed = dataclasses.replace(plain, values=values.mT, scales=scales.mT, transposed=True)
    return transposed, plain if twice else None


def round_cotangent(cotangent: Array) -> Quantized:
    return round_rows(cotangent, GRADIENT_ROWS)


def down_backward(back: Product, preactivation: Array, gate: Gate) -> Any:
    """As that of `steps`, with the activation as `Columns`, and a `Cotangent`."""
    d_inner = _by_transposed_weights(back, back.rows)
    return activation_backward(back.sizes, d_inner, preactivation, gate)


def _activation_backward(
    launch: Launch, types: Any, sizes: Array, d_inner: Array, preactivation: Array, gate: Gate
) -> tuple[Columns, Cotangent, Gate]:
    straddles = gate.activation.halves == 2 and d_inner.shape[1] % SCALE_BLOCK
    unrounded = Type(preactivation.shape, preactivation.dtype)
    results = {
        "inner": types[0],
        "d_preactivation": unrounded if straddles or gate.bias is not None else None,
        "rounded": types[1]._replace(rows=None) if straddles else types[1],
    }
    operands = by_blocks(sizes, d_inner) | {"d_inner": d_inner, "preactivation": preactivation}
    inner, d_preactivation, rounded, d_gate = steps.launch_backward(
        launch._replace(dtype=d_inner.dtype), "activation_backward", results, gate, operands
    )
    if straddles:
        rounded = rounded._replace(rows=round_cotangent(d_preactivation))
    return inner, rounded, d_gate


@functools.partial(Operation, _activation_backward)
def activation_backward(
    sizes: Array, d_inner: Array, preactivation: Array, gate: Gate
) -> tuple[Columns, Cotangent, Gate]:
    d_preactivation, d_gate = steps.gate_gradients(sizes, d_inner, preactivation, gate)
    rounded = Cotangent(round_cotangent(d_preactivation), round_columns(sizes, d_preactivation))
    return round_columns(sizes, gate(sizes, preactivation)), rounded, d_gate


def rows_gradient(product: Product, cotangent: Cotangent) -> Array:
    return _by_transposed_weights(product, cotangent.rows)


def weight_gradient(*parts: tuple[Any, Any]) -> Any:
    """From each part's product and cotangent. What came by dispatch is rounded by columns here."""

    def columns(sizes: Array, x: Any) -> Columns:
        return round_columns(sizes, x) if isinstance(x, Quantized) else getattr(x, "columns", x)

    weights = parts[0][0].weights
    like = jax.tree.map(
        lambda x: jnp.zeros_like(x.mT if weights.transposed else x, weights.dtype), weights.values
    )
    operands = (
        (sizes, columns(sizes, rows), columns(sizes, d_y)) for (sizes, rows, *_), d_y in parts
    )
    return fp8_columns.weight_gradient(like, *operands)


def _by_transposed_weights(product: Product, cotangent: Any) -> Array:
    """It reads the same square blocks as the forward pass, along their other axis."""
    assert isinstance(product.weights, Quantized)
    swapped = dataclasses.replace(product.weights, transposed=not product.weights.transposed)
    return steps.project(product._replace(rows=cotangent, weights=swapped), None)
