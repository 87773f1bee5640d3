"""`load` from arrays that are read by slices, and under `jit` from another layer's devices."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_models import AUTO, EXPLICIT, SHARDED, assert_close, make_group, make_mesh, normal

from jax_ep.moe import Layer

KEY = jax.random.key(0)
PLACEMENT = np.array([[0, 1, 2, 3], [4, 5, 0, -1]])


class Lazy:
    """Counts how often each value is read. NumPy cannot take it whole."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.reads, self.largest = np.zeros(array.shape, np.uint8), 0

    def __getitem__(self, index):
        assert [type(each) for each in index] == [slice] * len(self.shape)
        self.reads[index] += 1
        self.largest = max(self.largest, self.array[index].size)
        return self.array[index].copy()


def weights_of(experts, hidden, width):
    return {
        "router_kernel": normal(hidden, experts),
        "router_bias": normal(experts),
        "gate_up": normal(experts, hidden, 2 * width),
        "down": normal(experts, width, hidden),
    }


@pytest.mark.parametrize("in_halves", [False, True])
@pytest.mark.parametrize("axes", [{}, SHARDED], ids=["replicated", "sharded"])
def test_each_part_is_read_once_for_each_slot_that_holds_it(axes, in_halves):
    group = make_group(make_mesh(fsdp=2, ep=2, tensor=2), num_experts=8)
    layer, weights = Layer(group, 14, num_experts=6, **axes), weights_of(6, 20, 14)
    halves = {"gate_up": weights["gate_up"].reshape(6, 20, 2, 14)} if in_halves else {}
    lazy = {name: Lazy(x) for name, x in (weights | halves).items()}
    assert_close(layer.export(*layer.load(lazy, PLACEMENT)), weights, tolerance=0)
    for name in ("gate_up", "down"):
        assert (lazy[name].reads.reshape(6, -1).T == [2, 1, 1, 1, 1, 1]).all()
    assert lazy["down"].largest == 20 * 14 // (4 if axes else 1)


@pytest.mark.parametrize("options", [{"param_dtype": jnp.bfloat16}, {"quantized": "int4"}], ids=str)
def test_the_host_holds_about_one_expert(options):
    group = make_group(make_mesh(ep=2), num_experts=32, hidden=256)
    layer, weights = Layer(group, 256, **options), weights_of(32, 256, 256)
    lazy = {name: Lazy(x) for name, x in weights.items()}
    layer.load(lazy)  # Compiling takes memory too.
    tracemalloc.start()
    loaded = layer.load(lazy)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * (weights["gate_up"][0].nbytes + weights["down"][0].nbytes)
    assert_close(loaded, jax.jit(layer.load)(weights), tolerance=0)


def test_a_trainer_s_weights_reach_a_quantised_server_on_another_mesh():
    """The trainer has idle experts and a tensor axis, and the server has a placement."""
    sizes = {"hidden": 64, "num_experts": 8}
    group = make_group(make_mesh(EXPLICIT, fsdp=2, ep=2, tensor=2), spare_slots=1, **sizes)
    trainer = Layer(group, 32, num_experts=6, **SHARDED)
    server = Layer(make_group(make_mesh(AUTO, ep=8), **sizes), 32, num_experts=6, quantized="mxfp4")
    params, state = trainer.load(weights := weights_of(6, 64, 32))
    load = jax.jit(server.load)
    with jax.set_mesh(group._config.mesh), jax.transfer_guard_device_to_host("disallow"):
        loaded = load(params | state)
        not_idle = load(params | state | {"down": params["down"] + 1})
    assert_close(loaded, server.load(weights), tolerance=0)
    assert jax.tree.map(lambda x: x.sharding, loaded) == server.shardings()
    assert np.isnan(not_idle[0]["router_kernel"]).all()


def test_traced_values_and_scales_by_slot_return_to_their_order():
    mesh, weights = make_mesh(ep=2), weights_of(6, 20, 14)
    placed = Layer(make_group(mesh, num_experts=8), 14, num_experts=6, quantized=True)
    in_order = Layer(make_group(mesh), 14, quantized=True)
    params, state = placed.load(weights, PLACEMENT[::-1])
    load = jax.jit(in_order.load)
    assert_close(in_order.export(*load(params | state)), placed.export(params, state), tolerance=0)
    lost = jax.device_put(np.minimum(PLACEMENT, 4).ravel(), state["flat_placement"].sharding)
    assert np.isnan(load(params | state | {"flat_placement": lost})[0]["router_kernel"]).all()


@pytest.mark.parametrize(
    ("trained_on", "served_on"),
    [
        ({"fsdp": 2, "ep": 4, "tensor": 2}, {"ep": 16}),
        ({"fsdp": 2, "ep": 4}, {"ep": 4, "tensor": 2}),
    ],
    ids=["three axes into one", "an axis across two"],
)
def test_no_device_holds_all_experts_on_their_way_to_a_server(trained_on, served_on):
    def axes_of(mesh):
        return {option: axis for option, axis in SHARDED.items() if axis in mesh}

    sizes = {"hidden": 256, "num_experts": 64}
    trainer = Layer(make_group(make_mesh(**trained_on), **sizes), 256, **axes_of(trained_on))
    group = make_group(make_mesh(**served_on), **sizes)
    server = Layer(group, 256, quantized="int4", **axes_of(served_on))
    params, state = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(trainer.init, KEY),
        trainer.shardings(),
    )
    compiled = jax.jit(server.load).lower(params | state).compile()
    assert compiled.output_shardings == server.shardings()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * 256 * 512 * 4  # All of `gate_up`.
    with pytest.raises(TypeError, match="have none"):
        jax.eval_shape(jax.grad(lambda p: server.load(p)[1]["down_scales"].sum()), params)
