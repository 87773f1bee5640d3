"""The backward steps of experts that have biases.

A bias is one more row of the weights, whose input is each row's factor. Hopper's kernels take it as
such, so that no further product reads a cotangent.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ep._core.jax_compat import mark_unused_results
from jax_ep._core.quantized import widen
from jax_ep._experts import steps
from jax_ep._experts.kernels import Launch, Refused, Type, vector_size
from jax_ep._experts.operation import Operation
from jax_ep._experts.steps import Bias, Gate, Part, Product


def down_gradients(
    back: Product, preactivation: Array, gate: Gate, bias: Array | None, way: Any = steps
) -> tuple[Any, ...]:
    """What `way.down_backward` gives, with the gradient of the second product's bias."""
    if bias is None:
        return *way.down_backward(back, preactivation, gate), None
    d_bias, d_factors = _down_bias_gradient(back, gate, bias)
    if gate.activation.weighs_inputs:
        return *way.down_backward(back, preactivation, gate), d_bias
    if way is steps:
        inner, d_preactivation, d_factors, d_gate = down_backward(back, preactivation, gate, bias)
    else:
        inner, d_preactivation, d_gate = way.down_backward(back, preactivation, gate)
    d_gate = d_gate._replace(routing_weights=d_gate.routing_weights + d_factors)
    return inner, d_preactivation, d_gate, d_bias


def of_products(gate: Gate, down_bias: Array | None) -> tuple[Bias | None, Bias | None]:
    """Each product's bias, if its gradient follows from that product's cotangent."""
    first = None if gate.activation.weighs_inputs else gate.bias
    return (
        None if first is None else gate.on_inputs(first),
        None if down_bias is None else gate.on_outputs(down_bias),
    )


def _down_bias_gradient(back: Product, gate: Gate, bias: Array) -> Bias:
    return gate.on_outputs(bias).gradient(back.sizes, widen(back.rows, back.rows.dtype))


def _down_backward(
    launch: Launch, types: Any, back: Product, preactivation: Array, gate: Gate, bias: Array
) -> list[Any]:
    results = {"inner": types[0], "d_preactivation": types[1], "d_factors": types[2]}
    operands = back.for_backward() | {"preactivation": preactivation, "down_bias": bias[:, None]}
    return steps.launch_backward(launch, "down_backward_biased", results, gate, operands)


@functools.partial(Operation, _down_backward)
def down_backward(
    back: Product, preactivation: Array, gate: Gate, bias: Array
) -> tuple[Array, Array, Array, Gate]:
    """As that of `steps`. The gradient of the bias's factors comes before the gate's."""
    inner, d_preactivation, d_gate = steps.down_backward(back, preactivation, gate)
    return inner, d_preactivation, _down_bias_gradient(back, gate, bias).factors, d_gate


def weight_gradient(biases: Sequence[Any], parts: Sequence[Part]) -> tuple[Array, Array | None]:
    """With the bias's gradient, if each part has a `Bias` from `of_products`."""
    if biases[0] is None:
        return steps.weight_gradient(*parts)[0], None
    return weight_and_bias_gradient(biases, *parts)


def _weight_and_bias_gradient(
    launch: Launch, types: Any, biases: Sequence[Bias], *parts: Part
) -> list[Array]:
    if 0 in launch.unused:  # The weights are frozen, so XLA can drop their part of the definition.
        raise Refused
    (groups, width), dtype = types[1].shape, types[1].dtype
    result_dtype = jax.tree.leaves(types[0])[0].dtype
    results = {"result": types[0], "d_bias": Type((groups, 1, width), result_dtype)}
    # TMA reads no less than a vector of a row.
    factors = [jnp.tile(each.factors[:, None].astype(dtype), vector_size(dtype)) for each in biases]
    d_weights, d_bias = steps.launch_outer(
        launch, "multiply_outer_biased", results, parts, factors=factors
    )
    return [d_weights, d_bias[:, 0].astype(dtype)]


@functools.partial(Operation, _weight_and_bias_gradient)
def weight_and_bias_gradient(biases: Sequence[Bias], *parts: Part) -> tuple[Array, Array]:
    terms = (
        bias.gradient(product.sizes, cotangent).values
        for bias, (product, cotangent) in zip(biases, parts, strict=True)
    )
    return steps.weight_gradient(*parts)[0], steps.add_in_float32(*terms)


mark_unused_results(weight_and_bias_gradient.primitive)
