"""The steps of the MLP, each with its definition and its kernel.

They have no derivatives of their own. Rows after the last group never reach a result, and a result
may hold anything in those rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_ep._core.checks import round_up
from jax_ep._core.constants import BOX_LINES, COLUMNS_PER_TERM
from jax_ep._core.formats import FP8_WEIGHTS, Format
from jax_ep._core.quantized import Matrix, Quantized, Rows, in_one_array, row_format, widen
from jax_ep._experts.activations import Activation
from jax_ep._experts.gemm import grouped_gemm, multiply_outer, multiply_quantized
from jax_ep._experts.kernels import Launch, Type
from jax_ep._experts.operation import Operation

GroupedGemm = Callable[[Array, Array, Array], Array]


class Product(NamedTuple):
    sizes: Array
    rows: Rows
    weights: Matrix
    gemm: GroupedGemm | None  # The user's own, if any.

    def dense(self) -> Any:
        """Widens the rows, and the weights too if the GEMM is the user's."""
        sizes, rows, weights, gemm = self
        if isinstance(weights, Quantized) and gemm:
            weights = widen(weights, rows.dtype)
        return Product(sizes, widen(rows, rows.dtype), weights, gemm)

    def for_backward(self) -> dict[str, Any]:
        """The operands of a backward kernel. None reads "fp8" weights, so they are widened."""
        operands, weights = self.dense()._asdict(), self.weights
        if isinstance(weights, Quantized) and weights.format == FP8_WEIGHTS:
            operands["weights"] = widen(weights, self.rows.dtype)
        return operands

    def __call__(self) -> Array:
        sizes, rows, weights, gemm = self.dense()
        if isinstance(weights, Quantized):
            return multiply_quantized(sizes, rows, weights, transposed=False, rounds=False)
        return (gemm or grouped_gemm)(rows, in_one_array(weights), sizes).astype(self.rows.dtype)


Part = tuple[Product, Array]  # One part's product, and its cotangent.


class Bias(NamedTuple):
    values: Array  # [L, N]
    factors: Array  # [M]: how much of its group's bias each row gets.

    def by_row(self, sizes: Array) -> Array:
        """As a product, its gradient is a sum in a fixed order. A gather's would use atomics."""
        factors = self.factors.astype(self.values.dtype)
        return grouped_gemm(factors[:, None], self.values[:, None], sizes)

    def gradient(self, sizes: Array, cotangent: Array) -> "Bias":
        return _gradients(lambda bias: bias.by_row(sizes), cotangent, self)[0]


class Gate(NamedTuple):
    """All that acts on the rows between the two products."""

    activation: Activation
    routing_weights: Array  # [M]
    bias: Array | None  # [L, halves * W]
    format: Format | None = None  # Of its result, whose scales then hold the routing weights.

    def weight_on(self, inputs: bool) -> Array:
        """What scales the activation's inputs, or else its output: the routing weight, or 1."""
        return jnp.where(inputs == self.activation.weighs_inputs, self.routing_weights, 1)

    def on_inputs(self, bias: Array) -> Bias:
        """The first product's bias, of which every row gets all."""
        return Bias(bias, jnp.ones_like(self.routing_weights))

    def on_outputs(self, bias: Array) -> Bias:
        """The second product's bias, which is weighted as the activation is."""
        return Bias(bias, self.weight_on(inputs=False))

    def __call__(self, sizes: Array, preactivation: Array) -> Rows:
        is_row, dtype = jnp.arange(len(preactivation))[:, None] < sizes.sum(), preactivation.dtype
        inputs = self.weight_on(inputs=True)[:, None] * jnp.where(is_row, preactivation, 0)
        if self.bias is not None:
            inputs += self.on_inputs(self.bias).by_row(sizes)
        inner = jnp.where(is_row, self.activation(inputs), 0)
        weights = self.weight_on(inputs=False)[:, None]
        if self.format is None:
            return (weights * inner).astype(dtype)
        values, scales = self.format.encode(inner)
        return Quantized(values, weights * scales, self.format, dtype)


def _project(launch: Launch, result: Type, product: Product, bias: Bias | None) -> Array:
    return launch("multiply", {"result": result}, **product._asdict(), bias=bias)[0]


@functools.partial(Operation, _project)
def project(product: Product, bias: Bias | None) -> Array:
    return product() if bias is None else product() + bias.by_row(product.sizes)


def _activate(launch: Launch, types: tuple[Type, Type], product: Product, gate: Gate) -> list[Rows]:
    if gate.format != row_format(product.weights):
        launch = launch._replace(obstacle="`gate_up` and `down` have different formats.")
    results = {"preactivation": types[0], "inner": types[1]}
    return launch("activate", results, **product._asdict(), **gate._asdict())


@functools.partial(Operation, _activate)
def activate(product: Product, gate: Gate) -> tuple[Array, Rows]:
    """The first product, and its weighted activation."""
    return (preactivation := project(product, None)), gate(product.sizes, preactivation)


