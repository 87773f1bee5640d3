"""The layer outside `jit`, beside another mesh, and in a `shard_map` that checks nothing."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from moe_models import (
    AUTO,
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

from jax_ep.moe import Layer, SoftmaxRouter

KEY = jax.random.key(0)
FULL = {"shared_width": 6, "use_bias": True, "bias_init": jax.nn.initializers.normal(1)}
X = normal(16, HIDDEN)


def with_gradients(apply, params, state, x):
    def loss(params, x):
        y, stats = apply(params, state, x)
        return jnp.sin(x + y).sum() + 10 * stats.balance_loss, (y, stats)

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x)


def by_expert(layer, state, found):
    (of_params, of_x), results = found
    return layer.export(of_params, state), *jax.device_get((of_x, results))


@functools.cache
def on_one_device():
    layer = make_layer(make_mesh(ep=1), **FULL)
    params, state = layer.init(KEY)
    return by_expert(layer, state, with_gradients(layer, params, state, X))


@pytest.mark.parametrize(
    ("model_type", "group_type", "in_context"),
    [(EXPLICIT, EXPLICIT, True), (EXPLICIT, AUTO, False), (AUTO, EXPLICIT, True)],
)
def test_the_model_may_lie_on_another_mesh(model_type, group_type, in_context):
    mesh = make_mesh(model_type, data=2, tensor=3)
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    wanted = on_one_device()
    with jax.set_mesh(mesh if in_context else None):
        own = make_mesh(group_type, ep=3, tensor=2)
        layer = make_layer(own, tensor_axis="tensor", **FULL)
        params, state = layer.init(KEY)
        found = with_gradients(layer, params, state, x)
    assert jax.typeof(found[1][0]) == jax.typeof(x)
    assert_close(by_expert(layer, state, found), wanted)


def test_a_server_loads_rebalances_and_calls_with_the_model_s_mesh_in_context():
    mesh, wanted = make_mesh(EXPLICIT, data=2, tensor=3), on_one_device()[2]
    with jax.set_mesh(mesh):
        layer = make_layer(make_mesh(EXPLICIT, ep=6), slots=12, **FULL)
        params, state = layer.load(layer.export(*layer.init(KEY)))
        params, state, _ = layer.rebalance(params, state, np.arange(12).reshape(6, 2) % 6)
        y, stats = layer(params, state, x := jax.device_put(X, P("data")))
        assert_close((x + y, stats), (X + wanted[0], wanted[1]))


def test_tokens_are_not_gathered_on_their_way_to_another_mesh():
    mesh, layer = make_mesh(EXPLICIT, data=2), make_layer(make_mesh(EXPLICIT, ep=2))
    x = jax.device_put(normal(2, 7, HIDDEN), NamedSharding(mesh, P("data")))
    text = jax.jit(layer).lower(*layer.init(KEY), x).compile().as_text()
    gathers = [line for line in text.splitlines() if " all-gather(" in line]
    assert gathers  # The xla back end has its own.
    assert all("/shard_map/" in line for line in gathers)


def test_ranks_are_numbered_by_the_group_s_mesh_and_not_by_the_one_in_context():
    layer = make_layer(make_mesh(ep=3, tensor=2), tensor_axis="tensor", **FULL)
    arrays, x = layer.init(KEY), jax.device_put(X, layer.shardings()[1]["router_bias"])
    with jax.set_mesh(make_mesh(tensor=3, ep=2)):
        y, _ = jax.jit(layer)(*arrays, x)
    assert_close(y, on_one_device()[2][0])


def test_another_order_of_the_devices_is_refused():
    layer = make_layer(make_mesh(ep=2))
    x = jax.device_put(X, NamedSharding(Mesh(jax.devices()[1::-1], ("data",)), P("data")))
    with pytest.raises(ValueError, match="incompatible devices"):
        layer(*layer.init(KEY), x)


def unchecked(layer, tokens):
    specs = jax.tree.map(lambda each: each.spec, layer.shardings())
    options = {"in_specs": (*specs, tokens), "out_specs": (tokens, P()), "check_vma": False}
    return jax.shard_map(layer, mesh=layer.group._config.mesh, **options)


@pytest.mark.parametrize(("slots", "spare"), [(None, 0), (8, 1)])
def test_a_shard_map_need_not_check_its_types(slots, spare):
    layer = make_layer(make_mesh(data=2, fsdp=2, ep=2, tensor=2), slots, spare, **FULL, **SHARDED)
    params, state = layer.init(KEY)
    found = with_gradients(unchecked(layer, P(("data", "fsdp", "ep"))), params, state, X)
    assert_close(by_expert(layer, state, found), on_one_device())


def test_unchecked_stages_keep_their_stats_apart():
    mesh = make_mesh(stage=2, data=2, ep=2)
    layer, x = make_layer(mesh), normal(2, 16, HIDDEN)
    arrays = jax.device_get(jax.vmap(layer.init)(jax.random.split(KEY)))
    specs = jax.tree.map(lambda each: P("stage", *each.spec), layer.shardings())
    tokens = P("stage", ("data", "ep"))

    def stage(*stacks):
        return jax.tree.map(lambda y: y[None], layer(*jax.tree.map(lambda x: x[0], stacks)))

    options = {"mesh": mesh, "in_specs": (*specs, tokens), "out_specs": (tokens, P("stage"))}
    found, wanted = (
        jax.jit(jax.shard_map(stage, check_vma=each, **options))(*arrays, x)
        for each in (False, True)
    )
    assert_close(found, wanted)


def test_unchecked_tokens_that_differ_along_the_tensor_axis_give_nan():
    layer = make_layer(make_mesh(ep=2, tensor=2), tensor_axis="tensor")
    y, _ = jax.jit(unchecked(layer, P(("ep", "tensor"))))(*layer.init(KEY), X)
    assert np.isnan(y).all()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.grad], ids=["call", "grad"])
def test_a_call_outside_jit_compiles_once(wrap):
    group = make_group(make_mesh(ep=2))
    arrays = Layer(group, WIDTH).init(KEY)
    run = wrap(lambda x: Layer(group, WIDTH, activation=jax.nn.gelu)(*arrays, x)[0].sum())
    with compilations() as first:
        run(X)
    with compilations() as second:
        run(X + 1)
    assert first
    assert not second


def test_a_call_outside_jit_sees_a_router_s_new_arrays():
    def router(offset, logits, bias, top_k):
        return SoftmaxRouter()(logits + offset, bias, top_k)

    group = make_group(make_mesh(ep=2))
    for expert, offset in enumerate(100 * np.eye(6, dtype=np.float32)[:2]):
        layer = Layer(group, WIDTH, router=jax.tree_util.Partial(router, offset))
        assert layer(*layer.init(KEY), X)[1].loads[expert] == len(X)


def test_a_closed_group_is_refused_and_its_programs_are_freed():
    layer, other = make_layer(make_mesh(ep=2)), make_group(make_mesh(ep=2))
    arrays, client = layer.init(KEY), jax.devices()[0].client

    def count_programs():
        gc.collect()
        return len(client.live_executables())

    for group in (other, layer.group):
        layer(*arrays, X, group=group)
        before = count_programs()
        group.close()
        assert count_programs() == before - 1
        with pytest.raises(ValueError, match="closed"):
            layer(*arrays, X, group=group)
