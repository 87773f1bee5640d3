"""The MLP's steps against NumPy, in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from activations import ACTIVATIONS, count_halves, value_and_slopes
from harness import assert_path, on_gpu
from weight_formats import FEW, FORMATS, MANY, dequantized

from jax_ep import kernel_report, quantize
from jax_ep._core.formats import FP8_ROWS, FP8_WEIGHTS
from jax_ep._core.quantized import (
    Joined,
    Quantized,
    in_one_array,
    row_format,
    rows_for,
)
from jax_ep._experts import biases as biased
from jax_ep._experts import steps
from jax_ep._experts.activations import Activation
from jax_ep._experts.operation import operations_with
from jax_ep._experts.steps import Bias, Gate, Product
from jax_ep._experts.weights import Experts, transpose_fp8

CLAMPED, BIASES = "GPT-OSS's clamp", ("gate_up", "down")
SIZES = np.int32([130, 0, 1, 64, 0, 65])
# More tiles than a GPU has SMs, in several bands, with columns left over in every product.
LARGE = {"sizes": np.int32([4500, 0, 1, 300, 64, 2049]), "hidden": 1296, "width": 656}


def inputs(dtype, name="silu", biases=(), sizes=SIZES, hidden=144, width=48):
    """The tail is NaN."""
    random, length = np.random.default_rng(0), sizes.sum() + 70

    def normal(*shape, scale=1.0):
        return (scale * random.standard_normal(shape, np.float32)).astype(dtype)

    experts = Experts(
        normal(len(sizes), hidden, count_halves(name) * width, scale=hidden**-0.5),
        normal(len(sizes), width, hidden, scale=width**-0.5),
        normal(len(sizes), count_halves(name) * width) if "gate_up" in biases else None,
        normal(len(sizes), hidden) if "down" in biases else None,
    )
    rows, cotangent = normal(length, hidden), normal(length, hidden)
    weights = random.uniform(0.2, 1, length).astype(np.float32)
    rows[sizes.sum() :] = cotangent[sizes.sum() :] = weights[sizes.sum() :] = np.nan
    return experts, sizes, rows, weights, cotangent


def forward(activation, experts, sizes, rows, weights, expected_rows=MANY):
    gate = Gate(activation, weights, experts.gate_up_bias, row_format(experts.down))
    bias = None if experts.down_bias is None else Bias(experts.down_bias, gate.weight_on(False))
    with operations_with(expected_rows=expected_rows):
        preactivation, inner = steps.activate(Product(sizes, rows, experts.gate_up, None), gate)
        return steps.project(Product(sizes, inner, experts.down, None), bias), preactivation


@jax.jit
def both_passes(activation, experts, sizes, rows, weights, cotangent):
    y, preactivation = forward(activation, experts, sizes, rows, weights)
    up, back = (
        Product(sizes, rows, experts.gate_up, None),
        Product(sizes, cotangent, experts.down, None),
    )
    gate, bias = Gate(activation, weights, experts.gate_up_bias), experts.down_bias
    inner, d_preactivation, d_gate, _ = biased.down_gradients(back, preactivation, gate, bias)
    products = (up, d_preactivation), (back._replace(rows=inner), cotangent)
    (d_up, d_up_bias), (d_down, d_bias) = (
        biased.weight_gradient([bias], [product])
        for bias, product in zip(biased.of_products(gate, bias), products, strict=True)
    )
    d_experts = Experts(d_up, d_down, d_gate.bias if d_up_bias is None else d_up_bias, d_bias)
    return y, preactivation, steps.rows_gradient(*products[0]), d_gate.routing_weights, d_experts


forward_pass = jax.jit(forward, static_argnames="expected_rows")


@functools.partial(jax.jit, static_argnames="dtype")
def over_parts(parts, dtype):
    with operations_with(yields=True):
        sizes, left, right = parts[0]
        weights = jnp.zeros((len(sizes), left.shape[1], right.shape[1]), dtype)
        products = [(Product(sizes, left, weights, None), right) for sizes, left, right in parts]
        spread = [Bias(weights[:, 0].astype(x.dtype), jnp.float32(x[:, 0])) for _, x, _ in parts]
        return steps.weight_gradient(*products)[0], *biased.weight_gradient(spread, products)


def activation_of(name="silu", weighs_inputs=False):
    return Activation.of(ACTIVATIONS[name][0], weighs_inputs)


def assert_fused(function, *operands):
    assert not on_gpu() or "definition" not in kernel_report(function, *operands)


def one_expert(
    name, weighs_inputs, expert, rows, weights, cotangent, preactivation, quantize=lambda x: x
):
    """Some derivatives jump, so it goes on from the first product as that was rounded."""
    gate_up, down, gate_up_bias, down_bias = (0 if each is None else each for each in expert)
    before, after = (weights[:, None], 1) if weighs_inputs else (1, weights[:, None])
    value, slopes = value_and_slopes(name, before * preactivation + gate_up_bias)
    output = quantize(value) @ down + down_bias
    by_output = after * cotangent
    by_input = np.hstack([by_output @ down.T * slope for slope in slopes])
    by_weights = (by_input * preactivation if weighs_inputs else cotangent * output).sum(1)
    by_row = after * output, rows @ gate_up, before * by_input @ gate_up.T, by_weights
    by_experts = rows.T @ (before * by_input), value.T @ by_output
    return by_row, (*by_experts, by_input.sum(0), by_output.sum(0))


def in_numpy(name, weighs_inputs, experts, sizes, *by_row, **options):
    experts, by_row = jax.tree.map(lambda x: np.asarray(x, np.float64), (experts, by_row))
    groups = zip(*(np.split(x, np.cumsum(sizes))[:-1] for x in by_row), strict=True)
    results = [
        one_expert(name, weighs_inputs, jax.tree.map(lambda x, i=i: x[i], experts), *own, **options)
        for i, own in enumerate(groups)
    ]
    by_rows, by_experts = (zip(*each, strict=True) for each in zip(*results, strict=True))
    return list(map(np.concatenate, by_rows)), list(map(np.stack, by_experts))


def assert_close(found, wanted, tolerance):
    """Row by row, so that no wrong tile hides in a large array."""
    error = np.float64(np.asarray(found)[: len(wanted)]) - wanted
    scale = np.linalg.norm(wanted, axis=-1) + (np.abs(wanted).mean() if wanted.any() else 0)
    np.testing.assert_array_less(np.linalg.norm(error, axis=-1) / scale, tolerance)


def on_kernels(*values):
    return pytest.param(*values, marks=pytest.mark.kernels)


def check_both_passes(dtype, name, weighs_inputs, biases, shape, suits_hopper=True):
    activation, operands = activation_of(name, weighs_inputs), inputs(dtype, name, biases, **shape)
    assert_path(both_passes.lower(activation, *operands), suits_hopper)
    if not suits_hopper:  # Only Hopper folds the biases into the other products.
        report = kernel_report(both_passes, activation, *operands)
        assert all("biased" in line for line in report.splitlines() if "definition" in line)
    elif not (weighs_inputs and "gate_up" in biases):
        assert_fused(both_passes, activation, *operands)
    *by_row, gradients = both_passes(activation, *operands)
    by_rows, by_experts = in_numpy(name, weighs_inputs, *operands, by_row[1])
    for found, wanted in zip([*by_row, *gradients], by_rows + by_experts, strict=True):
        if found is not None:
            assert_close(found, wanted, 3 * jnp.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "name", "weighs_inputs", "biases", "shape"),
    [
        *((jnp.bfloat16, name, False, (), {}) for name in ACTIVATIONS if name != CLAMPED),
        (jnp.float16, CLAMPED, False, BIASES, {}),
        (jnp.float16, "gelu", True, BIASES, {}),
        on_kernels(jnp.bfloat16, "silu", False, (), LARGE),
        on_kernels(jnp.bfloat16, CLAMPED, False, BIASES, LARGE),
        on_kernels(jnp.bfloat16, "silu", False, BIASES, {"hidden": 256, "width": 256}),
        on_kernels(jnp.float16, "silu", True, ("down",), LARGE),
        on_kernels(jnp.float16, "ungated squared_relu", False, BIASES, LARGE),
    ],
)
def test_results_and_gradients(dtype, name, weighs_inputs, biases, shape):
    check_both_passes(dtype, name, weighs_inputs, biases, shape)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("dtype", "name"), [(jnp.bfloat16, CLAMPED), (jnp.float16, "ungated gelu")]
)
@pytest.mark.usefixtures("only_portable")
def test_other_gpus_fuse_too(dtype, name):
    check_both_passes(dtype, name, False, BIASES, {"width": 200}, suits_hopper=False)


@pytest.mark.parametrize("name", ["gelu", "relu", "ungated squared_relu", CLAMPED])
def test_nan_passes_through_an_activation(name):
    experts, sizes, rows, weights, _ = inputs(jnp.bfloat16, name)
    experts.gate_up[0, 0, 0] = np.nan
    y, _ = forward_pass(activation_of(name), experts, sizes, rows, weights)
    is_nan = np.isnan(np.float32(y)[: sizes.sum()])
    np.testing.assert_array_equal(is_nan, np.indices(is_nan.shape)[0] < sizes[0])


@pytest.mark.parametrize("portable", [False, on_kernels(True)])
def test_weights_in_two_arrays_give_the_same_bits_as_in_one(portable, request):
    if portable:
        request.getfixturevalue("only_portable")
    experts, sizes, rows, weights, cotangent = inputs(jnp.bfloat16, biases=BIASES)
    (fp8_experts, fp8_rows), _ = quantized(experts, rows)

    def in_two(x):
        if isinstance(x, Quantized):
            return dataclasses.replace(x, values=in_two(x.values))
        return Joined(x[:3], x[3:]) if x.ndim == 3 else x

    def results(lay_out):
        plain, fp8 = (Experts(*map(lay_out, each)) for each in (experts, fp8_experts))
        *by_row, gradients = both_passes(activation_of(), plain, sizes, rows, weights, cotangent)
        by_row += forward_pass(activation_of(), fp8, sizes, fp8_rows, weights)
        return [x[: sizes.sum()] for x in by_row] + list(map(in_one_array, gradients))

    for found, wanted in zip(results(in_two), results(lambda x: x), strict=True):
        assert np.isfinite(np.float32(wanted)).all()
        np.testing.assert_array_equal(np.float32(found), np.float32(wanted))


def parts_of_integers(sizes, height, width, dtype=jnp.bfloat16):
    """Their sums are exact in float32. Each part's tail is NaN."""
    random = np.random.default_rng(2)

    def rows(own, columns):
        values = random.integers(-3, 4, (sum(own), columns)).astype(np.float32)
        return np.pad(values, [(0, 9), (0, 0)], constant_values=np.nan).astype(dtype)

    return [(np.int32(own), rows(own, height), rows(own, width)) for own in sizes]


