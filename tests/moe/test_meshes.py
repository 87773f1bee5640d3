"""On any mesh, the layer is the one that a single device has."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from moe_models import (
    AUTO,
    EXPLICIT,
    HIDDEN,
    SHARDED,
    WIDTH,
    assert_close,
    make_group,
    make_layer,
    make_mesh,
    normal,
)

from jax_ep import Ungated, squared_relu
from jax_ep.moe import Layer, SoftmaxRouter

KEY = jax.random.key(0)
FULL = {"shared_width": 6, "use_bias": True, "bias_init": jax.nn.initializers.normal(1)}
either_type = pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])


def train(layer):
    """Returns the losses, the last weights, and the compiled step."""
    params, state = layer.init(KEY)

    def step(params, x):
        def loss(params):
            y, stats = layer(params, state, x)
            return ((y - x) ** 2).mean() + stats.balance_loss

        value, grads = jax.value_and_grad(loss)(params)
        return jax.tree.map(lambda p, g: p - 0.2 * g, params, grads), value

    losses, x = [], normal(3, 9, HIDDEN)
    compiled = jax.jit(step, out_shardings=(layer.shardings()[0], None)).lower(params, x).compile()
    for _ in range(4):
        params, value = compiled(params, x)
        losses.append(float(value))
    return losses, layer.export(params, state), compiled


@functools.cache
def on_one_device():
    return train(make_layer(make_mesh(ep=1), **FULL))


def whole_experts(compiled):
    whole = rf"f32\[(?:\d+,)*(?:{HIDDEN},{2 * WIDTH}|{HIDDEN},2,{WIDTH}|{WIDTH},{HIDDEN})\]"
    return re.findall(whole, compiled.as_text())


@either_type
def test_training_on_fsdp_expert_and_tensor_axes_matches_one_device(axis_type):
    mesh = make_mesh(axis_type, fsdp=2, ep=2, tensor=2)
    with jax.set_mesh(mesh):
        losses, weights, compiled = train(make_layer(mesh, **FULL, **SHARDED))
    assert losses[-1] < 0.8 * losses[0]
    assert_close((losses, weights), on_one_device()[:2])
    assert whole_experts(on_one_device()[2])
    assert not whole_experts(compiled)


def test_ungated_experts_are_gated_ones_with_two_equal_halves():
    """`relu(a) * a` is the squared ReLU. The shared expert is ungated too."""
    mesh, x = make_mesh(fsdp=2, ep=2, tensor=2), normal(8, HIDDEN)
    ungated = make_layer(mesh, activation=Ungated(squared_relu), **FULL, **SHARDED)
    gated = make_layer(make_mesh(ep=1), activation=jax.nn.relu, **FULL)
    arrays = ungated.init(KEY)
    assert arrays[0]["gate_up"].shape[1:] == (HIDDEN, WIDTH)
    twice = {n: np.tile(w, 2) if "gate_up" in n else w for n, w in ungated.export(*arrays).items()}

    def both_passes(layer, arrays):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(layer(*arrays, x)[0]).sum()))(x)

    assert_close(both_passes(ungated, arrays), both_passes(gated, gated.load(twice)))


def test_each_device_stores_its_share_over_several_axes():
    mesh = make_mesh(a=2, ep=2, b=2, tensor=2)
    params, _ = make_layer(mesh, shared_width=6, fsdp_axis=("b", "a"), tensor_axis="tensor").init(
        KEY
    )
    assert {name: x.sharding.shard_shape(x.shape) for name, x in params.items()} == {
        "router_kernel": (5, 6),
        "gate_up": (3, 5, 2, 7),
        "down": (3, 7, 5),
        "shared_gate_up": (5, 2, 3),
        "shared_down": (3, 5),
    }


@either_type
def test_one_replicated_token_is_served(axis_type):
    mesh, x = make_mesh(axis_type, ep=3, tensor=2), normal(1, HIDDEN)
    layer = Layer(make_group(mesh, max_tokens=1), WIDTH, tensor_axis="tensor")
    alone = make_layer(make_mesh(ep=1))
    y, stats = jax.jit(layer)(*layer.init(KEY), jax.device_put(x, jax.NamedSharding(mesh, P())))
    assert_close((y, stats), alone(*alone.init(KEY), x))
    assert axis_type is AUTO or y.sharding.is_fully_replicated


@pytest.mark.parametrize(
    ("mapping", "words"),
    [
        ({"axis_names": {"ep"}}, "must be over all of ('ep', 'tensor')"),
        ({"in_specs": P()}, "must take its arrays by their own specs"),
        ({"tokens": P()}, "each device along ('ep',) must get tokens of its own"),
        ({"tokens": P("tensor")}, "The tokens differ along `tensor_axis`"),
    ],
)
def test_a_shard_map_that_cannot_work_is_refused(mapping, words):
    mesh = make_mesh(ep=2, tensor=2)
    layer, options = make_layer(mesh, tensor_axis="tensor"), dict(mapping)
    specs = *jax.tree.map(lambda each: each.spec, layer.shardings()), options.pop("tokens", P("ep"))
    options = {"in_specs": P() if "axis_names" in options else specs} | options
    mapped = jax.shard_map(layer, mesh=mesh, out_specs=P(), **options)
    with pytest.raises(ValueError, match=re.escape(words)):
        jax.eval_shape(mapped, *jax.eval_shape(layer.init, KEY), normal(4, HIDDEN))


def test_axes_of_one_device_may_be_left_out_of_the_types():
    layer = make_layer(make_mesh(fsdp=1, ep=1, tensor=1), slots=8, spare_slots=1, **FULL, **SHARDED)
    option = "jax_remove_size_one_mesh_axis_from_type"
    jax.config.update(option, True)
    try:
        assert_close(train(layer)[:2], on_one_device()[:2])
    finally:
        jax.config.update(option, False)


def test_a_callback_may_share_a_program_with_the_layer_on_explicit_axes():
    layer, seen = make_layer(make_mesh(EXPLICIT, ep=2)), []

    @jax.jit
    def run(*arrays):
        jax.debug.callback(seen.append, layer(*arrays, normal(4, HIDDEN))[1].loads.sum())

    run(*layer.init(KEY))
    jax.effects_barrier()
    assert seen == [8]


def in_stages(layer, how):
    """A function of two layers' arrays, and of an input for each. It also gives the rounds."""

    def call(*own):
        y, stats, routing = layer(*own, return_routing=True)
        return y, stats, routing.num_rounds

    if how == "scan":
        return lambda *stacks: lax.map(jax.checkpoint(lambda own: call(*own)), stacks)
    if how == "shard_map":
        specs = jax.tree.map(lambda each: P("stage", *each.spec), layer.shardings())
        tokens = P("stage", ("fsdp", "ep"))

        @jax.shard_map(in_specs=(*specs, tokens), out_specs=(tokens, P("stage"), P("stage")))
        def stages(*stacks):
            return jax.tree.map(lambda y: y[None], call(*jax.tree.map(lambda x: x[0], stacks)))

        return stages
    return jax.vmap(call, spmd_axis_name="stage" if how == "spmd" else None)


