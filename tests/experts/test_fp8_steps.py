"""The steps of training in FP8, against NumPy."""

import dataclasses
import functools

import fp8_model
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import on_gpu
from moe_models import make_group, make_mesh, normal

import jax_ep
from jax_ep._core.formats import FP8_ROWS, FP8_WEIGHTS
from jax_ep._core.quantized import Joined, encode_rows, in_one_array
from jax_ep._experts import fp8_columns, fp8_training, steps
from jax_ep._experts.activations import Activation
from jax_ep.moe import Layer

BF16, F16, F32, FP8 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn
SIZES = np.int32([130, 0, 1, 256, 0, 65])
round_columns = jax.jit(fp8_columns.round_columns)
round_weights = functools.partial(fp8_training.round_weights, format=FP8_WEIGHTS, twice=True)


def on_kernels(*values):
    return pytest.param(*values, marks=pytest.mark.kernels)


def run_fused(function, *operands):
    assert not on_gpu() or "definition" not in jax_ep.kernel_report(function, *operands)
    return jax.jit(function)(*operands)


def with_nan_tail(x, dtype):
    return np.pad(x, [(0, 70), (0, 0)], constant_values=np.nan).astype(dtype)


def gradient_rounded(x, height, width):
    return fp8_model.rounded(np.float32(x), height, width, smallest=1e-28, power_of_two=True)


def in_blocks(rows, sizes):
    """Each group, padded with zeros to whole blocks."""
    groups = np.split(np.float32(rows), np.cumsum(sizes))[:-1]
    return np.vstack([np.pad(each, [(0, -len(each) % 128), (0, 0)]) for each in groups])


def assert_columns(found, rows, sizes=SIZES):
    wanted = gradient_rounded(in_blocks(rows, sizes), 128, 1)
    np.testing.assert_array_equal(np.float32(found.widen())[: len(wanted)], wanted)


@pytest.mark.parametrize("dtype", [BF16, on_kernels(F16), on_kernels(F32)])
def test_a_trainer_s_weights_have_the_bits_of_a_server_s(dtype):
    """Half precision has many quotients near a tie, which an inexact division would tip."""
    weights = (normal(9, 272, 400) * np.exp(2 * normal(9, 1, 1))).astype(dtype)
    weights[0, :128, :128] = 0
    transposed, plain = run_fused(round_weights, weights)
    alone, _ = run_fused(functools.partial(round_weights, twice=False), weights)
    blocks = np.pad(np.float32(weights), [(0, 0), (0, 112), (0, 112)]).reshape(9, 3, 128, 4, 128)
    scales = np.maximum(abs(blocks).max((2, 4)), np.float32(1e-4)) * np.float32(1 / 448)
    values = (blocks * (1 / scales)[:, :, None, :, None]).reshape(9, 384, 512)[:, :272, :400]
    for each in (plain, transposed, alone, jax_ep.quantize(weights, "fp8")):
        found = [x.mT if each.transposed else x for x in jax.device_get((each.values, each.scales))]
        np.testing.assert_array_equal(found[0].view("u1"), values.astype(FP8).view("u1"))
        np.testing.assert_array_equal(found[1], scales)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_stays_so(bad):
    x = normal(128, 144).astype(BF16)
    x[3, 130] = bad
    weights = jax.jit(round_weights)(x[None])
    columns = round_columns(np.int32([128]), x).widen()
    rows = jax.jit(fp8_training.round_cotangent)(x).dequantize()
    for found in (*(each.dequantize()[0] for each in weights), columns, rows):
        assert np.isnan(np.float32(found)[3, 130])
        assert np.isfinite(np.float32(found)[:128, :128]).all()


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 2.0**-60), on_kernels(F16, 2.0**-12)])
def test_small_cotangents_are_rounded_by_rows_and_by_columns(dtype, size):
    rows = with_nan_tail(size * normal(452, 144) * np.exp(normal(452, 1) + normal(144)), dtype)
    assert_columns(run_fused(fp8_columns.round_columns, SIZES, rows), rows)
    by_rows = run_fused(fp8_training.round_cotangent, rows)
    widened = np.asarray(by_rows.dequantize())[:452]
    np.testing.assert_array_equal(widened, gradient_rounded(rows[:452], 1, 128))
    assert_columns(run_fused(fp8_columns.round_columns, SIZES, by_rows), widened)


def test_rows_with_any_scales_are_rounded_again_by_columns():
    rows = jax.jit(encode_rows)(with_nan_tail(normal(452, 144), BF16), FP8_ROWS)
    assert_columns(round_columns(SIZES, rows), rows.dequantize())


