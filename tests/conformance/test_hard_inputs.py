"""Inputs of the kinds that have broken other dispatch libraries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import Setup, layer
from oracle import DenseLayer, Routing

import jax_ep


def value_and_gradients(group, x, ids, weights, scales, **options):
    y, back = jax.vjp(lambda x, w, s: layer(group, x, ids, w, s, **options), x, weights, scales)
    return y, back(x)


@pytest.mark.ranks(4)
def test_idle_ranks_still_serve_their_experts(ranks):
    group = ranks.group(num_experts=8, top_k=2, hidden=128, max_tokens=16)
    one_idle = ranks.expert_ids(16, 2, experts=8)
    one_idle[2] = -1
    ranks.check_round_trip(group, [one_idle, np.full_like(one_idle, -1), one_idle], 128, 128)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("capacity", [8, 4], ids=["all kept", "four dropped"])
def test_gradients_when_all_go_to_one_expert(ranks, capacity):
    group = ranks.group(num_experts=4, top_k=1, hidden=8, max_tokens=4)
    x, ids, weights, scales = ranks.layer_inputs(group, 4, 1, 8)
    ids[:] = 0
    kept = Routing(ids, 4, capacity).is_kept
    assert kept.sum() == capacity
    weights[~kept] = np.nan
    dense = DenseLayer(x, ids, weights, scales, kept)
    actual = ranks.run(
        functools.partial(value_and_gradients, group, capacity=capacity), x, ids, weights, scales
    )
    ranks.assert_equal(actual, (dense.y, dense.gradients(x)))


@pytest.mark.ranks(2)
def test_nan_in_the_padding_stays_out_of_three_gradient_steps(ranks):
    group = ranks.group(num_experts=4, top_k=2, hidden=8, max_tokens=6)
    step = ranks.compile(functools.partial(value_and_gradients, group, alignment=8))
    scales = ranks.small_integers(2, dtype=np.float32)
    for _ in range(3):
        x, ids, weights, _ = ranks.layer_inputs(group, 6, 2, 8)
        dense = DenseLayer(x, ids, weights, scales)
        ranks.assert_equal(step(x, ids, weights, scales), (dense.y, dense.gradients(x)))
        scales = scales - np.sign(dense.gradients(x)[2])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("experts", "tokens"),
    [
        (4, [[0] * 4] * 4),
        (4, [[-1, -1], [3, -1], [-1, 0]]),
        (256, [[256, -2], [255, 2**31 - 1], [-(2**31), 0]]),
    ],
    ids=["all the same", "unused", "out of range"],
)
def test_every_id_has_a_meaning(ranks, experts, tokens):
    ids = np.array([tokens] * 2, np.int32)
    group = ranks.group(num_experts=experts, top_k=ids.shape[2], hidden=8, max_tokens=4)
    ranks.check_round_trip(group, [ids], hidden=8, capacity=32)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("hidden", "top_k", "experts", "tokens"),
    [(8, 1, 896, 4095), (72, 33, 896, 5), (2880, 10, 16, 1), (3584, 10, 896, 5), (8, 33, 2, 300)],
)
def test_no_shape_is_special(ranks, copy_path, hidden, top_k, experts, tokens):
    group = ranks.group(num_experts=experts, top_k=top_k, hidden=hidden, max_tokens=tokens)
    ids = ranks.expert_ids(tokens, top_k, experts=experts)
    ranks.check_round_trip(group, [ids], hidden, capacity=ids.size)


@pytest.mark.ranks(2)
@pytest.mark.one_node
def test_rows_may_be_empty(ranks):
    group = ranks.group(num_experts=2, top_k=2, hidden=8, max_tokens=3)

    def send(x, ids):
        plan = jax_ep.plan(ids, group, capacity=12)
        empty, rows = jax_ep.dispatch((x[:, :0], x), plan)
        return jnp.hstack([empty, rows]), jnp.hstack([jax_ep.combine(empty, plan), x])

    x, ids = ranks.small_integers(3, 8), ranks.expert_ids(3, 2, experts=2)
    ranks.assert_equal(ranks.run(send, x, ids), (Routing(ids, 2, 12).dispatch(x), x))


@pytest.mark.ranks(4, 6, 16)
def test_no_number_of_ranks_is_special(ranks):
    group = ranks.group(num_experts=3 * ranks.size, top_k=4, hidden=72, max_tokens=21)
    ranks.check_round_trip(group, [ranks.expert_ids(21, 4, experts=3 * ranks.size)], 72, 120)


@pytest.mark.ranks(2)
def test_counts_pass_one_byte(ranks):
    group = ranks.group(num_experts=2, top_k=1, hidden=8, max_tokens=257, num_sms=1)
    routings = [np.where(np.arange(257)[:, None] < n, [[[1]], [[0]]], -1) for n in (255, 256, 257)]
    ranks.check_round_trip(group, [ids.astype(np.int32) for ids in routings], 8, capacity=257)


@pytest.mark.kernels
@pytest.mark.ranks(2, setups=[Setup("throughput"), Setup("throughput", 1), Setup("latency")])
def test_rows_pass_four_gibibytes(ranks):
    tokens, hidden = 32769, 4096
    group = ranks.group(num_experts=16, top_k=8, hidden=hidden, max_tokens=tokens)

    def pattern(xp, numbers):
        return ((numbers[..., None] + xp.arange(hidden)) % 31 + 1).astype(jnp.bfloat16)

    def last_rows(numbers, ids):
        plan = jax_ep.plan(ids, group)
        rows = jax_ep.dispatch(pattern(jnp, numbers), plan, zero_tail=False)
        assert rows.size * 2 > 2**32
        y = jax_ep.combine(rows, plan)
        return jnp.where(plan.counts[-1] > 0, rows[-20:], 0), (y != 8 * pattern(jnp, numbers)).sum()

    numbers = np.arange(2 * tokens, dtype=np.int32).reshape(2, tokens)
    ids = np.tile(np.arange(8, dtype=np.int32), (2, tokens, 1))
    last = pattern(np, numbers[1, -20:])
    expected = np.stack([last, np.zeros_like(last)]), np.zeros(2, np.int32)
    ranks.assert_equal(ranks.run(last_rows, numbers, ids), expected)


@pytest.mark.ranks(2)
@pytest.mark.one_node
def test_empty_rows_may_be_weighted_while_the_counters_are_returned(ranks):
    group = ranks.group(num_experts=2, top_k=2, hidden=8, max_tokens=3)

    @jax.jit
    @ranks.mapped
    def send(x, ids, weights):
        plan = jax_ep.plan(ids, group, capacity=12)
        return jax_ep.combine(jax_ep.dispatch(x, plan), plan, weights), plan.counts

    x, ids = ranks.small_integers(3, 0), ranks.expert_ids(3, 2, experts=2)
    y, counts = send(*ranks.put((x, ids, ranks.small_integers(3, 2, dtype=np.float32))))
    assert y.shape == x.shape
    ranks.assert_equal(counts, Routing(ids, 2, 12).fields["counts"])