def with_gradients(stages, params, state, x):
    def loss(params, x):
        y, stats, rounds = stages(params, state, x)
        return jnp.sin(y).sum() + stats.balance_loss.sum(), (y, stats, rounds)

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x)


def router_with_a_gradient_rule(logits, *others):
    identity = jax.custom_gradient(lambda x: (x, lambda dy: dy))
    return SoftmaxRouter()(identity(logits), *others)


STAGES_X = normal(2, 8 * 160, HIDDEN)


@functools.cache
def two_layers_on_one_device():
    layer = Layer(make_group(make_mesh(ep=1), max_tokens=8 * 160), WIDTH, shared_width=6)
    arrays = jax.vmap(layer.init)(jax.random.split(KEY))
    return jax.device_get(with_gradients(in_stages(layer, "scan"), *arrays, STAGES_X))


@pytest.mark.parametrize(
    ("how", "axis_type", "spare_slots"),
    [
        ("scan", EXPLICIT, 1),
        ("spmd", AUTO, 1),
        ("vmap", EXPLICIT, 1),
        ("shard_map", AUTO, 1),
        ("vmap", EXPLICIT, 0),
    ],
)
def test_stacks_and_pipeline_stages(how, axis_type, spare_slots):
    """With spare slots, rank 0 holds four of the six experts, so only a loan makes it one round.

    With none, the layer has a placement, and all but the routed experts have gradients.
    """
    mesh = make_mesh(axis_type, stage=2, fsdp=2, ep=2, tensor=2)
    # A router of the user's own has a derivative rule round it, which `vmap` must type too.
    router = SoftmaxRouter() if how == "scan" else router_with_a_gradient_rule
    group = make_group(mesh, num_experts=8, max_tokens=320, spare_slots=spare_slots)
    options = {"shared_width": 6, "router": router, "capacity_factor": 1.15 if spare_slots else 1.5}
    layer = Layer(group, WIDTH, num_experts=6, **options, **SHARDED)
    stage, frozen = None if how == "scan" else "stage", () if spare_slots else ("gate_up", "down")

    def stages(params, *others):
        params = params | {name: lax.stop_gradient(params[name]) for name in frozen}
        return in_stages(layer, how)(params, *others)

    with jax.set_mesh(mesh):
        arrays = jax.vmap(layer.init)(jax.random.split(KEY))
        specs = jax.tree.map(lambda each: P(stage, *each.spec), layer.shardings())
        params, state, x = jax.device_put((*arrays, STAGES_X), (*specs, P(stage)))
        (grads, of_x), results = jax.device_get(with_gradients(stages, params, state, x))
    (wanted, wanted_of_x), wanted_results = two_layers_on_one_device()
    assert_close((of_x, results), (wanted_of_x, wanted_results))
    assert results[1].loads[:, :4].sum(1).min() > 1.15 * STAGES_X.shape[1]
    for i in range(2):
        found = layer.export(*jax.tree.map(lambda x, i=i: np.asarray(x)[i], (grads, state)))
        names = wanted.keys() - frozen
        assert_close([found[name] for name in names], [wanted[name][i] for name in names])


