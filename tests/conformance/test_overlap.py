"""Calls that travel beside other work, in CUDA graphs and among XLA's own collectives."""

import jax
import numpy as np
import pytest
from harness import Setup, layer, on_gpu
from jax import lax
from oracle import DenseLayer

SETUPS = [Setup("throughput"), Setup("latency", 1)]
IN_GRAPHS = {"xla_gpu_graph_min_graph_size": 1}


def jit(function, **options):
    return jax.jit(function, compiler_options=IN_GRAPHS if on_gpu() else {}, **options)


@pytest.mark.ranks(2, setups=SETUPS)
def test_a_thousand_graph_replays_with_new_routing(ranks):
    group = ranks.counted_group(num_experts=4, top_k=2, hidden=32, max_tokens=8)
    x, ids, weights, scales = ranks.layer_inputs(group, 8, 2, 32, rounds=(1000,))
    shared = ranks.small_integers(32, 32, dtype=np.float32)

    def step(state, x, ids, weights, scales, shared):
        n, ys = state
        y = layer(group, x[n], ids[n], weights[n], scales) + abs(x[n] @ shared)
        return n + 1, ys.at[n].set(y)

    # No buffer moves between steps, so XLA can replay its graph without recording it again.
    program = jit(ranks.mapped(step), donate_argnums=0)
    inputs = ranks.put((x, ids, weights, scales, shared))
    state = ranks.put((np.zeros(2, np.int32), np.full_like(x, np.nan)))
    for _ in range(1000):
        state = program(state, *inputs)
        if not on_gpu():
            jax.block_until_ready(state)
    expected = DenseLayer(x, ids, weights, scales).y + abs(x @ shared[:, None])
    ranks.assert_equal(state[1], expected)
    ranks.assert_ran_in_graphs(group, 1000, unchanged=True)


@pytest.mark.ranks(8, setups=SETUPS)
def test_a_training_step_with_an_fsdp_all_gather_and_a_gradient_psum(ranks):
    hidden = 16
    group = ranks.group(num_experts=2 * ranks.size, top_k=2, hidden=hidden, max_tokens=24)

    def step(shard, bias, cotangent, x, ids, weights, scales):
        @jax.checkpoint
        def model(shard, bias, weights, scales):
            h = x @ lax.all_gather(shard, "ep", tiled=True) + bias
            beside = x @ lax.all_gather(2 * shard, "ep", tiled=True)
            return layer(group, h, ids, weights, scales) + beside

        y, backward = jax.vjp(model, shard, bias, weights, scales)
        d_shard, d_bias, *others = backward(cotangent)
        return y, d_shard, lax.pcast(lax.psum(d_bias, "ep"), "ep", to="varying"), *others

    def expected(shard, bias, cotangent, x, ids, weights, scales):
        matrix = shard.reshape(hidden, hidden)
        dense = DenseLayer(x @ matrix + bias[:, None], ids, weights, scales)
        d_h, *others = dense.gradients(cotangent)
        d_matrix = np.einsum("rti,rtj->ij", x, d_h + 2 * cotangent)
        d_bias = np.broadcast_to(d_h.sum((0, 1)), bias.shape)
        return dense.y + 2 * x @ matrix, d_matrix.reshape(shard.shape), d_bias, *others

    def inputs():
        shapes = (hidden // ranks.size, hidden), (hidden,), (24, hidden)
        dense = (ranks.small_integers(*shape, dtype=np.float32) for shape in shapes)
        return *dense, *ranks.layer_inputs(group, 24, 2, hidden)

    program, steps = jit(ranks.mapped(step)), [inputs() for _ in range(5)]
    actual = [jax.block_until_ready(program(*ranks.put(each))) for each in steps]
    ranks.assert_equal(actual, [expected(*each) for each in steps])
