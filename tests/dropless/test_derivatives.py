"""One traced layer gives the right gradient, however many ways it is differentiated."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from moe_models import assert_close, normal
from small_mlp import crowded, dense, inputs, on_ranks

from jax_ep._dropless.fused import unless_differentiated
from jax_ep._routing.remat import call_and_keep_choice


def in_rounds_and_dense():
    """Both take `x`, the routing weights and the two matrices."""
    x, ids, weights, experts = inputs()

    def call(layer, x, weights, gate_up, down):
        return layer(x, crowded(ids), weights, {"gate_up": gate_up, "down": down})

    layers = [jax.jit(functools.partial(call, each)) for each in (on_ranks(capacity=12), dense)]
    return layers, [x, weights, *experts.values()]


def test_pull_backs_in_different_inputs_do_not_disturb_each_other():
    layers, given = in_rounds_and_dense()

    def gradients(layer):
        def pull_back(i):
            return jax.vjp(lambda moved: layer(*given[:i], moved, *given[i + 1 :]), given[i])[1]

        return [each(given[0]) for each in [pull_back(2), pull_back(3)]]

    assert_close(*map(gradients, layers))


def test_a_jitted_block_serves_as_a_frozen_layer_and_as_a_trained_one():
    layers, (x, weights, *frozen) = in_rounds_and_dense()

    def loss(block, trained):
        y = jnp.tanh(block(x, weights, *frozen))
        for matrices in trained, frozen:
            y = jnp.tanh(block(y, weights, *matrices) / 8)
        return y.sum()

    assert_close(*(jax.jit(jax.grad(functools.partial(loss, f)))(frozen) for f in layers))


def test_no_traced_array_outlives_its_trace():
    (layer, _), given = in_rounds_and_dense()
    with jax.checking_leaks():
        assert jax.eval_shape(layer, *given).shape == given[0].shape


def test_forward_mode_is_refused_with_the_remedy():
    (layer, _), given = in_rounds_and_dense()
    with pytest.raises(TypeError, match=r"reverse mode only.*`plan`, `dispatch` and `combine`"):
        jax.jvp(layer, given, given)


@jax.custom_vjp
def multiply(a, b):
    return a * b


multiply.defvjp(lambda a, b: (a * b, (a, b)), lambda saved, dy: (dy * saved[1], dy * saved[0]))


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_a_fused_call_under_vmap_has_its_steps_gradient(axes):
    """The root is left unused, and its derivative at 0 is infinite."""

    def in_steps(a, b):
        return multiply(a, b), jnp.sqrt(a), jnp.argmax(b)

    def gradients(call):
        def loss(a, b):
            y, _, choice = jax.vmap(jax.jit(call), axes)(a, b)
            return jnp.sin(y).sum(), choice

        a, b = np.float32([[0, 1, 2], [3, 0, 5]]), np.float32([[1, 4, 2], [9, 3, 5]])
        given = (x if axis == 0 else x[0] for x, axis in zip((a, b), axes, strict=True))
        return jax.grad(loss, (0, 1), has_aux=True)(*given)

    fused = functools.partial(unless_differentiated, in_steps, in_steps)
    assert_close(gradients(fused), gradients(in_steps))


@pytest.mark.parametrize("axis", [0, None])
def test_a_router_may_sum_over_a_named_batch(axis):
    """An outer `vmap` has the same name, and must not get the backward pass's sum."""

    def router(logits):
        return multiply(logits, logits) - lax.psum(jnp.sin(logits), "batch")

    def gradient(call):
        def loss(x):
            inner = jax.vmap(call, axis, axis_name="batch", axis_size=3)
            return (jnp.cos(inner(x)) * np.arange(3)).sum()

        logits = normal(2, 3, 3)
        return jax.vmap(jax.grad(loss), axis_name="batch")(logits if axis == 0 else logits[:, 0])

    assert_close(gradient(functools.partial(call_and_keep_choice, router)), gradient(router))
