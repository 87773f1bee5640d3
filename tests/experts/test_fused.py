"""The MLP's fused steps against NumPy, in float64."""

import functools
import importlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import assert_path

from jax_ep import ClampedSwiGLU, transpose_fp8
from jax_ep._experts import cuda, fused
from jax_ep._experts.activations import Gating
from jax_ep._experts.operation import yielding_sms
from jax_ep._experts.weights import BlockScaled, Experts
from jax_ep._runtime import extension

CLAMPED = Gating(ClampedSwiGLU(limit=1, alpha=2))
SIZES = np.int32([130, 0, 1, 64, 0, 65])
# More tiles than a GPU has SMs, in several bands, with columns left over in every product.
LARGE = {"sizes": np.int32([4500, 0, 1, 300, 64, 2049]), "hidden": 1296, "width": 656}


def inputs(dtype, biases=(), sizes=SIZES, hidden=144, width=48):
    """The tail is NaN."""
    random, length = np.random.default_rng(0), sizes.sum() + 70

    def normal(*shape, scale=1.0):
        return (scale * random.standard_normal(shape, np.float32)).astype(dtype)

    experts = Experts(
        normal(len(sizes), hidden, 2 * width, scale=hidden**-0.5),
        normal(len(sizes), width, hidden, scale=width**-0.5),
        normal(len(sizes), 2 * width) if "gate_up" in biases else None,
        normal(len(sizes), hidden) if "down" in biases else None,
    )
    rows, cotangent = normal(length, hidden), normal(length, hidden)
    weights = random.uniform(0.2, 1, length).astype(np.float32)
    rows[sizes.sum() :] = cotangent[sizes.sum() :] = weights[sizes.sum() :] = np.nan
    return experts, sizes, rows, weights, cotangent


def forward(gating, dtype, experts, sizes, rows, weights):
    inner, projected = fused.first_product(gating, experts, sizes, rows, weights, dtype)
    return fused.second_product(gating, experts, sizes, inner, weights, dtype), projected


@functools.partial(jax.jit, static_argnums=0)
def both_passes(gating, experts, sizes, rows, weights, cotangent):
    y, projected = forward(gating, rows.dtype, experts, sizes, rows, weights)
    inner, by_projected, by_weights, by_biases = fused.through_second_product(
        gating, experts, sizes, (weights, projected), cotangent
    )
    by_rows = fused.through_first_product(experts, sizes, by_projected)
    factors = (sizes, rows, by_projected), (sizes, inner, cotangent)
    by_kernels = (fused.gradient_of_kernels([each]) for each in factors)
    return y, projected, by_rows, by_weights, Experts(*by_kernels, *by_biases)


in_fp8 = jax.jit(forward, static_argnums=(0, 1))


@jax.jit
def over_parts(parts):
    with yielding_sms(True):
        return fused.gradient_of_kernels(parts)


def gated(gating, gate, up):
    """The activation, and its derivatives by the gate and by the up projection."""
    limit, alpha, shift = (1, 2, 1) if gating == CLAMPED else (np.inf, 1, 0)
    g, u = np.minimum(gate, limit), np.clip(up, -limit, limit) + shift
    s = 1 / (1 + np.exp(-alpha * g))
    return (
        g * s * u,
        (gate <= limit) * u * s * (1 + alpha * g * (1 - s)),
        (abs(up) <= limit) * g * s,
    )


def one_expert(gating, expert, rows, weights, cotangent, projected, quantize=lambda x: x):
    """The clamp's derivative jumps, so it goes on from the first product as that was rounded."""
    gate_up, down, gate_up_bias, down_bias = (0 if each is None else each for each in expert)
    before, after = (weights[:, None], 1) if gating.weigh_inputs else (1, weights[:, None])
    value, *slopes = gated(gating, *np.split(before * projected + gate_up_bias, 2, 1))
    output = quantize(value) @ down + down_bias
    by_output = after * cotangent
    by_input = np.hstack([by_output @ down.T * slope for slope in slopes])
    by_weights = (by_input * projected if gating.weigh_inputs else cotangent * output).sum(1)
    by_row = after * output, rows @ gate_up, before * by_input @ gate_up.T, by_weights
    by_kernels = rows.T @ (before * by_input), value.T @ by_output
    return by_row, (*by_kernels, by_input.sum(0), by_output.sum(0))


