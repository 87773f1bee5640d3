"""`apply_experts` on CPU devices. conformance/test_rounds.py holds it to both back ends."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import Ranks
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep._ops import api
from jax_ep._tools.bench.routing import recorded

# These programs take far longer to optimise than to run.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def mlp(params, rows, sizes):
    return lax.ragged_dot(jax.nn.silu(lax.ragged_dot(rows, params[0], sizes)), params[1], sizes)


def dense_mlp(params, x, ids, weights):
    gates = jnp.einsum("tk,tke->te", weights, jax.nn.one_hot(ids, len(params[0])))
    inner = jax.nn.silu(jnp.einsum("th,ehw->tew", x, params[0]))
    return jnp.einsum("te,tew,ewh->th", gates, inner, params[1])


def with_gradients(layer, params, x, ids, weights):
    y, pull_back = jax.vjp(lambda p, x, w: layer(p, x, ids, w), params, x, weights)
    return y, pull_back(jnp.cos(x))


def assert_close(found, wanted):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * np.abs(b).max(), equal_nan=False)


def on_eight_ranks(tokens, hidden):
    """The mesh, and a group of Granite's 32 experts and top-8."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:8]), ("ep",))
    group = jax_ep.Group(mesh, "ep", num_experts=32, top_k=8, hidden=hidden, max_tokens=tokens)
    return group, lambda f: jit(jax.shard_map(f, mesh=mesh, in_specs=P("ep"), out_specs=P("ep")))