def launch_backward(
    launch: Launch, name: str, results: dict[str, Any], gate: Gate, operands: dict[str, Any]
) -> list[Any]:
    """Runs a kernel that differentiates the gate. The gate's own gradient follows its `results`."""
    # That bias's gradient would need the preactivation's before the routing weight scales it.
    if gate.activation.weighs_inputs and gate.bias is not None:
        launch = launch._replace(obstacle="The kernels lack `weigh_inputs` with `gate_up_bias`.")
    length, columns = operands["preactivation"].shape
    terms = Type((-(-columns // (gate.activation.halves * COLUMNS_PER_TERM)), length), jnp.float32)
    *found, d_terms = launch(name, results | {"terms": terms}, **gate._asdict() | operands)
    d_preactivation, d_bias = dict(zip(results, found, strict=True))["d_preactivation"], None
    if gate.bias is not None:
        ones = jnp.ones((length, 1), d_preactivation.dtype)
        d_bias = multiply_outer(operands["sizes"], ones, d_preactivation)[:, 0]
    # The terms add up in a fixed order. That of a reduction would depend on the shape.
    return [*found, Gate(gate.activation, sum(d_terms[1:], d_terms[0]), d_bias)]


def _down_backward(
    launch: Launch, types: tuple[Type, Type, Gate], back: Product, preactivation: Array, gate: Gate
) -> list[Any]:
    results = {"inner": types[0], "d_preactivation": types[1]}
    operands = back.for_backward() | {"preactivation": preactivation}
    return launch_backward(launch, "down_backward", results, gate, operands)


@functools.partial(Operation, _down_backward)
def down_backward(back: Product, preactivation: Array, gate: Gate) -> tuple[Array, Array, Gate]:
    """The weighted activation again, and the gradients of the preactivation and of the gate.

    `back` is the second product, with its cotangent in place of its rows.
    """
    back = back.dense()
    inner: Any = gate(back.sizes, preactivation)
    d_inner = rows_gradient(back._replace(rows=inner), back.rows)
    return inner, *gate_gradients(back.sizes, d_inner, preactivation, gate)


def gate_gradients(sizes: Array, d_inner: Array, preactivation: Array, gate: Gate) -> Any:
    return _gradients(lambda x, gate: gate(sizes, x), d_inner, preactivation, gate)


def _rows_gradient(launch: Launch, result: Type, product: Product, cotangent: Array) -> Array:
    operands = product.for_backward() | {"rows": cotangent}
    return launch("multiply_transposed", {"result": result}, **operands)[0]


@functools.partial(Operation, _rows_gradient)
def rows_gradient(product: Product, cotangent: Rows) -> Array:
    dense = product.dense()
    return _gradients(lambda rows: dense._replace(rows=rows)(), cotangent, dense.rows)[0]


def over_parts(sizes: Sequence[Array], lengths: Sequence[int], depth: int) -> dict[str, Array]:
    """The operands of a kernel that sums a group's rows in each part, in steps of `depth` rows."""
    most = jnp.array(lengths, jnp.int32)
    ends = jnp.stack(sizes, axis=1).clip(0, most).cumsum(0, dtype=jnp.int32)
    bounds = jnp.pad(jnp.minimum(ends, most), [(1, 0), (0, 0)])
    depths = round_up(jnp.diff(bounds, axis=0), depth).sum(1, dtype=jnp.int32)
    return {"sizes": depths, "bounds": bounds}


def launch_outer(
    launch: Launch, name: str, results: dict[str, Any], parts: Sequence[Part], **by_part: Any
) -> list[Any]:
    """Runs a kernel that sums over each group's rows in all parts."""
    sizes, left, _, gemms, right = zip(*((*each.dense(), d_y) for each, d_y in parts), strict=True)
    operands = by_part | {"left": left, "right": right}
    if len(parts) > 1:
        name += "_parts"
        operands |= over_parts(sizes, list(map(len, left)), BOX_LINES)
    else:
        operands = {"sizes": sizes[0]} | {key: only for key, (only,) in operands.items()}
    if _is_unrounded(*parts[0]):
        name, launch = f"{name}_unrounded", launch._replace(dtype=left[0].dtype)
    return launch(name, results, gemms=gemms, **operands)


def _weight_gradient(launch: Launch, types: list[Type], *parts: Part) -> object:
    return launch_outer(launch, "multiply_outer", {"result": types[0]}, parts)


@functools.partial(Operation, _weight_gradient)
def weight_gradient(*parts: Part) -> tuple[Array, list[Any]]:
    """That of the weights, from each part's product and cotangent, and those of their `gemm`s.

    Beside rows in half precision, float32 weights get a sum that is never rounded.
    """
    if _is_unrounded(*parts[0]):  # TF32 holds both operands exactly.
        dense = [(product.dense(), d_y) for product, d_y in parts]
        return weight_gradient(*jax.tree.map(_in_float32, dense))
    terms = [_gradients(Product.__call__, d_y, product.dense())[0] for product, d_y in parts]
    total = jax.tree.map(add_in_float32, *(term.weights for term in terms))
    return total, [term.gemm for term in terms]


def _in_float32(x: Array) -> Array:
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _is_unrounded(product: Product, cotangent: Array) -> bool:
    is_plain = not isinstance(product.weights, Quantized)
    return is_plain and jax.tree.leaves(product.weights)[0].dtype != cotangent.dtype


def _gradients(function: Callable[..., Any], cotangent: Rows, *operands: Any) -> Any:
    """XLA drops those that a caller leaves unused, and the function's own result."""
    found = jax.vjp(function, *operands)[1](cotangent)
    return jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, found)


def add_in_float32(first: Array, *others: Array) -> Array:
    return sum(others, first.astype(jnp.float32)).astype(first.dtype)
