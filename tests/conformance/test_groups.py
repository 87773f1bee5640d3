"""Groups on larger meshes, side by side, and closing."""

import functools
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import Setup, layer, on_gpu
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from oracle import DenseLayer, Routing

import jax_ep
from jax_ep._backends import scheduling
from jax_ep._runtime import grids, topology


@pytest.mark.ranks(8, setups=[Setup("latency"), Setup("throughput", 1)])
@pytest.mark.parametrize(
    "axis_name", ["a", "c", ("a", "b"), ("c", "a"), ("b", "c", "a")], ids="".join
)
def test_a_group_lies_on_any_axes_and_the_others_make_copies(ranks, axis_name):
    devices = ranks.random.permutation(jax.devices()[:8]).reshape(2, 2, 2)
    ranks.mesh = Mesh(devices, ("a", "b", "c"), axis_types=(AxisType.Explicit,) * 3)
    ranks.axes = (*(axis for axis in "abc" if axis not in axis_name), *axis_name)
    size = math.prod(2 for _ in axis_name)
    group = ranks.group(axis_name, num_experts=2 * size, top_k=2, hidden=8, max_tokens=5)
    assert (group.num_ranks, group.num_local_experts) == (size, 2)

    def there_and_back(x, ids):
        plan = jax_ep.plan(ids, group, capacity=12)
        rows = jax_ep.dispatch(x, plan)
        return rows, jax_ep.combine(rows, plan)

    def expected(x, ids):
        truth = Routing(ids, 2 * size, 12)
        return truth.dispatch(x), truth.combine(truth.dispatch(x))

    x, ids = ranks.small_integers(5, 8), ranks.expert_ids(5, 2, experts=2 * size)
    copies = map(expected, np.split(x, 8 // size), np.split(ids, 8 // size))
    ranks.assert_equal(
        ranks.run(there_and_back, x, ids), jax.tree.map(lambda *xs: np.concatenate(xs), *copies)
    )


@pytest.mark.ranks(8, setups=[Setup()])
def test_rows_may_be_split_over_another_axis_that_the_routing_does_not_vary_on(ranks):
    ranks.mesh, ranks.size = Mesh(ranks.mesh.devices.reshape(4, 2), ("ep", "tp")), 4
    group = ranks.group(num_experts=8, top_k=2, hidden=8, max_tokens=5)
    x, ids, weights, scales = inputs = ranks.layer_inputs(group, 5, 2, 16)

    @jax.shard_map(
        mesh=ranks.mesh,
        in_specs=(P("ep", None, "tp"), *[P("ep")] * 3),
        out_specs=P("ep", None, "tp"),
    )
    def split(*arrays):
        return layer(group, *(x[0] for x in arrays))[None]

    def gradients(x, ids, weights, scales):
        return jax.vjp(lambda x, w, s: split(x, ids, w, s), x, weights, scales)[1](x)

    actual = jax.jit(gradients)(*ranks.put((x, ids, weights, scales)))
    ranks.assert_equal(actual, DenseLayer(*inputs).gradients(x))


@pytest.mark.ranks(3)
def test_several_groups_work_side_by_side(ranks):
    groups = [ranks.group(num_experts=3 * n, top_k=n, hidden=8, max_tokens=9) for n in (1, 2, 3)]
    groups.pop(1).close()
    inputs = [ranks.layer_inputs(group, 9, n, 8) for group, n in zip(groups, (1, 3), strict=True)]
    actual = ranks.run(
        lambda *each: [layer(g, *xs) for g, xs in zip(groups, each, strict=True)], *inputs
    )
    ranks.assert_equal(actual, [DenseLayer(*xs).y for xs in inputs])


def test_closing_waits_for_calls_in_flight_and_frees_the_buffers(ranks):
    with ranks.group(num_experts=ranks.size, top_k=2, hidden=8, max_tokens=9) as group:
        assert (group.backend, group.buffer_bytes > 0) == (
            ("cuda", True) if on_gpu() else ("xla", False)
        )
        inputs = ranks.layer_inputs(group, 9, 2, 8)
        program = jax.jit(ranks.mapped(functools.partial(layer, group)))
        results = [program(*ranks.put(inputs)) for _ in range(10)]
    assert group.buffer_bytes == 0
    ranks.assert_equal(results, [DenseLayer(*inputs).y] * 10)


@pytest.mark.kernels
@pytest.mark.ranks(1)
def test_a_compiled_program_fails_once_its_group_is_closed(ranks):
    with ranks.group(num_experts=2, top_k=2, hidden=8, max_tokens=9) as group:
        inputs = ranks.layer_inputs(group, 9, 2, 8)
        program = ranks.compile(
            functools.partial(layer, group), compiler_options={"xla_gpu_enable_command_buffer": ""}
        )
        program(*inputs)
    with pytest.raises(Exception, match="is closed"):
        program(*inputs)


@pytest.mark.kernels
@pytest.mark.ranks(1)
def test_calls_pass_the_launch_gate_when_ranks_share_a_process(ranks, monkeypatch):
    # One GPU gives a process one device. threads_test.cc has the gate with several ranks.
    monkeypatch.setattr(topology, "ranks_share_a_process", lambda *_: True)
    group = ranks.group(num_experts=2, top_k=2, hidden=8, max_tokens=9)
    inputs = ranks.layer_inputs(group, 9, 2, 8)
    program = ranks.compile(functools.partial(layer, group))
    assert "_gated" in program.lower(*inputs).as_text()
    ranks.assert_equal([program(*inputs) for _ in range(3)], [DenseLayer(*inputs).y] * 3)


@pytest.mark.kernels
@pytest.mark.ranks(2, setups=[Setup()])
def test_auto_takes_the_kernels_or_says_why_not(ranks):
    options = {"num_experts": 2, "hidden": 8, "max_tokens": 4}
    assert ranks.group(backend="auto", top_k=2, **options).backend == "cuda"
    with pytest.warns(UserWarning, match="`top_k` is 256, but the kernels take at most 255"):
        assert ranks.group(backend="auto", top_k=256, **options).backend == "xla"
    with pytest.raises(ValueError, match="`top_k` is 256"):
        ranks.group(top_k=256, **options)


@pytest.mark.kernels
@pytest.mark.ranks(8, setups=[Setup()])
def test_buffers_of_a_large_model_stay_small(ranks):
    group = ranks.group(num_experts=256, top_k=8, hidden=7168, max_tokens=4096)
    for_parts = group._narrow.buffer_bytes if group._narrow else 0
    assert group.buffer_bytes - for_parts < 2**26
    assert for_parts < 2**24


@pytest.mark.kernels
@pytest.mark.ranks(8, setups=[Setup()])
def test_parts_on_few_sms_give_the_same_bits_and_are_counted(ranks, monkeypatch):
    with monkeypatch.context() as patch:  # As on whole GPUs, with a jax that overlaps.
        patch.setattr(grids, "beside_products", lambda _: 2)
        patch.setattr(scheduling, "OVERLAPS_CUSTOM_CALLS", True)
        group = ranks.group(num_experts=16, top_k=2, hidden=64, max_tokens=256, counters=True)
    x, ids, weights, _ = ranks.layer_inputs(group, 256, 2, 64, jnp.bfloat16)
    kernels = ranks.small_integers(2, 64, 128), ranks.small_integers(2, 64, 64)

    def run(parts):
        call = functools.partial(jax_ep.expert_mlp, group=group, capacity=4096, parts=parts)
        return ranks.run(call, x, ids, weights, *kernels)

    ranks.assert_equal(run(2), run(1))
    (both,), (narrow,) = group.counters(), group._narrow.counters()
    loads = np.bincount(ids[ids >= 0], minlength=16).reshape(8, 2)[both.rank]
    assert (narrow.loads.tolist(), both.loads.tolist()) == (loads.tolist(), (2 * loads).tolist())
    group.close()
    assert group.buffer_bytes == 0


@pytest.mark.kernels
@pytest.mark.ranks(3, setups=[Setup("throughput"), Setup("latency", 1)])
def test_counters_give_each_experts_load_and_the_waits_for_a_late_rank(ranks):
    group = ranks.group(num_experts=6, top_k=2, hidden=8, max_tokens=9, counters=True)
    inputs = ranks.layer_inputs(group, 9, 2, 8)
    program = ranks.compile(functools.partial(layer, group, capacity=4))
    program(*inputs)
    ranks.meet("begin")
    before = group.counters()
    time.sleep(0.5 * (before[0].rank == 1))
    program(*inputs)
    loads = 2 * np.bincount(inputs[1].ravel() + 1, minlength=7)[1:].reshape(3, 2)
    for now, then in zip(group.counters(), before, strict=True):
        assert now.loads.tolist() == loads[now.rank].tolist()
        waited = now.waited_for_arrival - then.waited_for_arrival
        assert (waited >= 0).all()
        assert now.rank == 1 or jax.process_count() == 1 or waited.argmax() == 1