def test_recorded_layers_match_the_dense_one_in_the_fewest_rounds():
    (layers, weights), capacity = recorded(), 2560  # 1.25 times the mean.
    group, on_ranks = on_eight_ranks(256, 8)
    rounds = []

    def counted_mlp(params, rows, sizes):
        jax.debug.callback(lambda rank: rounds.append(int(rank)), lax.axis_index("ep"))
        return mlp(params, rows, sizes)

    def sparse(*inputs):
        return jax_ep.apply_experts(counted_mlp, *inputs, group, capacity=capacity)

    random = np.random.default_rng(0)
    shapes = (32, 8, 4), (32, 4, 8), (2048, 8)
    *params, x = (random.standard_normal(shape, np.float32) for shape in shapes)
    ours = on_ranks(functools.partial(with_gradients, sparse))
    dense = jit(functools.partial(with_gradients, dense_mlp))
    for ids, gates in [
        *zip(layers, weights, strict=True),
        (np.full_like(layers[0], 13), weights[0]),
    ]:
        rounds.clear()
        assert_close(ours(params, x, ids, gates), dense(params, x, ids, gates))
        jax.effects_barrier()
        needed = -(-np.bincount(ids.ravel() // 4).max() // capacity)
        assert rounds.count(0) == 2 * needed - 1  # The backward pass repeats all but the first.


def test_memory_is_at_most_a_third_of_the_worst_case():
    tokens, hidden, width = 4096, 1024, 512
    group, on_ranks = on_eight_ranks(tokens, hidden)

    def worst_case(params, x, ids, weights):
        plan = jax_ep.plan(ids, group)
        rows = mlp(params, jax_ep.dispatch(x, plan), plan.group_sizes)
        return jax_ep.combine(rows, plan, weights)

    def in_rounds(*inputs):
        return jax_ep.apply_experts(mlp, *inputs, group, capacity=10 * tokens)

    def temporary_bytes(layer):
        def array(*shape, dtype=jnp.float32):
            return jax.ShapeDtypeStruct((8 * shape[0], *shape[1:]), dtype)

        params = array(4, hidden, width), array(4, width, hidden)
        inputs = array(tokens, hidden), array(tokens, 8, dtype=jnp.int32), array(tokens, 8)
        program = on_ranks(functools.partial(with_gradients, layer)).lower(params, *inputs)
        return program.compile().memory_analysis().temp_size_in_bytes

    bounded, worst = temporary_bytes(in_rounds), temporary_bytes(worst_case)
    print(f"{bounded >> 20} MiB against {worst >> 20} MiB")
    assert 3 * bounded <= worst


@pytest.mark.parametrize(
    ("shape", "check_vma"),
    [((2, 2), True), ((2, 4), False)],
    ids=["typed", "untyped, with fewer assignments than ranks"],
)
def test_gradients_under_scan_and_remat_reach_what_fn_closes_over(shape, check_vma):
    """Only one copy of the group overflows, and `fn` communicates between the copies."""
    mesh = jax.make_mesh(shape, ("copy", "ep"), devices=jax.devices()[: np.prod(shape)])
    group = jax_ep.Group(mesh, "ep", num_experts=8, top_k=1, hidden=4, max_tokens=2)

    def sparse(kernels, bias, x, ids, weights):
        two = lax.psum((ids.max() < 8).astype(jnp.int32), "copy")

        def fn(params, rows, sizes):
            one = lax.psum(jnp.isfinite(rows).all().astype(jnp.int32), "copy") // two
            return params["activation"](lax.ragged_dot(rows, params["kernels"], sizes) + bias) * one

        params = {"kernels": kernels, "activation": jnp.tanh}
        return jax_ep.apply_experts(fn, params, x, ids, weights, group, capacity=2)

    def dense(kernels, bias, x, ids, weights):
        chosen = lax.all_gather(kernels, "ep", tiled=True)[ids[:, 0]]
        return weights * jnp.tanh(jnp.einsum("th,thw->tw", x, chosen) + bias)

    specs = (P(None, "ep"), P(), P(("copy", "ep")), *[P(None, ("copy", "ep"))] * 2)

    def gradients(layer, *inputs):
        @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=specs[2], check_vma=check_vma)
        def model(kernels, bias, x, ids, weights):
            body = jax.checkpoint(lambda x, own: (x + layer(own[0], bias, x, *own[1:]), None))
            return lax.scan(body, x, (kernels, ids, weights))[0]

        with jax.set_mesh(mesh):
            return jit(jax.grad(lambda *xs: (model(*xs) ** 2).sum(), (0, 1, 2, 4)))(*inputs)

    random, tokens = np.random.default_rng(0), 2 * mesh.size
    ids = np.resize(np.arange(0, 8, 8 // shape[1]), (2, tokens, 1))
    ids[0, : tokens // 2] = 5
    shapes = (2, 8, 4, 4), (4,), (tokens, 4), ids.shape
    kernels, bias, x, weights = (random.standard_normal(shape, np.float32) for shape in shapes)
    inputs = jax.device_put(
        [kernels, bias, x, ids, weights], [NamedSharding(mesh, spec) for spec in specs]
    )
    assert_close(jax.block_until_ready(gradients(sparse, *inputs)), gradients(dense, *inputs))


def test_sums_over_rounds_are_not_rounded_to_bfloat16():
    """A round for each row. In bfloat16, 256 + 1 is 256."""
    weights = np.float32([[[256, *[1] * 16]]])
    x, scales = np.ones((1, 1, 1), jnp.bfloat16), np.ones((1, 2), jnp.bfloat16)
    with Ranks(1) as ranks:
        group = ranks.group(num_experts=1, top_k=17, hidden=1, max_tokens=1)

        def layer(scales, x, weights):
            def apply(scales, x):
                ids = np.zeros((1, 17), np.uint8)
                return jax_ep.apply_experts(
                    lambda p, rows, _: rows * p[0], scales, x, ids, weights, group, capacity=1
                )

            y, pull_back = jax.vjp(apply, scales, x)
            return y, *pull_back(x)

        assert [x.ravel()[0] for x in ranks.run(layer, scales, x, weights)] == [272] * 3


def count_rounds(ranks, ids, **options):
    """With one column of ones, which counts each token's rows."""
    group, rounds = ranks.group(num_experts=8, top_k=2, hidden=1, max_tokens=4), []

    def fn(_, rows, sizes):
        jax.debug.callback(rounds.append, sizes)
        return rows

    def layer(ids):
        return jax_ep.apply_experts(fn, None, jnp.ones((4, 1)), ids, None, group, **options)

    y = ranks.run(layer, ids)
    jax.effects_barrier()
    return y, len(rounds) / ranks.size


def test_a_capacity_below_one_block_for_each_expert_still_ends():
    with Ranks(1) as ranks:
        y, rounds = count_rounds(ranks, np.arange(8).reshape(1, 4, 2), capacity=9, alignment=4)
    assert (y == 2).all()
    assert rounds == 4


def test_vmap_over_routings_that_need_different_rounds():
    with Ranks(2) as ranks:
        group = ranks.group(num_experts=2, top_k=1, hidden=1, max_tokens=2)

        def layer(x, ids):
            return jax_ep.apply_experts(lambda _, y, __: y, None, x, ids, None, group, capacity=2)

        x, ids = ranks.small_integers(2, 2, 1), np.int32([[[[0], [1]], [[1], [1]]]] * 2)
        ranks.assert_equal(jit(ranks.mapped(jax.vmap(layer)))(x, ids), x)


def test_rounds_run_without_jit():
    with Ranks(1) as ranks:
        group = ranks.group(num_experts=1, top_k=1, hidden=1, max_tokens=2)

        def layer(x, ids):
            return jax_ep.apply_experts(lambda _, y, __: y, None, x, ids, None, group, capacity=1)

        x = ranks.small_integers(2, 1)
        ranks.assert_equal(ranks.mapped(layer)(x, np.zeros((1, 2, 1), np.int32)), x)


def test_a_failed_group_takes_one_round(monkeypatch):
    plan = api.plan

    def failed_plan(*arguments, **options):
        result = plan(*arguments, **options)
        return dataclasses.replace(result, rows_needed=result.rows_needed * 0 - 1)

    monkeypatch.setattr(api, "plan", failed_plan)
    monkeypatch.setattr(api, "dispatch_weights", lambda weights, _: weights * jnp.nan)
    with Ranks(1) as ranks:
        assert count_rounds(ranks, np.zeros((1, 4, 2), int), capacity=2)[1] == 1


@pytest.mark.parametrize(
    ("fn", "capacity", "error", "words"),
    [
        (None, 2, TypeError, "`fn` is a NoneType"),
        (lambda _, rows, __: rows, None, TypeError, "`capacity` is None"),
        (lambda _, rows, __: rows, 0, ValueError, "`capacity` is 0"),
        (lambda _, rows, sizes: (rows, sizes), 2, TypeError, "`fn` returned a tuple"),
        (lambda _, rows, __: rows[1:], 2, ValueError, r"shape \(1, 3\).* each of the 2"),
    ],
)
def test_wrong_arguments_are_refused(fn, capacity, error, words):
    group, on_ranks = on_eight_ranks(1, 3)
    layer = on_ranks(
        lambda *xs: jax_ep.apply_experts(fn, None, *xs, None, group, capacity=capacity)
    )
    with pytest.raises(error, match=words):
        layer(np.ones((8, 3), np.float32), np.zeros((8, 8), np.int32))