def test_stages_on_an_explicit_axis_take_traced_functions_in_half_precision():
    """On CPUs, XLA aborts on a `psum` of bfloat16 in a `shard_map` over only some axes."""
    options = {"activation": jnp.tanh, "shared_width": 6}
    x = normal(2, 12, HIDDEN).astype(jnp.float16)

    def run(mesh, how, stage):
        layer = make_layer(mesh, **options)
        with jax.set_mesh(mesh):
            arrays = jax.vmap(layer.init)(jax.random.split(KEY))
            specs = jax.tree.map(lambda each: P(stage, *each.spec), layer.shardings())
            given = jax.device_put((*arrays, x), (*specs, P(stage)))
            return jax.device_get(with_gradients(in_stages(layer, how), *given))

    found = run(make_mesh(EXPLICIT, stage=2, ep=2), "vmap", "stage")
    assert_close(found, run(make_mesh(ep=1), "scan", None), tolerance=0.01)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fsdp_axis": "data"}, "`fsdp_axis` is 'data', but must be one of the mesh's axes"),
        ({"tensor_axis": "ep"}, "a mesh axis can serve only one"),
        ({"tensor_axis": "tensor", "fsdp_axis": "tensor"}, "a mesh axis can serve only one"),
        ({"fsdp_axis": "fsdp"}, "`hidden` is 20, but `fsdp_axis` cuts it into 3"),
        ({"tensor_axis": "tensor", "shared_width": 3}, "`shared_width` is 3, but `tensor_axis`"),
        ({"tensor_axis": "tensor", "quantized": True}, "Use a multiple of 256"),
    ],
)
def test_axes_that_cannot_work_are_refused(options, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        make_layer(make_mesh(fsdp=3, ep=2, tensor=2), **options)
