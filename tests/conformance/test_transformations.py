"""The calls under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import layer, scale_by_expert
from jax import lax
from oracle import DenseLayer, Routing

import jax_ep

T, K, H, L = 7, 3, 16, 2


@pytest.fixture
def group(ranks):
    return ranks.group(num_experts=L * ranks.size, top_k=K, hidden=H, max_tokens=T)


@pytest.fixture
def inputs(ranks, group):
    return ranks.layer_inputs(group, T, K, H)


def gradients(function, x, ids, weights, scales, cotangent):
    return jax.vjp(lambda x, w, s: function(x, ids, w, s), x, weights, scales)[1](cotangent)


def test_dispatch_and_combine_are_each_others_transpose(ranks, group, inputs):
    x, ids, weights, _ = inputs
    rows = ranks.small_integers(15, H, dtype=np.float32)
    values = ranks.small_integers(15, dtype=np.float32)

    def transposes(x, ids, weights, rows, values):
        plan = jax_ep.plan(ids, group, capacity=15)
        collect = jax.linear_transpose(lambda w: jax_ep.dispatch_weights(w, plan), weights)
        return (
            jax.linear_transpose(lambda x: jax_ep.dispatch(x, plan), x)(rows),
            jax.linear_transpose(lambda rows: jax_ep.combine(rows, plan), rows)(x),
            jax.linear_transpose(collect, values)((weights,)),
        )

    truth = Routing(ids, L * ranks.size, 15)
    expected = (truth.combine(rows),), (truth.dispatch(x),), (truth.dispatch_weights(weights),)
    ranks.assert_equal(ranks.run(transposes, x, ids, weights, rows, values), expected)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_gradients_match_the_dense_layer(ranks, group, inputs, wrap):
    cotangent = ranks.small_integers(T, H, dtype=np.float32)
    function = wrap(functools.partial(layer, group, capacity=20, alignment=2))
    actual = ranks.run(functools.partial(gradients, function), *inputs, cotangent)
    kept = Routing(inputs[1], L * ranks.size, 20, 2).is_kept
    ranks.assert_equal(actual, DenseLayer(*inputs, kept).gradients(cotangent))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.one_node
def test_gradients_taken_outside_shard_map(ranks, group, inputs, check_vma):
    cotangent = ranks.small_integers(T, H, dtype=np.float32)
    function = ranks.mapped(functools.partial(layer, group), check_vma=check_vma)
    actual = jax.jit(functools.partial(gradients, function))(*ranks.put((*inputs, cotangent)))
    ranks.assert_equal(actual, DenseLayer(*inputs).gradients(cotangent))


@pytest.mark.one_node
def test_scaling_by_dispatched_weights_gives_the_same_gradients(ranks, group, inputs):
    def scaled_first(x, ids, weights, scales):
        plan = jax_ep.plan(ids, group)
        rows = jax_ep.dispatch(x, plan) * jax_ep.dispatch_weights(weights, plan)[:, None]
        return jax_ep.combine(scale_by_expert(rows, plan, scales), plan)

    cotangent = ranks.small_integers(T, H, dtype=np.float32)
    actual = ranks.run(functools.partial(gradients, scaled_first), *inputs, cotangent)
    ranks.assert_equal(actual, DenseLayer(*inputs).gradients(cotangent))


def test_forward_mode_and_second_derivatives(ranks, group, inputs):
    x, ids, weights, scales = inputs
    dx, _, dw, _ = ranks.layer_inputs(group, T, K, H)
    cotangent = ranks.small_integers(T, H, dtype=np.float32)

    def derivatives(x, ids, weights, scales, dx, dw, cotangent):
        def function(x, weights):
            return layer(group, x, ids, weights, scales)

        def first(x, weights):
            return jax.vjp(function, x, weights)[1](cotangent)

        return {
            "jvp": jax.jvp(function, (x, weights), (dx, dw))[1],
            "jvp of vjp": jax.jvp(first, (x, weights), (dx, dw))[1],
            "vjp of vjp": jax.vjp(first, x, weights)[1]((dx, dw)),
        }

    # The layer is linear in each of the two, and its Hessian is symmetric.
    along_x, along_weights = DenseLayer(dx, ids, weights, scales), DenseLayer(x, ids, dw, scales)
    second = along_weights.gradients(cotangent)[0], along_x.gradients(cotangent)[1]
    expected = {"jvp": along_x.y + along_weights.y, "jvp of vjp": second, "vjp of vjp": second}
    ranks.assert_equal(ranks.run(derivatives, *inputs, dx, dw, cotangent), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("dtype", "width"), [(jnp.bfloat16, 8200), (jnp.float16, 11), (jnp.float32, 1152)]
)
def test_the_backward_pass_of_combine_for_any_row(ranks, dtype, width):
    """The first row travels in two pieces. What padding holds reaches no gradient."""
    options = {"hidden": width, "dtype": dtype, "max_tokens": T}
    group = ranks.group(num_experts=L * ranks.size, top_k=K, **options)
    _, ids, weights, _ = ranks.layer_inputs(group, T, K, H)
    y, x = (ranks.small_integers(T, width, dtype=dtype) for _ in range(2))
    truth = Routing(ids, L * ranks.size, 15)
    is_filled = truth.dispatch_weights(np.ones_like(weights)) > 0
    rows = np.where(is_filled[..., None], truth.dispatch(x), np.array(np.nan, dtype))

    def backward(y, ids, weights, rows):
        plan = jax_ep.plan(ids, group, capacity=15)
        _, in_both = jax.vjp(lambda r, w: jax_ep.combine(r, plan, w), rows, weights)
        _, in_rows = jax.vjp(lambda r: jax_ep.combine(r, plan, weights), rows)
        _, in_weights = jax.vjp(lambda w: jax_ep.combine(rows, plan, w), weights)
        again = jax.linear_transpose(in_both, y)((jnp.zeros_like(rows), weights))
        return in_both(y), (*in_rows(y), *in_weights(y)), again

    scaled = (truth.dispatch(y) * truth.dispatch_weights(weights)[..., None]).astype(dtype)
    dots = (y.astype(np.float32) * x.astype(np.float32)).sum(-1, keepdims=True) * truth.is_kept
    gain = (weights * truth.is_kept).sum(-1, keepdims=True)
    expected = (scaled, dots), (scaled, dots), ((x * gain).astype(dtype),)
    ranks.assert_equal(ranks.run(backward, y, ids, weights, rows), expected)


def test_gradients_through_scan_with_checkpoint(ranks, group):
    x, ids, weights, scales = ranks.layer_inputs(group, T, K, H, rounds=(3,))
    x, cotangent = x[:, 0], x[:, 1]

    def stack(x, ids, weights, scales):
        step = jax.checkpoint(lambda x, routing: (layer(group, x, *routing, scales), None))
        return lax.scan(step, x, (ids, weights))[0]

    gain = np.prod(DenseLayer(x[:, None], ids, weights, scales).gain, axis=1)
    actual = ranks.run(functools.partial(gradients, stack), x, ids, weights, scales, cotangent)
    ranks.assert_equal(actual[0], (cotangent * gain).astype(np.float32))


@pytest.mark.one_node
def test_while_loop_reuses_a_plan(ranks, group, inputs):
    def thrice(x, ids, weights, scales):
        def step(state):
            count, x, plan = state
            rows = scale_by_expert(jax_ep.dispatch(x, plan), plan, scales)
            return count + 1, jax_ep.combine(rows, plan, weights), plan

        return lax.while_loop(lambda state: state[0] < 3, step, (0, x, jax_ep.plan(ids, group)))[1]

    expected = (inputs[0] * DenseLayer(*inputs).gain ** 3).astype(np.float32)
    ranks.assert_equal(ranks.run(thrice, *inputs), expected)


@pytest.mark.parametrize(
    "axes", [(0, None, None), (None, None, 0), (0, 0, 0)], ids=["x", "weights", "all"]
)
@pytest.mark.one_node
def test_vmap_of_values_and_gradients(ranks, group, axes):
    *batched, scales = ranks.layer_inputs(group, T, K, H, rounds=(2,))
    arguments = [x[:, 0] if axis is None else x for x, axis in zip(batched, axes, strict=True)]

    def both(x, ids, weights, scales):
        y = layer(group, x, ids, weights, scales)
        return y, gradients(functools.partial(layer, group), x, ids, weights, scales, x)

    def expected(i):
        one = [x[:, 0 if axis is None else i] for x, axis in zip(batched, axes, strict=True)]
        return DenseLayer(*one, scales).y, DenseLayer(*one, scales).gradients(one[0])

    actual = ranks.run(jax.vmap(both, (*axes, None)), *arguments, scales)
    ranks.assert_equal(actual, jax.tree.map(lambda *xs: np.stack(xs, 1), expected(0), expected(1)))


@pytest.mark.ranks(2)
@pytest.mark.one_node
def test_the_gradient_of_a_replicated_input_is_summed_over_ranks(ranks, group, inputs):
    _, ids, weights, scales = inputs
    x = np.ones((T, H), np.float32)

    def gradient(ids, weights, scales):
        return jax.grad(lambda x: layer(group, x, ids, weights, scales).sum())(jnp.asarray(x))

    total = DenseLayer(np.stack([x, x]), ids, weights, scales).y.sum(0)
    ranks.assert_equal(ranks.run(gradient, ids, weights, scales), np.stack([total, total]))


@pytest.mark.ranks(2)
@pytest.mark.one_node
def test_a_pytree_has_gradients_only_where_they_are_asked_for(ranks, group, inputs):
    x, ids, _, _ = inputs

    def gradient(x, ids):
        plan = jax_ep.plan(ids, group, capacity=6 * T)

        def send(narrow):
            return jax_ep.dispatch((ids, narrow, x), plan)[1].astype(jnp.float32).sum()

        return jax.grad(send)(x.astype(jnp.float8_e4m3fn)).astype(jnp.float32)

    ranks.assert_equal(
        ranks.run(gradient, x, ids), np.ones_like(x) * (ids >= 0).sum(-1, np.float32)[..., None]
    )


@pytest.mark.ranks(2)
@pytest.mark.one_node
def test_calls_run_without_jit(ranks, group, inputs):
    def there_and_back(x, ids):
        plan = jax_ep.plan(ids, group)
        return jax_ep.combine(jax_ep.dispatch(x, plan), plan)

    x, ids, _, _ = inputs
    actual = ranks.mapped(there_and_back)(*ranks.put((x, ids)))
    ranks.assert_equal(actual, x * (ids >= 0).sum(-1, np.float32)[..., None])
