"""`balance.place`, and what `jax_ep.balance` refuses or promises without running."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep import balance
from jax_ep._tools.bench.routing import Routing, sample


def rank_loads(loads, placement):
    each = loads / np.bincount(placement[placement >= 0])
    return each[placement].sum(1, where=placement >= 0)


@settings(deadline=None, derandomize=True, database=None)
@given(
    loads=st.lists(st.floats(0, 1e300) | st.integers(0, 3), min_size=1, max_size=20),
    ranks=st.integers(1, 9),
    spare=st.integers(0, 4),
)
def test_every_expert_has_a_slot_and_no_rank_has_one_twice(loads, ranks, spare):
    slots = -(-len(loads) // ranks) + spare
    placement = balance.place(loads, num_ranks=ranks, slots_per_rank=slots)
    assert (placement.shape, placement.dtype) == ((ranks, slots), np.int32)
    assert set(placement.ravel()) - {-1} == set(range(len(loads)))
    for row in placement:
        assert len(set(row) - {-1}) == (row >= 0).sum() == min(slots, len(loads))


def test_a_hot_expert_gets_a_replica_on_every_rank():
    placement = balance.place([1, 1, 1000, 1, 1], num_ranks=4, slots_per_rank=2)
    assert (placement == 2).any(1).all()


@pytest.mark.parametrize(("num_ranks", "slots"), [(8, 33), (32, 9), (64, 5), (144, 3)])
def test_skewed_loads_come_out_even(num_ranks, slots):
    loads = np.bincount(sample(Routing.SKEWED, (1, 4096, 8), 256, seed=0).ravel(), minlength=256)
    placed = rank_loads(loads, balance.place(loads, num_ranks=num_ranks, slots_per_rank=slots))
    assert placed.max() < 1.05 * placed.mean()


def test_groups_stay_on_one_node_and_the_nodes_are_even():
    # Only the pairs (1, 8), (2, 7), (3, 6) and (4, 5) make equal nodes.
    loads = np.repeat(np.arange(1, 9), 32) * np.tile(np.arange(1, 33), 8)
    placement = balance.place(
        loads, num_ranks=32, slots_per_rank=9, ranks_per_node=8, experts_per_group=32
    )
    groups = sorted(np.unique(node // 32).tolist() for node in placement.reshape(4, -1))
    assert groups == [[0, 7], [1, 6], [2, 5], [3, 4]]
    placed = rank_loads(loads, placement)
    assert placed.max() < 1.01 * placed.mean()


@pytest.mark.parametrize("kind", [Routing.UNIFORM, Routing.SKEWED])
@pytest.mark.parametrize("groups", [{}, {"ranks_per_node": 8, "experts_per_group": 32}], ids=str)
@pytest.mark.parametrize(("noise", "most_changed"), [(0, 0), (0.01, 0.05), (0.1, 0.3)])
def test_a_small_change_of_the_loads_changes_few_slots(kind, groups, noise, most_changed):
    sizes = {"num_ranks": 32, "slots_per_rank": 9} | groups
    loads = np.bincount(sample(kind, (1, 4096, 8), 256, seed=0).ravel(), minlength=256)
    old = balance.place(loads, **sizes)
    loads = loads * np.random.default_rng(0).normal(1, noise, 256)
    new = balance.place(loads, **sizes, previous=old)
    assert (new != old).mean() <= most_changed
    fresh = balance.place(loads, **sizes)
    assert rank_loads(loads, new).max() <= 1.0101 * rank_loads(loads, fresh).max()


def test_a_placement_on_thousands_of_ranks_is_adjusted():
    rng, sizes = np.random.default_rng(0), {"num_ranks": 2048, "slots_per_rank": 1}
    old = balance.place(loads := rng.lognormal(size=1024), **sizes)
    loads *= rng.lognormal(0, 0.3, 1024)
    new, fresh = (balance.place(loads, **sizes, previous=each) for each in (old, None))
    assert (new != old).mean() < 0.1
    assert rank_loads(loads, new).max() <= 1.0101 * rank_loads(loads, fresh).max()


@settings(deadline=None, derandomize=True, database=None)
@given(data=st.data(), nodes=st.integers(1, 2), ranks=st.integers(1, 4), spare=st.integers(0, 5))
def test_any_previous_placement_leads_to_one_that_keeps_the_rules(data, nodes, ranks, spare):
    experts = 2 * nodes * data.draw(st.integers(1, 3))
    slots = -(-experts // (nodes * ranks)) + spare
    sizes = {"num_ranks": nodes * ranks, "slots_per_rank": slots}
    sizes |= {"ranks_per_node": ranks, "experts_per_group": 2}
    any_loads = st.lists(st.integers(0, 50), min_size=experts, max_size=experts).filter(any)
    loads, size = np.array(data.draw(any_loads)), nodes * ranks * slots
    written = st.lists(st.integers(-1, experts - 1), min_size=size, max_size=size)
    old = np.reshape(
        data.draw(written | any_loads.map(lambda x: balance.place(x, **sizes))), (-1, slots)
    )

    new, fresh = (balance.place(loads, **sizes, previous=each) for each in (old, None))
    assert set(new.ravel()) - {-1} == set(range(experts))
    assert all(len(set(row) - {-1}) == (row >= 0).sum() for row in new)
    assert sum(len(set(node[node >= 0] // 2)) for node in new.reshape(nodes, -1)) == experts // 2
    assert rank_loads(loads, new).max() <= 1.0101 * rank_loads(loads, fresh).max()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"previous": np.zeros((4, 2), int)}, ValueError, "`previous` has shape (4, 2)"),
        ({"previous": np.full((4, 3), 8)}, ValueError, "`previous` holds 8"),
        ({"previous": np.zeros((4, 3))}, TypeError, "`previous` has dtype float64"),
        ({"loads": np.ones((2, 8))}, ValueError, "`loads` has shape (2, 8)"),
        ({"loads": []}, ValueError, "`loads` has shape (0,)"),
        ({"loads": [1, -2]}, ValueError, "`loads[1]` is -2.0"),
        ({"loads": [np.nan]}, ValueError, "`loads[0]` is nan"),
        ({"num_ranks": 0}, ValueError, "`num_ranks` is 0"),
        ({"slots_per_rank": 2.5}, TypeError, "`slots_per_rank` is 2.5"),
        ({"slots_per_rank": 1}, ValueError, "cannot hold 8 experts. Use at least 2"),
        ({"ranks_per_node": 3}, ValueError, "Use one of [1, 2, 4]"),
        ({"experts_per_group": 4}, ValueError, "Pass `ranks_per_node` too"),
        ({"experts_per_group": 4, "ranks_per_node": 1}, ValueError, "dealt equally to 4 nodes"),
    ],
)
def test_bad_options_say_why(options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        balance.place(**{"loads": np.ones(8), "num_ranks": 4, "slots_per_rank": 3} | options)


IDS, PLACEMENT, WEIGHTS = np.zeros((4, 2), int), np.arange(32).reshape(16, 2), np.ones((2, 3))


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices()[:16]), ("ep",))


@pytest.fixture
def group(mesh):
    return jax_ep.Group(mesh, "ep", num_experts=32, top_k=2, hidden=8, max_tokens=4)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (balance.route, (IDS, PLACEMENT[:1]), ValueError, "with `P()` in `in_specs`"),
        (balance.route, (IDS, PLACEMENT[:, :1]), ValueError, "Make it with `num_experts=16`"),
        (balance.route, (IDS, PLACEMENT * 1.0), TypeError, "`placement` has dtype float32"),
        (balance.route, (IDS * 1.0, PLACEMENT), TypeError, "`expert_ids` has dtype float64"),
        (balance.move, (WEIGHTS, PLACEMENT, PLACEMENT.ravel()), ValueError, "`new` has shape"),
        (balance.move, ({"w": WEIGHTS.T}, *[PLACEMENT] * 2), ValueError, "`params['w']` has shape"),
        (balance.sum_replicas, (IDS[:2], PLACEMENT), TypeError, "holds an array of int32"),
    ],
)
def test_bad_calls_say_why(mesh, group, function, arguments, error, message):
    call = jax.shard_map(lambda: function(*arguments, group), mesh=mesh, in_specs=(), out_specs=P())
    with pytest.raises(error, match=re.escape(message)):
        jax.eval_shape(call)
    with pytest.raises(ValueError, match=f"`{function.__name__}` must run inside"):
        function(*arguments, group)
    with pytest.raises(TypeError, match=r"needs a jax_ep\.Group"):
        function(*arguments, mesh)


def test_random_keys_move_only_as_their_data(mesh, group):
    keys = jax.random.split(jax.random.key(0), PLACEMENT.size)
    move = jax.shard_map(
        lambda x: balance.move({"rng": x}, PLACEMENT, PLACEMENT, group)["rng"],
        mesh=mesh,
        in_specs=P("ep"),
        out_specs=P("ep"),
    )
    with pytest.raises(TypeError, match=r"`params\['rng'\]` holds random keys.*key_data"):
        jax.eval_shape(move, keys)
    assert jax.eval_shape(move, jax.random.key_data(keys)).dtype == jnp.uint32


@pytest.mark.parametrize(
    "function",
    [lambda w, p, group: balance.move(w, p, p[::-1], group), balance.sum_replicas],
    ids=["move", "sum_replicas"],
)
def test_no_rank_gathers_all_experts(mesh, group, function):
    call = jax.shard_map(
        lambda *xs: function(*xs, group), mesh=mesh, in_specs=(P("ep"), P()), out_specs=P("ep")
    )
    weights = jax.ShapeDtypeStruct((32, 256, 256), jnp.float32)
    memory = jax.jit(call).lower(weights, PLACEMENT).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * memory.output_size_in_bytes  # A gather would need 16.
