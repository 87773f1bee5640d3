"""`get_group`. runtime/test_processes.py has it in a job."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep import moe
from jax_ep._runtime.process import THIS_PROCESS

SIZES = {"num_experts": 4, "top_k": 1, "hidden": 8}


@pytest.fixture(autouse=True)
def _no_groups_yet(monkeypatch):
    monkeypatch.setattr(THIS_PROCESS, "cached_groups", [])


def make_mesh(order=(0, 1), axis_type=AxisType.Auto):
    return Mesh(np.array(jax.devices())[list(order)], ("ep",), (axis_type,))


def counts(ids):
    return jax_ep.plan(ids, jax_ep.get_group("ep", max_tokens=len(ids), **SIZES)).counts


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_traced_function_finds_the_mesh_in_context(axis_type):
    with jax.set_mesh(make_mesh(axis_type=axis_type)):
        ids = jax.device_put(np.int32([[0], [3], [3], [1], [3], [-1]]), P("ep"))
        found = jax.jit(jax.shard_map(counts, in_specs=P("ep"), out_specs=P("ep")))(ids)
    assert found.tolist() == [1, 1, 0, 3]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_older_mesh_context_serves_too():
    with make_mesh() as mesh:
        program = jax.jit(jax.shard_map(counts, mesh=mesh, in_specs=P("ep"), out_specs=P("ep")))
        assert program(np.int32([[2], [2]])).tolist() == [0, 0, 2, 0]


def test_a_group_serves_all_that_fits_it_for_as_long_as_it_is_open():
    def get(max_tokens, **options):
        return jax_ep.get_group(
            "ep", max_tokens=max_tokens, **SIZES | {"mesh": make_mesh()} | options
        )

    first, larger = get(5), get(9)
    assert larger is not first
    assert [get(tokens) for tokens in (1, 8, 16)] == [first, first, larger]
    others = {"hidden": 16}, {"mode": "latency"}, {"mesh": make_mesh((1, 0))}
    assert len({first, *(get(5, **options) for options in others)}) == 4
    first.close()
    assert get(5) is larger


def test_a_layer_takes_a_group_from_an_explicit_mesh_in_context():
    results = []
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(make_mesh(axis_type=axis_type)):
            layer = moe.Layer(jax_ep.get_group("ep", max_tokens=2, **SIZES), 4)
            results.append(jax.jit(layer)(*layer.init(jax.random.key(0)), np.ones((4, 8)))[0])
    assert np.any(results[0])
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("call", ["expert_mlp", "apply_experts", "layer"])
def test_whole_layers_refuse_a_trace_from_another_order_of_devices(call):
    def run(x):
        group, ids = jax_ep.get_group("ep", max_tokens=1, **SIZES), x[:, :1].astype(np.int32)
        gate_up, down = np.ones((2, 8, 8), np.float32), np.ones((2, 4, 8), np.float32)
        if call == "expert_mlp":
            return jax_ep.expert_mlp(x, ids, x[:, :1], gate_up, down, group)
        if call == "apply_experts":
            return jax_ep.apply_experts(lambda _, x, __: x, (), x, ids, None, group, capacity=2)
        params = {"router_kernel": np.ones((8, 4), np.float32), "gate_up": gate_up, "down": down}
        return moe.Layer(group, 4)(params, {"router_bias": np.zeros(4, np.float32)}, x)[0]

    program, x = jax.jit(jax.shard_map(run, in_specs=P("ep"), out_specs=P("ep"))), np.ones((2, 8))
    with jax.set_mesh(make_mesh()):
        program.lower(x)
    with jax.set_mesh(make_mesh((1, 0))), pytest.raises(ValueError, match=r"jax\.clear_caches"):
        program.lower(x)


def test_a_trace_is_not_reused_on_another_order_of_devices():
    program = jax.jit(jax.shard_map(counts, in_specs=P("ep"), out_specs=P("ep")))
    ids = np.int32([[0], [0]])
    with jax.set_mesh(make_mesh()):
        program(ids)
    with jax.set_mesh(make_mesh((1, 0))):
        with pytest.raises(ValueError, match=r"used on .* \[1, 0\].*jax.clear_caches"):
            program(ids)
        jax.clear_caches()
        assert program(ids).tolist() == [2, 0, 0, 0]


def test_wrong_calls_are_refused():
    with pytest.raises(ValueError, match=r"jax.set_mesh\(mesh\)"):
        jax_ep.get_group("ep", max_tokens=1, **SIZES)
    with pytest.raises(TypeError, match=r"`max_tokens` is .* known before tracing"):
        jax.jit(lambda n: jax_ep.get_group("ep", max_tokens=n, mesh=make_mesh(), **SIZES))(1)
    with pytest.raises(TypeError, match="`mesh` is a AbstractMesh"):
        jax_ep.get_group("ep", max_tokens=1, mesh=make_mesh().abstract_mesh, **SIZES)
