"""The layer's arrays: drawn, loaded, exported and rebalanced."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_models import (
    AUTO,
    EXPERTS,
    EXPLICIT,
    HIDDEN,
    SHARDED,
    WIDTH,
    assert_close,
    compilations,
    make_group,
    make_layer,
    make_mesh,
    normal,
)

from jax_ep.moe import Layer

KEY = jax.random.key(0)
PLACEMENTS = np.array([[[0, 1, 2, 3], [4, 5, 0, -1]], [[5, 2, 4, 0], [1, 3, 2, 5]]])


def assert_same(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, wanted)


def test_a_user_s_initialiser_sees_one_expert_s_matrix():
    shapes = []

    def kernel_init(key, shape, dtype):
        shapes.append(shape)
        return jax.random.uniform(key, shape, dtype, 2, 3)

    options = {
        "kernel_init": kernel_init,
        "router_init": jax.nn.initializers.ones,
        "shared_width": 4,
    }
    layer = make_layer(make_mesh(EXPLICIT, fsdp=2, ep=2, tensor=2), **SHARDED, **options)
    weights = layer.export(*layer.init(KEY))
    assert shapes == [(HIDDEN, 2 * WIDTH), (WIDTH, HIDDEN), (HIDDEN, 8), (4, HIDDEN)]
    assert (weights["router_kernel"] == 1).all()
    assert len(np.unique(weights["down"][:, 0, 0])) == EXPERTS
    assert weights["down"].min() >= 2


def test_weights_pass_between_meshes_and_placements():
    one = make_layer(make_mesh(fsdp=2, ep=2, tensor=2), slots=8, use_bias=True, **SHARDED)
    other = make_layer(make_mesh(EXPLICIT, ep=5), slots=10, use_bias=True)
    params, state = one.init(KEY, PLACEMENTS[0])
    loaded, x = other.load(params | state), normal(9, HIDDEN)
    assert_same(other.export(*loaded), one.export(params, state))
    assert_close(jax.jit(other)(*loaded, x), jax.jit(one)(params, state, x))
    assert_same(one.load(other.export(*loaded), PLACEMENTS[0]), (params, state))
    assert_same(one.placement(state), PLACEMENTS[0].astype(np.int32))


def test_a_quantised_layer_is_near_the_plain_one_on_any_mesh():
    def run(mesh, **options):
        layer = Layer(make_group(mesh, hidden=136), 256, shared_width=256, **options)
        params, state = layer.init(KEY)
        return jax.jit(layer)(params, state, normal(8, 136))[0], params, state

    y, params, state = run(make_mesh(fsdp=2, ep=2, tensor=2), quantized=True, **SHARDED)
    assert list(params) == ["router_kernel"]
    assert (state["down"].dtype, state["down_scales"].shape) == (jnp.float8_e4m3fn, (EXPERTS, 2, 2))
    assert_close(y, run(make_mesh(ep=1), quantized=True)[0], tolerance=1e-3)
    assert_close(y, run(make_mesh(ep=1))[0], tolerance=0.1)


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_rebalancing_changes_no_output_and_compiles_once(axis_type):
    mesh, x = make_mesh(axis_type, data=2, fsdp=2, ep=2, tensor=2), normal(40, HIDDEN)
    with jax.set_mesh(mesh):
        layer = make_layer(mesh, slots=8, use_bias=True, **SHARDED)
        first, second = (layer.init(key, PLACEMENTS[0]) for key in (KEY, jax.random.key(1)))
        before = layer(*second, x)
        moved = layer.rebalance(*first, PLACEMENTS[1])
        assert_same(moved, (*layer.init(KEY, PLACEMENTS[1]), None))
        with compilations() as compiled:
            params, state, _ = layer.rebalance(*second, PLACEMENTS[1, ::-1])
            after = layer(params, state, x)
    assert not compiled
    assert_close(after, before)


@pytest.mark.parametrize("name", ["gate_up", "down", "gate_up_bias", "down_bias"])
def test_experts_that_lie_by_a_placement_have_no_gradient(name):
    layer = make_layer(make_mesh(ep=2), slots=8, use_bias=True)
    params, state = jax.eval_shape(layer.init, KEY)

    def loss(own, params, state):
        return jax.checkpoint(layer)(params | {name: own}, state, normal(4, HIDDEN))[0].sum()

    with pytest.raises(TypeError, match=r"`spare_slots=2`.*`jax_ep.moe.slots_to_experts`"):
        jax.eval_shape(jax.grad(loss), params[name], params, state)


def test_each_layer_of_a_stack_moves_to_its_own_traced_placement_if_that_is_whole():
    layer = make_layer(make_mesh(ep=2), slots=8)
    keys = jax.random.split(KEY)
    new = np.stack([PLACEMENTS[1], np.minimum(PLACEMENTS[1], 4)])
    moved = jax.jit(layer.rebalance)(*jax.vmap(layer.init, (0, None))(keys, PLACEMENTS[0]), new)
    for i, wanted in enumerate(PLACEMENTS[::-1]):
        assert_same(jax.tree.map(lambda x, i=i: x[i], moved[:2]), layer.init(keys[i], wanted))


@pytest.mark.parametrize(
    ("placement", "error", "words"),
    [
        (PLACEMENTS[0].T, ValueError, "ranks and slots make (2, 4)"),
        (PLACEMENTS[0] * 1.0, TypeError, "must hold integers"),
        (PLACEMENTS[0] + 1, ValueError, "holds 6, but the layer has experts 0 to 5"),
        (np.minimum(PLACEMENTS[0], 4), ValueError, "gives expert 5 of 6 no slot"),
    ],
)
def test_a_wrong_placement_is_refused(placement, error, words):
    layer = make_layer(make_mesh(ep=2), slots=8)
    with pytest.raises(error, match=re.escape(words)):
        jax.eval_shape(lambda: layer.rebalance(*layer.init(KEY), placement))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"down": None}, ValueError, "lack ['down']"),
        ({"down_bias": normal(6, 20)}, ValueError, "['down_bias'] too many"),
        ({"down": normal(6, 20, 14)}, ValueError, "are [in, out]"),
        ({"down": normal(8, 14, 20)}, ValueError, "but the layer needs (6, 14, 20)"),
        ({"down": np.ones((6, 14, 20), jnp.float8_e4m3fn)}, TypeError, "as `quantized`"),
    ],
)
def test_wrong_weights_are_refused(change, error, words):
    layer = make_layer(make_mesh(ep=2))
    with pytest.raises(error, match=re.escape(words)):
        layer.load(layer.export(*layer.init(KEY)) | change)


def test_wrong_uses_are_refused():
    layer = make_layer(make_mesh(ep=2))
    params, state = layer.init(KEY)
    with pytest.raises(ValueError, match="made without a placement"):
        layer.rebalance(params, state, PLACEMENTS[0])
    with pytest.raises(ValueError, match=r"`down` has shape \(1, 6, 14, 20\)"):
        layer(params | {"down": params["down"][None]}, state, normal(4, HIDDEN))
    placed = make_layer(make_mesh(ep=2), slots=8)
    with pytest.raises(ValueError, match="and not a whole model's"):
        placed.rebalance({"moe": params}, placed.init(KEY)[1], PLACEMENTS[0])
    with pytest.raises(ValueError, match="has 7 experts, but the group only 6 slots"):
        make_layer(make_mesh(ep=2), num_experts=7)
