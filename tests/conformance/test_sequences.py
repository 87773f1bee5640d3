"""Many calls with nothing between them: no stale buffer, early flag or change of bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import Setup, delay, layer, on_gpu, scale_by_expert
from jax import lax
from oracle import DenseLayer

import jax_ep
from jax_ep._runtime import tuning


def in_graphs():
    return {"compiler_options": {"xla_gpu_graph_min_graph_size": 1}} if on_gpu() else {}


@pytest.mark.ranks(4)
def test_a_thousand_rounds_with_one_rank_delayed(ranks, copy_path):
    group = ranks.group(num_experts=8, top_k=2, hidden=256, max_tokens=16, num_sms=1)
    inputs = ranks.layer_inputs(group, 16, 2, 256, jnp.bfloat16, rounds=(1000,))
    steps = ranks.random.integers(0, 4, (4, 1000), np.int32) * np.int32([[0], [1], [0], [0]])

    def rounds(x, ids, weights, scales, steps):
        def one(x, ids, weights, steps):
            return layer(group, delay(x, steps), ids, delay(weights, 3 - steps), scales)

        return lax.map(lambda each: one(*each), (x, ids, weights, steps))

    ranks.assert_equal(ranks.run(rounds, *inputs, steps), DenseLayer(*inputs).y)


@pytest.mark.ranks(4)
def test_one_rank_floods_another_a_thousand_times(ranks, copy_path):
    tokens, hidden, runs = (1024, 7168, 1000) if on_gpu() else (64, 512, 10)
    runs = 20 if ranks.setup.ranks_per_node else runs
    group = ranks.group(num_experts=256, top_k=2, hidden=hidden, max_tokens=tokens)
    # Rank 0 sends to its own experts 0 and 1 in even runs, and to rank 1's in odd ones.
    ids = np.full((4, tokens, 2), -1, np.int32)
    ids[0] = 0, 1

    def wrong_values(x, ids):
        def run(number):
            plan = jax_ep.plan(
                jnp.where(ids < 0, -1, ids + number % 2 * 64), group, capacity=2 * tokens
            )
            fresh = x + (number % 61).astype(x.dtype)
            y = jax_ep.combine(jax_ep.dispatch(fresh, plan, zero_tail=False), plan)
            return (y != jnp.where(ids[:, :1] < 0, 0, 2 * fresh)).sum()

        return lax.map(run, jnp.arange(runs))

    actual = ranks.run(wrong_values, ranks.small_integers(tokens, hidden), ids)
    ranks.assert_equal(actual, np.zeros((4, runs), np.int32))


@pytest.mark.ranks(3)
def test_calls_interleave_in_any_order(ranks):
    group = ranks.group(num_experts=6, top_k=2, hidden=32, max_tokens=40, num_sms=2)
    inputs = [ranks.layer_inputs(group, 40, 2, 32) for _ in range(5)]

    def interleaved(*inputs):
        plans = [jax_ep.plan(ids, group) for _, ids, _, _ in inputs]
        rows, ys, last = {}, {}, inputs[0][0]
        for i in (0, 1, 2):
            x, _ = lax.optimization_barrier((inputs[i][0], last))
            last = rows[i] = scale_by_expert(jax_ep.dispatch(x, plans[i]), plans[i], inputs[i][3])
        for i in (2, 0, 1):
            mine, _ = lax.optimization_barrier((rows[i], last))
            last = ys[i] = jax_ep.combine(mine, plans[i], inputs[i][2])
        return [ys[0], ys[1], ys[2]]

    expected = [DenseLayer(*each).y for each in inputs]
    ranks.assert_equal(ranks.run(interleaved, *inputs[:3]), expected[:3])
    ranks.assert_equal(
        ranks.run(lambda *all_: [layer(group, *each) for each in all_], *inputs), expected
    )


@pytest.mark.ranks(3)
def test_programs_of_different_sizes_share_a_group(ranks):
    group = ranks.group(num_experts=6, top_k=2, hidden=32, max_tokens=8)
    program = jax.jit(ranks.mapped(functools.partial(layer, group)))
    inputs = [ranks.layer_inputs(group, tokens, 2, 32) for tokens in (8, 1, 4, 1) * 2]
    ranks.assert_equal(
        [program(*ranks.put(each)) for each in inputs], [DenseLayer(*each).y for each in inputs]
    )


@pytest.mark.ranks(3)
def test_dispatches_follow_each_other_with_credits_in_flight(ranks):
    group = ranks.group(num_experts=3, top_k=1, hidden=4096, max_tokens=50, num_sms=1)
    ids = np.int32([1, 2, 0]).reshape(3, 1, 1).repeat(50, axis=1)

    def pass_round(x, ids):
        plan = jax_ep.plan(ids, group, capacity=50)
        return functools.reduce(lambda x, _: jax_ep.dispatch(x, plan), range(20), x)

    x = ranks.small_integers(50, 4096)
    ranks.assert_equal(ranks.run(pass_round, x, ids), np.roll(x, 20, axis=0))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("calls", [1, 2, 3])
def test_a_graph_replays_with_new_routing(ranks, calls):
    group = ranks.counted_group(num_experts=4, top_k=2, hidden=16, max_tokens=6)

    def first_calls(x, ids):
        plan = jax_ep.plan(ids, group, capacity=24)
        rows = jax_ep.dispatch(x, plan)
        return [plan.counts, rows.sum(0), jax_ep.combine(rows, plan)][calls - 1]

    def expected(x, ids):
        at = [ids // 2 == rank for rank in range(2)]
        return [
            np.bincount(ids[ids >= 0], minlength=4).reshape(2, 2).astype(np.int32),
            np.stack([(x * here.sum(-1, np.float32)[..., None]).sum((0, 1)) for here in at]),
            x * (ids >= 0).sum(-1, np.float32)[..., None],
        ][calls - 1]

    program = ranks.compile(first_calls, **in_graphs())
    inputs = [ranks.layer_inputs(group, 6, 2, 16)[:2] for _ in range(100)]
    truth = [expected(*each) for each in inputs]
    ranks.assert_equal([program(*each) for each in inputs], truth)

    in_scan = ranks.compile(lambda *xs: lax.map(lambda each: first_calls(*each), xs), **in_graphs())
    ranks.assert_equal(
        in_scan(*(np.stack(xs, 1) for xs in zip(*inputs, strict=True))), np.stack(truth, 1)
    )
    ranks.assert_ran_in_graphs(group, 100)


@pytest.mark.kernels
@pytest.mark.ranks(2)
@pytest.mark.parametrize("bits", [32, 39, 40])
def test_the_call_counter_passes_powers_of_two(ranks, bits):
    with tuning.override(calls_made=2**bits - 3):
        group = ranks.group(num_experts=4, top_k=2, hidden=16, max_tokens=80, num_sms=1)
    ranks.check_round_trip(group, [ranks.expert_ids(80, 2, experts=4) for _ in range(3)], 16, 320)


def _inexact_inputs(ranks, group, tokens):
    x, ids, weights, scales = ranks.layer_inputs(group, tokens, 4, 64, jnp.bfloat16)
    return (
        x,
        ids,
        ranks.random.normal(size=weights.shape).astype(np.float32),
        scales / np.float32(7),
    )


@pytest.mark.ranks(4)
def test_random_delays_change_no_bit(ranks):
    group = ranks.group(num_experts=8, top_k=4, hidden=64, max_tokens=64)
    inputs = _inexact_inputs(ranks, group, 64)

    def changed_values(x, ids, weights, scales, steps):
        ys = lax.map(
            lambda n: layer(group, delay(x, n[0]), delay(ids, n[1]), delay(weights, n[2]), scales),
            steps,
        )
        return (ys != ys[0]).sum()

    steps = ranks.random.integers(0, 6, (4, 100, 3), np.int32)
    ranks.assert_equal(ranks.run(changed_values, *inputs, steps), np.zeros(4, np.int32))


@pytest.mark.ranks(4, setups=[Setup("throughput")])
def test_taking_a_gradient_changes_no_bit_of_the_result(ranks):
    group = ranks.group(num_experts=8, top_k=4, hidden=64, max_tokens=64)
    inputs = _inexact_inputs(ranks, group, 64)

    def with_gradient(x, ids, weights, scales):
        return jax.vjp(lambda w: layer(group, x, ids, w, scales), weights)[0]

    plain = ranks.run(functools.partial(layer, group), *inputs)
    ranks.assert_equal(ranks.run(with_gradient, *inputs), plain)


@pytest.mark.kernels
@pytest.mark.ranks(3)
def test_tuning_changes_no_bit(ranks):
    def make(num_sms, **settings):
        with tuning.override(**settings):
            return ranks.group(num_experts=6, top_k=4, hidden=64, max_tokens=200, num_sms=num_sms)

    groups = [
        *map(make, (2, 3, 8, 21)),
        make(2, bulk_copies=False),
        make(1, dispatch_ring_bytes=2**14, combine_ring_bytes=2**14),
    ]
    first, *others = ranks.run(
        lambda *xs: [layer(group, *xs) for group in groups], *_inexact_inputs(ranks, groups[0], 200)
    )
    ranks.assert_equal(others, [first] * len(others))


@pytest.mark.ranks(2, 8, setups=[Setup("throughput"), Setup("latency", 1)])
def test_an_all_gather_runs_beside_the_calls(ranks):
    group = ranks.group(num_experts=2 * ranks.size, top_k=2, hidden=512, max_tokens=64)
    inputs, other = ranks.layer_inputs(group, 64, 2, 512), ranks.small_integers(4096)
    program = ranks.compile(lambda other, *xs: (lax.all_gather(other, "ep"), layer(group, *xs)))
    expected = np.stack([other] * ranks.size), DenseLayer(*inputs).y
    ranks.assert_equal([program(other, *inputs) for _ in range(10)], [expected] * 10)