@pytest.mark.parametrize(
    ("sizes", "height", "width", "dtype"),
    [
        ([[0, 0, 3, 1], [2, 0, 0, 5], [1, 0, 4, 0]], 8, 16, jnp.float16),
        on_kernels([[0, 0, 64, 700, 1]] * 7 + [[65, 0, 0, 129, 0]], 1296, 2064, jnp.bfloat16),
        on_kernels([[0, 17, 64, 2700, 1, 33, 48, 49]], 1296, 2064, jnp.bfloat16),
    ],
)
@pytest.mark.parametrize("in_float32", [False, True])
def test_the_weights_gradient_sums_over_all_parts(sizes, height, width, dtype, in_float32):
    """The large sums are exact only if they are rounded once."""
    parts = parts_of_integers(sizes, height, width, dtype)
    dtype = jnp.float32 if in_float32 else dtype
    assert_path(over_parts.lower(parts, dtype))
    wanted = np.zeros((len(sizes[0]), height, width), np.float32)
    for own, *factors in parts:
        lefts, rights = (np.split(np.float32(x), np.cumsum(own))[:-1] for x in factors)
        wanted += [left.T @ right for left, right in zip(lefts, rights, strict=True)]
    alone, beside_the_bias, d_bias = over_parts(parts, dtype)
    assert (np.stack([alone, beside_the_bias]) == wanted.astype(dtype)).all()
    # The bias's factors are the rows' first column.
    assert (np.asarray(d_bias) == wanted[:, 0].astype(d_bias.dtype)).all()