def in_numpy(gating, experts, sizes, *by_row, **options):
    experts, by_row = jax.tree.map(lambda x: np.asarray(x, np.float64), (experts, by_row))
    groups = zip(*(np.split(x, np.cumsum(sizes))[:-1] for x in by_row), strict=True)
    results = [
        one_expert(gating, jax.tree.map(lambda x, i=i: x[i], experts), *own, **options)
        for i, own in enumerate(groups)
    ]
    by_rows, by_kernels = (zip(*each, strict=True) for each in zip(*results, strict=True))
    return list(map(np.concatenate, by_rows)), list(map(np.stack, by_kernels))


def assert_close(found, wanted, tolerance):
    """Row by row, so that no wrong tile hides in a large array."""
    error = np.asarray(found, np.float64)[: len(wanted)] - wanted
    scale = np.linalg.norm(wanted, axis=-1) + (np.abs(wanted).mean() if wanted.any() else 0)
    np.testing.assert_array_less(np.linalg.norm(error, axis=-1) / scale, tolerance)


def on_kernels(*values):
    return pytest.param(*values, marks=pytest.mark.kernels)


@pytest.mark.parametrize(
    ("dtype", "gating", "biases", "shape"),
    [
        (jnp.float16, CLAMPED, ("gate_up", "down"), {}),
        on_kernels(jnp.bfloat16, Gating(), (), {}),
        on_kernels(jnp.bfloat16, Gating(), (), LARGE),
        on_kernels(jnp.bfloat16, CLAMPED, ("gate_up", "down"), LARGE),
        on_kernels(jnp.float16, Gating(weigh_inputs=True), ("down",), LARGE),
    ],
)
def test_results_and_gradients(dtype, gating, biases, shape):
    operands = inputs(dtype, biases, **shape)
    assert_path(both_passes.lower(gating, *operands))
    *by_row, gradients = both_passes(gating, *operands)
    by_rows, by_kernels = in_numpy(gating, *operands, by_row[1])
    for found, wanted in zip([*by_row, *gradients], by_rows + by_kernels, strict=True):
        if found is not None:
            assert_close(found, wanted, 3 * jnp.finfo(dtype).eps)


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
    ],
)
def test_the_kernels_gradient_sums_over_all_parts(sizes, height, width, dtype):
    """The large sums are exact only if they are rounded once."""
    parts = parts_of_integers(sizes, height, width, dtype)
    assert_path(over_parts.lower(parts))
    wanted = np.zeros((len(sizes[0]), height, width), np.float32)
    for own, *factors in parts:
        lefts, rights = (np.split(np.float32(x), np.cumsum(own))[:-1] for x in factors)
        wanted += [left.T @ right for left, right in zip(lefts, rights, strict=True)]
    assert (np.asarray(over_parts(parts)) == wanted.astype(dtype)).all()


