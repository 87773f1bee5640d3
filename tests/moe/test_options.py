"""The options that model families need, against the layer written out in plain JAX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_models import (
    EXPLICIT,
    HIDDEN,
    SHARDED,
    TOP_K,
    assert_close,
    make_layer,
    make_mesh,
    normal,
)

KEY, OUTER, EPSILON = jax.random.key(0), 24, 0.1
ALL = {
    "router_input": True,
    "router_norm": EPSILON,
    "routing_scale": True,
    "shared_width": 6,
    "shared_gate": True,
    "outer_hidden": OUTER,
    "weigh_inputs": True,
}


def written_out(w, x, seen):
    def mlp(x, gate_up, down):
        gate, up = jnp.split(x @ gate_up, 2, -1)
        return (jax.nn.silu(gate) * up) @ down

    normed = seen / jnp.sqrt((seen**2).mean(1, keepdims=True) + EPSILON)
    logits, ids = jax.lax.top_k(normed @ w["router_kernel"], TOP_K)
    weights = jax.nn.softmax(logits) * w["routing_scale"][ids]
    rows = weights[:, :, None, None] * (x @ w["to_latent"])[:, None, None]
    routed = mlp(rows, w["gate_up"][ids], w["down"][ids]).sum((1, 2)) @ w["from_latent"]
    shared = mlp(x, w["shared_gate_up"], w["shared_down"])
    return routed + jax.nn.sigmoid(x @ w["shared_gate_kernel"]) * shared


def test_all_options_at_once_give_the_right_results_and_gradients_on_a_whole_mesh():
    layer = make_layer(make_mesh(EXPLICIT, fsdp=2, ep=2, tensor=2), **ALL, **SHARDED)
    shapes = jax.eval_shape(make_layer(make_mesh(ep=1), **ALL).init, KEY)[0]
    weights = {name: normal(*x.shape) / 3 for name, x in shapes.items()}
    params, state = layer.load(weights)
    x, seen = normal(2, 7, OUTER)
    mask = np.arange(7) != 3
    with_nan = np.where(mask[:, None], seen, np.nan)

    def ours(params, x, seen):
        y, _ = layer(params, state, x, router_input=seen, mask=mask)
        return jnp.sin(y).sum(), y

    def theirs(*arguments):
        y = mask[:, None] * written_out(*arguments)
        return jnp.sin(y).sum(), y

    (d_params, *found), y = jax.jit(jax.grad(ours, (0, 1, 2), has_aux=True))(params, x, with_nan)
    (d_weights, *wanted), z = jax.jit(jax.grad(theirs, (0, 1, 2), has_aux=True))(weights, x, seen)
    assert_close((y, found), (z, wanted))
    exported = layer.export(d_params, state)
    assert_close({name: exported[name] for name in weights}, d_weights)


def test_a_recorded_routing_is_not_scaled_twice():
    layer, x = make_layer(make_mesh(ep=1), routing_scale=True), normal(4, HIDDEN)
    params, state = layer.init(KEY)
    assert (params["routing_scale"] == 1).all()
    params["routing_scale"] = normal(6)

    @jax.jit
    def replays(params):
        y, _, (ids, weights, *_) = layer(params, state, x, return_routing=True)
        return y, [layer(params, state, x, expert_ids=ids, weights=w)[0] for w in (None, weights)]

    y, again = replays(params)
    assert_close(again, [y, y])


@pytest.mark.parametrize("shared", [False, True])
def test_the_shared_expert_may_have_a_format_of_its_own(shared):
    options = {"shared_width": 6, "quantized": not shared, "shared_quantized": shared}
    layer = make_layer(make_mesh(ep=2), **options)
    params, state = jax.eval_shape(layer.init, KEY)
    assert ("shared_down" in state, "down" in params) == (shared, shared)
    assert jax.eval_shape(layer, params, state, normal(4, HIDDEN))[0].shape == (4, HIDDEN)


@pytest.mark.parametrize(
    ("options", "given", "words"),
    [
        ({"router_input": True}, {}, "`router_input=True`, but the call passes none"),
        ({}, {"router_input": normal(4, HIDDEN)}, "`router_input=False`, but the call passes one"),
        ({"router_input": True}, {"router_input": normal(4, 6)}, "must have (4, 20)"),
        ({"router_input": True}, {"router_input": np.ones((4, 20), int)}, "has dtype int"),
        ({"outer_hidden": OUTER}, {}, "must be [..., 24]"),
        ({"outer_hidden": 0}, {}, "`outer_hidden` is 0"),
        ({"outer_hidden": 21, "fsdp_axis": "fsdp"}, {}, "Use a multiple of 2"),
        ({"shared_gate": True}, {}, "`shared_width` is 0"),
        ({"router_norm": True}, {}, "must be the norm's epsilon"),
    ],
)
def test_a_wrong_use_is_refused(options, given, words):
    def use():
        layer = make_layer(make_mesh(fsdp=2, ep=2), **options)
        return layer(*layer.init(KEY), normal(4, HIDDEN), **given)

    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        jax.eval_shape(use)