@pytest.mark.parametrize(
    ("sizes", "height", "width", "dtype"),
    [
        ([SIZES], 16, 24, BF16),
        ([[0, 0, 3, 129], [2, 0, 0, 5]], 8, 16, F16),
        on_kernels([[2500, 0, 1, 128]], 1296, 1304, F32),
        on_kernels([[0, 0, 128, 300, 1]] * 7 + [[129, 0, 0, 64, 0]], 328, 2064, BF16),
    ],
)
def test_the_weights_gradient_takes_each_block_s_scales(sizes, height, width, dtype):
    """The values are so short that even the tensor cores' sums of FP8 are exact."""
    random = np.random.default_rng(0)

    def rows(own, columns):
        sizes = np.repeat(2.0 ** random.integers(-2, 2, (sum(own) // 16 + 1, columns)), 16, 0)
        return with_nan_tail(random.integers(-1, 2, (sum(own), columns)) * sizes[: sum(own)], BF16)

    parts = [(np.int32(own), rows(own, height), rows(own, width)) for own in sizes]
    wanted = np.zeros((len(sizes[0]), height, width), np.float32)
    for own, *factors in parts:
        lefts, rights = (np.split(np.float32(x), np.cumsum(own))[:-1] for x in factors)
        wanted += [left.T @ right for left, right in zip(lefts, rights, strict=True)]

    def gradient(parts):
        like = jnp.zeros(wanted.shape, dtype)
        rounded = ((own, *(round_columns(own, x) for x in pair)) for own, *pair in parts)
        return in_one_array(fp8_columns.weight_gradient(Joined(like[:3], like[3:]), *rounded))

    np.testing.assert_array_equal(run_fused(gradient, parts), wanted.astype(dtype), strict=True)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("dtype", "function", "width", "has_bias"),
    [
        (BF16, jax.nn.silu, 384, False),
        (BF16, jax_ep.ClampedSwiGLU(limit=1.5), 208, True),
        (F16, jax_ep.Ungated(jax.nn.gelu), 208, False),
    ],
)
def test_one_pass_rounds_what_the_plain_backward_step_gives(dtype, function, width, has_bias):
    """With the identity for weights, that step's cotangent is the activation's."""
    activation = Activation.of(function)
    bias = normal(6, activation.halves * width).astype(dtype) if has_bias else None
    gate = steps.Gate(activation, with_nan_tail(normal(452, 1), F32)[:, 0], bias)
    d_inner = with_nan_tail(normal(452, width) * np.exp(normal(452, 1)), dtype)
    preactivation = with_nan_tail(normal(453, activation.halves * width)[1:], dtype)
    back = steps.Product(SIZES, d_inner, np.tile(np.eye(width, dtype=dtype), (6, 1, 1)), None)
    inner, d_preactivation, d_gate = jax.jit(steps.down_backward)(back, preactivation, gate)
    found = run_fused(fp8_training.activation_backward, SIZES, d_inner, preactivation, gate)
    assert_columns(found[0], inner)
    assert_columns(found[1].columns, d_preactivation)
    wanted = gradient_rounded(d_preactivation[:452], 1, 128)
    np.testing.assert_array_equal(found[1].rows.dequantize()[:452], wanted)
    np.testing.assert_array_equal(found[2].routing_weights[:452], d_gate.routing_weights[:452])
    np.testing.assert_array_equal(found[2].bias, d_gate.bias)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("width", "parts", "param_dtype", "copies"), [(256, 1, F32, 2), (144, 2, BF16, 1)]
)
def test_a_layer_has_a_server_s_bits_and_the_model_s_gradients(
    width, parts, param_dtype, copies, monkeypatch
):
    if copies == 2:
        monkeypatch.setattr(fp8_training, "_ROWS_FOR_A_SECOND_COPY", 0)
    ids, d_y, x, weights, gate_up, down = fp8_model.inputs(width=width)
    group = make_group(make_mesh(ep=1), num_experts=4, hidden=144, max_tokens=300)
    trainer = Layer(group, width, dtype=BF16, param_dtype=param_dtype, compute="fp8", parts=parts)
    server = dataclasses.replace(trainer, compute=None, quantized="fp8")
    params, state = trainer.load(
        {"router_kernel": normal(144, 4), "gate_up": gate_up, "down": down}
    )
    x, d_y = x.astype(BF16), d_y.astype(BF16)

    def step(params, x, weights):
        def forward(params, x, weights):
            return trainer(params, state, x, expert_ids=ids, weights=weights)[0]

        y, pull_back = jax.vjp(forward, params, x, weights)
        return y, pull_back(d_y)

    y, (d_params, *d_batch) = run_fused(step, params, x, weights)
    served = jax.jit(lambda p: server(*server.load(p), x, expert_ids=ids, weights=weights)[0])
    np.testing.assert_array_equal(y, served(params | state))
    matrices = [np.float32(params[name]) for name in ("gate_up", "down")]
    by_part = [
        fp8_model.model(*(np.float32(a) if a.dtype == BF16 else a for a in own), *matrices, BF16)
        for own in ([a[i::parts] for a in (ids, d_y, x, weights)] for i in range(parts))
    ]
    _, d_x, d_weights, *d_matrices = zip(*by_part, strict=True)
    wanted = (
        *(np.stack(each, 1).reshape(300, -1) for each in (d_x, d_weights)),
        *map(sum, d_matrices),
    )
    fp8_model.assert_near((*d_batch, d_params["gate_up"], d_params["down"]), wanted, 0.012)
