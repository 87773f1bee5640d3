"""The layer's state: its first values, its sharding, and what a release has stored."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from moe_models import compilations, normal

import jax_ep
from jax_ep.nnx import GroupLimitedRouter, MoE, SoftmaxRouter

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("error::UserWarning:flax.*")]
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
every_mesh = pytest.mark.parametrize(
    "types", [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO), (AUTO, EXPLICIT)], ids=str
)


def make_group(types=(AUTO, AUTO), ranks=4, **sizes):
    mesh = Mesh(np.reshape(jax.devices()[: 2 * ranks], (2, ranks)), ("data", "ep"), types)
    sizes = {"num_experts": 12, "top_k": 2, "hidden": 8, "max_tokens": 16} | sizes
    return mesh, jax_ep.Group(mesh, "ep", **sizes)


def on_one_device(variable):
    return variable[...].sharding.shard_shape(variable.shape)


@every_mesh
def test_a_stack_made_under_jit_keeps_its_experts_apart(types):
    mesh, group = make_group(types)

    @nnx.jit
    @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: None})
    def make(key):
        return MoE(group, 4, rngs=nnx.Rngs(key))

    with jax.set_mesh(mesh):
        stack = make(jax.random.split(jax.random.key(0), 5))
    assert on_one_device(stack.gate_up) == (5, 3, 8, 8)
    assert nnx.get_partition_spec(nnx.state(stack))["down"].get_value() == P(None, "ep", None, None)


@every_mesh
@pytest.mark.parametrize("wrap", [nnx.jit, lambda make: make], ids=["jit", "eager"])
def test_an_optimiser_is_sharded_like_the_experts(types, wrap):
    layer = MoE(make_group(types)[1], 4, rngs=nnx.Rngs(0))
    adam = wrap(lambda layer: nnx.Optimizer(layer, optax.adam(1e-3), wrt=nnx.Param))(layer)
    assert on_one_device(adam.opt_state[0].mu["gate_up"]) == (3, 8, 8)


@pytest.mark.parametrize("rule", [optax.adam(0.1), optax.adafactor(0.1, min_dim_size_to_factor=4)])
def test_optimisers_and_pickle_need_no_mesh_in_context(rule):
    layer = MoE(make_group()[1], 4, rngs=nnx.Rngs(0))
    before = pickle.loads(pickle.dumps(nnx.state(layer)))
    optimizer = nnx.jit(lambda layer: nnx.Optimizer(layer, rule, wrt=nnx.Param))(layer)
    optimizer.update(layer, jax.tree.map(jnp.ones_like, nnx.state(layer, nnx.Param)))
    assert (np.asarray(layer.down[...]) < before["down"][...]).all()


@every_mesh
def test_weights_loaded_as_numpy_arrays_run(types):
    layer, x = MoE(make_group(types)[1], 4, rngs=nnx.Rngs(0)), np.ones((16, 8), np.float32)
    call = nnx.jit(lambda layer, x: layer(x)[0])
    before = call(layer, x)
    nnx.update(layer, jax.tree.map(np.asarray, nnx.state(layer)))
    np.testing.assert_allclose(call(layer, x), before, atol=1e-6)


@pytest.mark.parametrize("router", [SoftmaxRouter(), GroupLimitedRouter(num_groups=4)], ids=type)
def test_the_routers_learn_at_top_one(router):
    layer = MoE(make_group(top_k=1)[1], 4, router=router, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).standard_normal((33, 8), np.float32)
    gradients = nnx.jit(nnx.grad(lambda layer: jnp.abs(layer(x)[0] - x).sum()))(layer)
    assert np.abs(gradients.router_kernel[...]).max() > 1e-3


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_bias_that_was_cast_still_moves(dtype):
    layer = MoE(make_group()[1], 4, rngs=nnx.Rngs(0))
    layer.router_bias.set_value(jnp.full(12, 6, dtype))
    step = nnx.jit(lambda layer: layer.update_bias(jnp.arange(12)))
    for _ in range(20):
        step(layer)
    np.testing.assert_allclose(layer.router_bias[...], [6.02] * 6 + [5.98] * 6, atol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_experts_start_as_float32_ones_rounded(dtype):
    _, group = make_group()
    wide, narrow = (MoE(group, 4, param_dtype=d, rngs=nnx.Rngs(0)) for d in (jnp.float32, dtype))
    np.testing.assert_array_equal(narrow.router_kernel[...], wide.router_kernel[...], strict=True)
    for name in ("gate_up", "down"):
        assert (getattr(wide, name)[...].astype(dtype) == getattr(narrow, name)[...]).all()


@pytest.mark.parametrize("types", [(AUTO, AUTO), (EXPLICIT, EXPLICIT)], ids=str)
def test_a_checkpoint_of_format_1_opens_on_another_number_of_ranks(types):
    """Commit bce868d saved it from a group of two ranks, with the layer's input and output."""
    mesh, group = make_group(types)
    graph, state = nnx.get_abstract_model(
        lambda: MoE(group, 4, shared_width=2, rngs=nnx.Rngs(1)), mesh
    )
    array = jax.ShapeDtypeStruct((16, 8), jnp.float32, sharding=NamedSharding(mesh, P()))
    stored = ocp.StandardCheckpointer().restore(
        Path(__file__).parent.resolve() / "format_1", {"state": state, "x": array, "y": array}
    )
    layer = nnx.merge(graph, stored["state"])
    assert on_one_device(layer.down) == (3, 4, 8)
    y = nnx.jit(lambda layer, x: layer(x)[0])(layer, stored["x"])
    np.testing.assert_allclose(y, stored["y"], atol=1e-6)