def round_trip(x, power_of_two=False):
    pair = len(x) and oracle.quantize(np.float32(x), power_of_two)
    return oracle.dequantize(*pair, np.float32) if pair else x


def quantized(experts, rows, transposed="down"):
    """With scales that differ much from block to block, and what they stand for."""
    random, ours, plain = np.random.default_rng(1), {}, {}
    for name in ("gate_up", "down"):
        values = (20 * getattr(experts, name)).astype(jnp.float8_e4m3fn)
        blocks = len(values), *(-(-size // 128) for size in values.shape[1:])
        scales = random.uniform(0.01, 0.1, blocks).astype(np.float32)
        stored = Quantized(values, scales, FP8_WEIGHTS)
        ours[name] = transpose_fp8(values, scales) if name == transposed else stored
        factors = np.kron(scales, np.ones((128, 128)))[tuple(map(slice, values.shape))]
        plain[name] = values.astype(np.float64) * factors
    pair = oracle.quantize(rows)
    return (
        (experts._replace(**ours), Quantized(*pair, FP8_ROWS, rows.dtype)),
        (experts._replace(**plain), oracle.dequantize(*pair, np.float32)),
    )


@pytest.mark.parametrize(
    ("dtype", "name", "weighs_inputs", "biases", "shape", "transposed"),
    [
        (jnp.float16, CLAMPED, False, BIASES, {}, "gate_up"),
        (jnp.bfloat16, "ungated squared_relu", False, (), {}, "down"),
        *(
            on_kernels(jnp.bfloat16, name, False, (), {"width": 256}, "gate_up")
            for name in ACTIVATIONS
        ),
        on_kernels(jnp.bfloat16, "gelu", False, BIASES, {"width": 256}, "down"),
        on_kernels(jnp.bfloat16, "silu", False, (), LARGE, "gate_up"),
        on_kernels(jnp.float16, "silu", True, (), LARGE, "down"),
    ],
)
def test_fp8_results(dtype, name, weighs_inputs, biases, shape, transposed):
    """Where 128 does not divide the width, the up projection begins within a block of scales."""
    experts, sizes, rows, weights, cotangent = inputs(dtype, name, biases, **shape)
    (experts, rows), (plain, plain_rows) = quantized(experts, rows, transposed)
    operands = activation_of(name, weighs_inputs), experts, sizes, rows, weights
    assert_path(forward_pass.lower(*operands))
    assert_fused(forward_pass, *operands)
    y, preactivation = forward_pass(*operands)
    by_row = plain_rows, weights, cotangent, preactivation
    wanted, _ = in_numpy(name, weighs_inputs, plain, sizes, *by_row, quantize=round_trip)
    assert_close(preactivation, wanted[1], 0.005 if on_gpu() else 0.01)
    assert_close(y, wanted[0], 0.02)  # A value on a tie may round the other way.


def in_format(format, experts, rows):
    """Each column has a magnitude of its own, so a scale in the wrong place shows."""
    if format is None:
        return experts, rows
    random = np.random.default_rng(3)
    gate_up, down = (
        quantize(np.float32(x) * random.uniform(0.2, 1.5, (len(x), 1, x.shape[2])), format)
        for x in experts[:2]
    )
    return experts._replace(gate_up=gate_up, down=down), jax.jit(rows_for)(gate_up, rows)


# An odd number of runs, and columns left over. GPT-OSS's scales have rows of 90 bytes.
RAGGED = {"hidden": 160, "width": 96}
DEEP = {"sizes": np.int32([1500, 0, 1, 200]), "hidden": 2880, "width": 288}
TALL = LARGE | {"hidden": 160, "width": 672}


@pytest.mark.parametrize(
    ("format", "dtype", "name", "biases", "shape"),
    [
        ("mxfp4", jnp.bfloat16, CLAMPED, BIASES, RAGGED),
        on_kernels("mxfp4", jnp.bfloat16, CLAMPED, BIASES, DEEP),
        on_kernels("mxfp4", jnp.float16, "ungated squared_relu", (), TALL),
        on_kernels("int4", jnp.bfloat16, "ungated squared_relu", BIASES, DEEP),
        on_kernels("int4", jnp.bfloat16, "silu", (), {"hidden": 32, "width": 32}),
        on_kernels("int4", jnp.float16, "silu", (), TALL),
        on_kernels("fp8_channel", jnp.bfloat16, "silu", (), DEEP),
        on_kernels("fp8_channel", jnp.float16, "ungated gelu", BIASES, TALL),
        on_kernels("fp8_pow2", jnp.bfloat16, "silu", (), RAGGED),
    ],
)
def test_results_in_other_formats(format, dtype, name, biases, shape):
    plain, sizes, rows, weights, cotangent = inputs(dtype, name, biases, **shape)
    experts, rows = in_format(format, plain, rows)
    operands = activation_of(name), experts, sizes, rows, weights
    assert_fused(forward_pass, *operands)
    y, preactivation = forward_pass(*operands)

    is_fp8 = isinstance(rows, Quantized)
    rounded = (
        functools.partial(round_trip, power_of_two=format == "fp8_pow2") if is_fp8 else np.array
    )
    plain = Experts(*(dequantized(format, x.values, x.scales) for x in experts[:2]), *plain[2:])
    if is_fp8:
        rows = oracle.dequantize(*map(np.asarray, jax.tree.leaves(rows)), np.float32)
    by_row = rows, weights, cotangent, preactivation
    wanted, _ = in_numpy(name, False, plain, sizes, *by_row, quantize=rounded)
    assert_close(preactivation, wanted[1], 0.005 if is_fp8 else jnp.finfo(dtype).eps)
    assert_close(y, wanted[0], 0.02 if is_fp8 else 3 * jnp.finfo(dtype).eps)


@pytest.mark.kernels
@pytest.mark.parametrize("format", [None, *FORMATS])
@pytest.mark.parametrize(
    ("dtype", "name"), [(jnp.bfloat16, CLAMPED), (jnp.float16, "ungated squared_relu")]
)
def test_a_row_keeps_its_bits_in_any_batch_and_kernel(format, dtype, name):
    """The second batch lacks the first 100 rows, so its tiles differ."""
    experts, sizes, rows, weights, _ = inputs(dtype, name, BIASES, hidden=1056, width=288)
    experts, rows = in_format(format, experts, rows)

    def results(start, expected_rows):
        by_row = jax.tree.map(lambda x: np.asarray(x)[start:], (rows, weights))
        own = np.int32([sizes[0] - start, *sizes[1:]])
        found = forward_pass(activation_of(name), experts, own, *by_row, expected_rows)
        return np.hstack(found)[100 - start : own.sum()]

    wanted = results(0, MANY)
    assert np.isfinite(np.float32(wanted)).all()
    for expected_rows in (MANY, FEW):
        np.testing.assert_array_equal(results(100, expected_rows).view("u2"), wanted.view("u2"))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("rows_before", "groups_before"), [(77, 300), pytest.param(2**20 + 77, 520, id="beyond_4_gib")]
)
def test_a_group_gives_the_same_bits_wherever_it_lies(rows_before, groups_before):
    side = 2048 if rows_before > 2**20 else 256
    experts, sizes, *by_row = inputs(jnp.bfloat16, hidden=side, width=side // 2)
    (fp8_experts, fp8_rows), _ = quantized(experts, by_row[0])

    def behind(count, arrays):
        return jax.tree.map(lambda x: jnp.pad(x, [(count, 0)] + [(0, 0)] * (x.ndim - 1)), arrays)

    def results(rows, groups):
        all_sizes = behind(groups, sizes).at[0].add(rows)
        own = slice(rows, rows + sizes.sum())
        operands = behind(groups, fp8_experts), all_sizes, *behind(rows, (fp8_rows, by_row[1]))
        fp8 = [np.asarray(x[own]) for x in forward_pass(activation_of(), *operands)]
        operands = behind(groups, experts), all_sizes, *behind(rows, by_row)
        *arrays, gradients = both_passes(activation_of(), *operands)
        return fp8 + [x[own] for x in arrays] + [x[groups:] for x in gradients[:2]]

    for found, wanted in zip(results(rows_before, groups_before), results(0, 0), strict=True):
        assert np.isfinite(np.float32(wanted)).all()
        assert (np.asarray(found) == np.asarray(wanted)).all()