def quantized(experts, rows, transposed="down"):
    """With scales that differ much from block to block, and what they stand for."""
    random, pairs, plain = np.random.default_rng(1), [], []
    for kernels in experts[:2]:
        blocks = len(kernels), *(-(-size // 128) for size in kernels.shape[1:])
        scales = random.uniform(0.01, 0.1, blocks).astype(np.float32)
        pairs.append(BlockScaled((20 * kernels).astype(jnp.float8_e4m3fn), scales))
        factors = np.kron(scales, np.ones((128, 128)))[tuple(map(slice, kernels.shape))]
        plain.append(pairs[-1].values.astype(np.float64) * factors)
    rows = oracle.quantize(rows)
    ours = Experts(*pairs, *experts[2:])
    ours = ours._replace(**{transposed: transpose_fp8(*getattr(ours, transposed))})
    return (ours, rows), (Experts(*plain, *experts[2:]), oracle.dequantize(*rows, np.float32))


@pytest.mark.parametrize(
    ("dtype", "gating", "biases", "shape", "transposed"),
    [
        (jnp.float16, CLAMPED, ("gate_up", "down"), {}, "gate_up"),
        on_kernels(jnp.bfloat16, Gating(), (), LARGE, "gate_up"),
        on_kernels(jnp.float16, Gating(weigh_inputs=True), (), LARGE, "down"),
    ],
)
def test_fp8_results(dtype, gating, biases, shape, transposed):
    experts, sizes, rows, weights, cotangent = inputs(dtype, biases, **shape)
    (experts, rows), (plain, plain_rows) = quantized(experts, rows, transposed)
    assert_path(in_fp8.lower(gating, dtype, experts, sizes, rows, weights))
    y, projected = in_fp8(gating, dtype, experts, sizes, rows, weights)

    def round_trip(x):
        return oracle.dequantize(*oracle.quantize(np.float32(x)), np.float32) if len(x) else x

    by_row = plain_rows, weights, cotangent, projected
    wanted, _ = in_numpy(gating, plain, sizes, *by_row, quantize=round_trip)
    assert_close(projected, wanted[1], 0.005)
    assert_close(y, wanted[0], 0.02)  # A value on a tie may round the other way.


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
        fp8 = [np.asarray(x[own]) for x in in_fp8(Gating(), jnp.bfloat16, *operands)]
        operands = behind(groups, experts), all_sizes, *behind(rows, by_row)
        *arrays, gradients = both_passes(Gating(), *operands)
        return fp8 + [x[own] for x in arrays] + [x[groups:] for x in gradients[:2]]

    for found, wanted in zip(results(rows_before, groups_before), results(0, 0), strict=True):
        assert np.isfinite(np.float32(wanted)).all()
        assert (np.asarray(found) == np.asarray(wanted)).all()


@pytest.mark.skipif(not extension.is_built(), reason="built without CUDA")
@pytest.mark.parametrize("biases", [(), ("gate_up", "down")], ids=str)
def test_the_handlers_accept_the_types_that_they_get(biases, monkeypatch):
    """On a CPU, a handler's first argument, the CUDA stream, must be the only one that it lacks."""
    handlers = importlib.import_module("jax_ep._gemm").ffi_handlers()
    for name, handler in handlers.items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu")
    calls, real = [], jax.ffi.ffi_call

    def recorded(*target):
        def call(*operands, **attributes):
            zeros = [np.zeros(x.shape, x.dtype) for x in operands]
            calls.append((target[0], lambda: real(*target)(*zeros, **attributes)))
            return real(*target)(*operands, **attributes)

        return call

    monkeypatch.setattr(jax.ffi, "ffi_call", recorded)
    paths = cuda.paths_for([types.SimpleNamespace(compute_capability="9.0")])
    monkeypatch.setattr(cuda, "paths_for", lambda _: paths)
    experts, sizes, rows, weights, _ = operands = inputs(
        jnp.bfloat16, biases, hidden=16 + 16 * len(biases)
    )
    (experts, rows), _ = quantized(experts, rows)
    for traced in (
        both_passes.trace(CLAMPED, *operands),
        both_passes.trace(CLAMPED, *inputs(jnp.float32, biases, hidden=3)),
        over_parts.trace(parts_of_integers([[1, 2]] * 3, 8 + 8 * len(biases), 8)),
        in_fp8.trace(CLAMPED, jnp.bfloat16, experts, sizes, rows, weights),
    ):
        assert "jax_ep_gemm_loops" not in traced.lower(lowering_platforms=("cuda",)).as_text(
            debug_info=True
        )
    assert {name for name, _ in calls} == set(handlers)
    for _, call in calls:
        with pytest.raises((ValueError, RuntimeError), match=r"bad operands at: 0\)"):
            jax.block_until_ready(call())