def test_a_bfloat16_router_that_orbax_stored_opens_in_float32(tmp_path):
    mesh, group = make_group()

    def make():
        return MoE(group, 4, use_bias=True, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))

    old, x = make(), normal(16, 8).astype(jnp.bfloat16)
    for variable in (old.router_kernel, old.logit_bias):  # As commit c630478 stored them.
        variable.set_value(variable[...].astype(jnp.bfloat16))
    graph, abstract = nnx.get_abstract_model(make, mesh)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", nnx.state(old))
        checkpointer.wait_until_finished()
        new = nnx.merge(graph, checkpointer.restore(tmp_path / "old", abstract))
    assert (new.router_kernel.dtype, new.logit_bias.dtype) == (jnp.float32, jnp.float32)
    np.testing.assert_array_equal(np.float32(new(x)[0]), np.float32(old(x)[0]))


def test_loading_keeps_a_live_correction_bias_and_makes_none_up():
    def make():
        return MoE(make_group()[1], 4, router=GroupLimitedRouter(num_groups=4), rngs=nnx.Rngs(0))

    layer = make()
    weights, bias = layer.export() | {"router_bias": None}, normal(12)
    for new in (layer, nnx.eval_shape(make)):
        with pytest.raises(ValueError, match="lack `router_bias`"):
            new.load(weights)
    layer.load(weights | {"router_bias": bias})
    layer.load(weights)
    np.testing.assert_array_equal(layer.export()["router_bias"], bias)


def test_a_call_outside_jit_compiles_once_and_sees_a_router_s_variables_change():
    class Offset(nnx.Module):
        def __init__(self):
            self.offset = nnx.Param(jnp.zeros(12))

        def __call__(self, logits, bias, top_k):
            return SoftmaxRouter()(logits + self.offset[...], bias, top_k)

    layer, x = MoE(make_group()[1], 4, router=Offset(), rngs=nnx.Rngs(0)), normal(16, 8)
    assert layer(x)[1].loads[3] < 16
    layer.router.offset[...] = 100 * jnp.eye(12)[3]
    with compilations() as compiled:
        _, stats = layer(x)
    assert not compiled
    assert stats.loads[3] == 16
    layer.router.offset[...] = jnp.zeros(12)
    gradients = nnx.grad(lambda layer: layer(x)[0].sum())(layer)
    assert np.asarray(gradients.router.offset[...]).any()


@pytest.mark.parametrize("wrap", [nnx.jit, lambda make: make], ids=["jit", "eager"])
def test_a_layer_is_made_and_called_with_the_model_s_mesh_in_context(wrap):
    group, x = make_group((EXPLICIT, EXPLICIT))[1], normal(16, 8)
    wanted = MoE(group, 4, rngs=nnx.Rngs(0))(x)[0]
    with jax.set_mesh(Mesh(jax.devices()[:8], ("model",), (EXPLICIT,))):
        layer = wrap(lambda: MoE(group, 4, rngs=nnx.Rngs(0)))()
        y = wrap(lambda layer, x: layer(x)[0])(layer, jax.device_put(x, P("model")))
    assert on_one_device(layer.down) == (3, 4, 8)
    np.testing.assert_allclose(y, wanted, atol=1e-6)


def test_a_trainer_s_weights_reach_a_quantised_module_under_jit():
    _, group = make_group(hidden=32)
    options = {"shared_width": 4, "shared_gate": True, "outer_hidden": 8, "routing_scale": True}
    trainer = MoE(group, 32, rngs=nnx.Rngs(0), **options)
    server = MoE(group, 32, quantized="int4", shared_quantized=False, rngs=nnx.Rngs(1), **options)
    server.update_bias(np.arange(12))
    bias = server.export()["router_bias"]
    nnx.jit(MoE.load)(server, nnx.state(trainer, nnx.Param))

    wanted, found = trainer.export() | {"router_bias": bias}, server.export()
    for name in ("gate_up", "down"):
        quantized = jax_ep.quantize(wanted[name], "int4")
        wanted |= {name: quantized.values, name + "_scales": quantized.scales}
    np.testing.assert_equal(found, jax.device_get(wanted))
    assert "from_latent" in nnx.state(server, nnx.Param)
    assert server(normal(8, 8))[0].shape == (8, 8)
