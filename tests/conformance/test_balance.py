"""`jax_ep.balance` on devices. tests/balance/test_placement.py has the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import Setup, layer
from jax.sharding import AxisType, Mesh
from oracle import DenseLayer

import jax_ep
from jax_ep import balance
from jax_ep._tools.bench.routing import recorded


def on_every_rank(ranks, x):
    return np.stack([x] * ranks.size)


def in_slots(values, placement):
    """From an array over the experts to one over [ranks, slots], with zeros in empty slots."""
    return np.concatenate([values, np.zeros_like(values[:1])])[placement]


def summed_by_expert(values, placement):
    experts = range(placement.max() + 1)
    sums = [values[placement == expert].astype(np.float64).sum(0) for expert in experts]
    return np.stack(sums).astype(values.dtype)


@pytest.mark.ranks(8, setups=[Setup()])
def test_a_spare_slot_evens_out_unseen_granite_tokens_and_changes_no_output(ranks):
    group = ranks.group(num_experts=40, top_k=8, hidden=8, max_tokens=128)
    x, _, weights, _ = ranks.layer_inputs(group, 128, 8, 8)
    scales = np.arange(1, 33, dtype=np.float32)

    @ranks.compile
    def balanced(x, ids, weights, scales, placement):
        slots = balance.route(ids, placement, group)
        rows = jax.lax.all_gather(jax_ep.plan(slots, group).rows_needed, "ep")
        return layer(group, x, slots, weights, scales), rows

    busiest = []
    for ids in recorded()[0]:
        loads, unseen = np.bincount(ids[::2].ravel(), minlength=32), ids[1::2].reshape(8, 128, 8)
        placement = balance.place(loads, num_ranks=8, slots_per_rank=5)
        y, rows = balanced(x, unseen, weights, scales[placement], on_every_rank(ranks, placement))
        ranks.assert_equal(y, DenseLayer(x, unseen, weights, scales).y)
        rows = np.asarray(rows.addressable_data(0))
        assert rows.sum() == unseen.size
        busiest.append(rows.max() / rows.mean())
    print("busiest rank over the mean:", np.round(busiest, 3))
    assert np.median(busiest) < 1.15


@pytest.mark.ranks(3, setups=[Setup("throughput"), Setup("latency", 1)])
def test_one_program_trains_seven_experts_on_three_ranks_under_any_placement(ranks):
    group = ranks.group(num_experts=12, top_k=2, hidden=8, max_tokens=20)
    x, _, weights, _ = ranks.layer_inputs(group, 20, 2, 8)
    ids = ranks.random.integers(-3, 14, (3, 20, 2), np.int32)
    scales, traces = np.arange(1, 8, dtype=np.float32), []
    dense = DenseLayer(x, ids, weights, scales)
    invalid = ((ids < -1) | (ids >= 7)).sum((1, 2), dtype=np.int32)

    @ranks.compile
    def step(x, ids, weights, scales, old, new):
        traces.append(None)
        scales, slots = balance.move(scales, old, new, group), balance.route(ids, new, group)
        y, backward = jax.vjp(lambda scales: layer(group, x, slots, weights, scales), scales)
        gradient = balance.sum_replicas(backward(x)[0], new, group)
        return y, gradient, jax_ep.plan(slots, group).num_invalid

    padded = np.array([[0, 1, 2, -1], [3, 4, -1, -1], [-1, -1, 5, 6]], np.int32)
    loads = np.arange(7) ** 3, np.arange(7)[::-1]
    old = padded
    for new in [*(balance.place(each, num_ranks=3, slots_per_rank=4) for each in loads), padded]:
        placements = on_every_rank(ranks, old), on_every_rank(ranks, new)
        actual = step(x, ids, weights, in_slots(scales, old), *placements)
        ranks.assert_equal(actual, (dense.y, in_slots(dense.gradients(x)[2], new), invalid))
        old = new
    assert len(traces) == 1


@pytest.mark.ranks(3, setups=[Setup()])
def test_replicas_share_tokens_equally_even_if_the_routing_is_periodic(ranks):
    group = ranks.group(num_experts=6, top_k=1, hidden=8, max_tokens=600)
    placement = np.array([[0, 1], [0, 1], [0, 2]], np.int32)
    ids = on_every_rank(ranks, np.resize(np.int8([0, 1, 2, 0, -1, 2]), (600, 1)))
    shares = np.array([[200, 150], [200, 150], [200, 600]], np.int32)

    def nearly_equal(ids, shares):
        return abs(jax_ep.plan(balance.route(ids, placement, group), group).counts - shares) <= 5

    ranks.assert_equal(ranks.run(nearly_equal, ids, shares), np.ones((3, 2), bool))


@pytest.mark.ranks(4, setups=[Setup()])
@pytest.mark.parametrize("length", [144, 128, 89])
def test_replicas_share_the_tokens_at_one_position_of_each_sequence(ranks, length):
    group = ranks.group(num_experts=8, top_k=1, hidden=8, max_tokens=16 * length)
    placement = np.array([[0, 1], [0, 2], [0, 3], [0, 4]])
    ids = on_every_rank(ranks, np.sign(np.arange(16 * length, dtype=np.int32) % length)[:, None])

    def first_tokens(ids):
        return jax_ep.plan(balance.route(ids, placement, group), group).counts[0]

    ranks.assert_equal(ranks.run(first_tokens, ids), np.full(4, 16, np.int32))


@pytest.mark.ranks(8, setups=[Setup()])
def test_any_arrays_move_and_sum_on_a_group_of_several_axes(ranks):
    devices = np.array(jax.devices()[:8]).reshape(2, 2, 2)
    ranks.mesh = Mesh(devices, ("a", "b", "c"), axis_types=(AxisType.Explicit,) * 3)
    ranks.axes = ("b", "c", "a")
    group = ranks.group(("c", "a"), num_experts=12, top_k=1, hidden=8, max_tokens=1)
    plain = np.arange(8).reshape(4, 2)
    placement = np.array([[5, 5, 0], [7, -1, 5], [1, 2, 3], [6, 0, 4]])
    params = {
        "matrix": ranks.small_integers(3, 5),
        "steps": np.arange(8, dtype=np.int8),
        "fp8": ranks.small_integers(9, dtype=jnp.float8_e4m3fn),
    }
    grads = ranks.small_integers(3, 3, 5)
    grads[0, 0], grads[0, 1], grads[1, 2] = 256, 1, 1  # In bfloat16, 256 + 1 + 1 is 256.

    def calls(params, grads):
        there = balance.move(params, plain, placement, group)
        backward = jax.vjp(lambda x: balance.move(x, plain, placement, group), params["matrix"])[1]
        return {
            "there": there,
            "back": balance.move(there, placement, plain, group),
            "summed": balance.sum_replicas(grads, placement, group),
            "transposed": backward(jnp.sign(grads))[0],
            "unknown": jnp.isnan(balance.move(params["matrix"], plain, plain + 1, group)[:, 0, 0]),
        }

    def in_both_copies(tree, placement):
        return jax.tree.map(lambda x: np.concatenate([in_slots(x, placement)] * 2), tree)

    def sums(grads, into):
        copies = np.split(grads, 2)
        return np.concatenate([in_slots(summed_by_expert(x, placement), into) for x in copies])

    summed = sums(grads, placement)
    summed[1::4, 1] = grads[1::4, 1]  # An empty slot keeps what it had.
    expected = {
        "there": in_both_copies(params, placement),
        "back": in_both_copies(params, plain),
        "summed": summed,
        "transposed": sums(np.sign(grads), plain),
        "unknown": in_both_copies(np.arange(8) == 7, plain),
    }
    ranks.assert_equal(ranks.run(calls, in_both_copies(params, plain), grads), expected)


@pytest.mark.ranks(8, setups=[Setup()])
def test_replicas_get_the_same_bits_when_the_sum_is_rounded(ranks):
    group = ranks.group(num_experts=16, top_k=1, hidden=8, max_tokens=1)
    placement = np.array([[0, 1], [1, 0]] * 4)
    grads = ranks.random.normal(size=(8, 2, 100)).astype(np.float32)
    sums = summed_by_expert(grads, placement).astype(np.float32)

    def compare(grads):
        everywhere = jax.lax.all_gather(balance.sum_replicas(grads, placement, group), "ep")
        same = everywhere == everywhere[0][placement]
        return same & (abs(everywhere - sums[placement]) < 1e-5)

    ranks.assert_equal(ranks.run(compare, grads), np.ones((8, 8, 2, 100), bool))
