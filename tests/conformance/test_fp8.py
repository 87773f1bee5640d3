"""Quantising on the way, and passing quantised rows through."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import Setup

import jax_ep


def hard_values(ranks, tokens, hidden, dtype):
    """Normal values of many sizes. The first tokens begin with a special block each."""
    x = ranks.random.normal(size=(ranks.size, tokens, hidden))
    x *= 10.0 ** ranks.random.integers(-6, 4, (ranks.size, tokens, 1))
    huge = min(3e38, float(jnp.finfo(dtype).max))
    x[:, 0, :128], x[:, 1, :128] = 0, 1e-30
    x[:, 2:6, 1] = 448, -huge, np.nan, np.inf
    return x.astype(dtype)


def comparable(tree, xp):
    """Every NaN becomes one number that is no value or scale."""
    wide = jax.tree.map(lambda x: x.astype(np.float32), tree)
    return jax.tree.map(lambda x: xp.where(xp.isnan(x), np.float32(-999), x), wide)


def expected_rows(truth, x, power_of_two=False):
    values, scales = map(truth.dispatch, oracle.quantize(x, power_of_two))
    scales[~truth.is_row] = 1
    return values, scales


def test_rows_are_quantised_as_the_oracle_does(ranks, copy_path):
    group = ranks.group(num_experts=2 * ranks.size, top_k=2, hidden=2880, max_tokens=12)
    ids = ranks.expert_ids(12, 2, experts=2 * ranks.size)
    x = hard_values(ranks, 12, 2880, jnp.bfloat16)

    def send(x, ids):
        plan = jax_ep.plan(ids, group, capacity=48, alignment=4)
        options = {"power_of_two_scales": True, "column_major_scales": True}
        rows = jax_ep.dispatch_fp8(x, plan), jax_ep.dispatch_fp8(x, plan, **options)
        assert [each.dtype for each in rows[0]] == [jnp.float8_e4m3fn, jnp.float32]
        return comparable(rows, jnp)

    truth = oracle.Routing(ids, 2 * ranks.size, 48, 4)
    values, scales = expected_rows(truth, x, power_of_two=True)
    expected = expected_rows(truth, x), (values, scales.swapaxes(1, 2))
    ranks.assert_equal(ranks.run(send, x, ids), comparable(expected, np))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5,), jnp.float32),
        ((8192,), jnp.float16),
        ((9001,), jnp.bfloat16),
        ((4500,), jnp.float32),
        ((3, 130), jnp.bfloat16),
    ],
    ids=lambda value: "x".join(map(str, value)) if isinstance(value, tuple) else value.__name__,
)
def test_any_width_and_dtype_in_the_batched_layout(ranks, shape, dtype):
    group = ranks.group(num_experts=4, top_k=2, hidden=8192, max_tokens=7)
    ids = ranks.expert_ids(7, 2, experts=4)
    x = hard_values(ranks, 7, np.prod(shape), dtype).reshape(2, 7, *shape)

    def send(x, ids):
        return comparable(
            jax_ep.dispatch_fp8(x, jax_ep.plan(ids, group, capacity=9, layout="batched")), jnp
        )

    expected = expected_rows(oracle.Routing(ids, 4, 9, layout="batched"), x)
    ranks.assert_equal(ranks.run(send, x, ids), comparable(expected, np))


@pytest.mark.ranks(1, 2)
def test_padding_scales_are_one(ranks):
    group = ranks.group(num_experts=4 * ranks.size, top_k=1, hidden=256, max_tokens=130)
    ids = np.full((ranks.size, 130, 1), -1, np.int32)
    ids[-1, :, 0] = [0] + [2] * 129
    x = ranks.small_integers(130, 256)

    def send(x, ids):
        return comparable(
            jax_ep.dispatch_fp8(x, jax_ep.plan(ids, group, capacity=512, alignment=128)), jnp
        )

    truth = oracle.Routing(ids, 4 * ranks.size, 512, 128)
    assert truth.fields["counts"][0].tolist() == [1, 0, 129, 0]
    ranks.assert_equal(ranks.run(send, x, ids), comparable(expected_rows(truth, x), np))


def test_an_fp8_wire_rounds_the_rows_and_not_their_gradient(ranks):
    group = ranks.group(num_experts=2 * ranks.size, top_k=2, hidden=200, max_tokens=6)
    ids, cotangent = ranks.expert_ids(6, 2, experts=2 * ranks.size), ranks.small_integers(20, 200)
    x = ranks.random.normal(size=(ranks.size, 6, 200)).astype(jnp.bfloat16)

    def send(x, ids, cotangent):
        plan = jax_ep.plan(ids, group, capacity=20)
        rows, back = jax.vjp(lambda x: jax_ep.dispatch(x, plan, wire="fp8"), x)
        batched = jax.vmap(lambda x: jax_ep.dispatch(x, plan, wire="fp8"))(jnp.stack([2 * x, x]))
        return rows, batched[1], *back(cotangent)

    truth = oracle.Routing(ids, 2 * ranks.size, 20)
    rows = truth.dispatch(oracle.dequantize(*oracle.quantize(x), x.dtype))
    ranks.assert_equal(ranks.run(send, x, ids, cotangent), (rows, rows, truth.combine(cotangent)))


@pytest.mark.ranks(4, setups=[Setup("throughput", 2, hostile=True), Setup("latency", 2)])
@pytest.mark.parametrize(
    ("values", "scales", "block"),
    [("float8_e4m3fn", "float8_e8m0fnu", 32), ("float4_e2m1fn", "float8_e4m3fn", 16)],
    ids=["MXFP8", "NVFP4"],
)
def test_microscaled_formats_pass_through_with_their_scales(ranks, values, scales, block):
    group = ranks.group(num_experts=8, top_k=2, hidden=256, max_tokens=9)
    ids = ranks.expert_ids(9, 2, experts=8)
    codes = jnp.dtype(f"uint{jax.dtypes.itemsize_bits(values)}")
    bits = (
        ranks.random.integers(0, jnp.iinfo(codes).max + 1, (4, 9, 256)).astype(np.uint8),
        ranks.random.integers(0, 256, (4, 9, 256 // block)).astype(np.uint8),
    )

    def send(ids, bits):
        cast = jax.lax.bitcast_convert_type
        x = {"values": cast(bits[0].astype(codes), values), "scales": cast(bits[1], scales)}
        rows = jax_ep.dispatch(x, jax_ep.plan(ids, group, capacity=40))
        return cast(rows["values"], codes).astype(jnp.uint8), cast(rows["scales"], jnp.uint8)

    expected = tuple(map(oracle.Routing(ids, 8, 40).dispatch, bits))
    ranks.assert_equal(ranks.run(send, ids, bits), expected)
