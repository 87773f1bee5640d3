"""What `balance.move` sends, and its use on larger meshes. See also conformance/test_move.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from moves import moved, moved_back, on_every_rank

from jax_ep import balance
from jax_ep._ops import api
from jax_ep.balance import _transport


@pytest.mark.ranks(4)
@pytest.mark.parametrize("check_vma", [True, False])
def test_each_array_keeps_its_own_shards_on_other_axes(ranks, transport, check_vma):
    ranks.mesh = Mesh(np.reshape(jax.devices()[:8], (2, 4)), ("tp", "ep"))
    group = ranks.group(num_experts=4, top_k=1, hidden=8, max_tokens=4)
    old, new = np.arange(4)[:, None], np.array([[1, 0], [2, 0], [2, -1], [0, 3]])
    x, specs = ranks.small_integers(6, dtype=np.float32), [P("ep", "tp"), P("ep")]

    @jax.shard_map(mesh=ranks.mesh, in_specs=(specs,), out_specs=specs, check_vma=check_vma)
    def move(params):
        return balance.move(params, old, new, group)

    ys, backward = jax.vjp(jax.jit(move), [x, x])
    y = moved(x[:, None], old, new)
    np.testing.assert_array_equal(ys, [y.reshape(8, 6)] * 2)
    np.testing.assert_array_equal(backward(ys)[0], [moved_back(y, old, new)[:, 0]] * 2)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_pipeline_stages_have_their_own_placements(ranks, transport, axis_type):
    ranks.mesh = mesh = Mesh(np.reshape(jax.devices()[:8], (2, 4)), ("pp", "ep"), (axis_type,) * 2)
    group = ranks.group(num_experts=4, top_k=1, hidden=8, max_tokens=4)
    old, news = np.arange(4)[:, None], np.array([[0, 1, 2, 3], [3, 3, 3, 0]])[..., None]
    x = ranks.small_integers(2, 6, dtype=np.float32).swapaxes(0, 1)

    @jax.shard_map(mesh=mesh, in_specs=(P("ep"), P()), out_specs=P("ep"))
    def stage(x, new):
        return balance.move(x, old, new, group)

    stages = jax.vmap(stage, spmd_axis_name="pp" if axis_type is AxisType.Auto else None)
    shardings = NamedSharding(mesh, P("pp", "ep")), NamedSharding(mesh, P("pp"))
    with jax.set_mesh(mesh):
        total = jax.grad(lambda *xs: (jnp.sum((y := stages(*xs)) ** 2), y), has_aux=True)
        dx, y = map(np.asarray, jax.jit(total)(*jax.device_put((x, news), shardings)))
    for n, new in enumerate(news):
        np.testing.assert_array_equal(y[n], x[n][new[:, 0]])
        np.testing.assert_array_equal(dx[n], moved_back(2 * y[n][:, None], old, new)[:, 0])


@pytest.mark.ranks(8)
def test_only_the_slots_that_change_rank_are_sent(ranks, transport, monkeypatch):
    group = ranks.group(num_experts=256, top_k=8, hidden=512, max_tokens=2)
    sent, dispatch, all_to_all = [], api.dispatch, lax.all_to_all

    def counted_dispatch(x, plan, **options):
        jax.debug.callback(sent.append, plan.counts.sum() * x[0].nbytes)
        return dispatch(x, plan, **options)

    def counted_all_to_all(x, *arguments, **options):
        if x.dtype == np.uint16:  # A plan's own tables are int32.
            jax.debug.callback(sent.append, x.nbytes + 0 * lax.axis_index("ep"))
        return all_to_all(x, *arguments, **options)

    monkeypatch.setattr(api, "dispatch", counted_dispatch)
    monkeypatch.setattr(lax, "all_to_all", counted_all_to_all)
    move = ranks.compile(lambda x, old, new: balance.move(x, old, new, group))
    x, old = ranks.small_integers(32, 4, 512), np.arange(256, dtype=np.int32).reshape(8, 32)

    def slots_sent(new):
        sent.clear()
        ranks.assert_equal(move(x, *on_every_rank(ranks, old, new)), moved(x, old, new))
        jax.effects_barrier()
        return sum(map(int, sent)) / x[0, 0].nbytes

    changed = old.copy()
    changed[[0, 3, 5, 6, 6], [1, 9, 2, 0, 7]] = 105, 1, 200, 40, 255  # Rank 6 receives two.
    assert slots_sent(old) == slots_sent(old[:, ::-1]) == 0
    # The relay takes two rounds, in each of which all eight ranks send twice.
    assert slots_sent(changed) == {"dispatch": 5, "relay": 2 * 8 * 2}[transport]
    replicated = np.where(old % 32 == 0, 0, old)  # One round serves all seven receivers.
    assert slots_sent(replicated) == {"dispatch": 7, "relay": 8 * 2}[transport]
    assert slots_sent(np.roll(old, 1, 0)) == {"dispatch": 256, "relay": 2 * 256}[transport]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("backend", "max_tokens", "slot_bytes", "dispatches"),
    [
        ("cuda", 128, 88_000_000, True),
        ("cuda", 1, 88_000_000, False),
        ("cuda", 1, 14_336, True),
        ("xla", 128, 88_000_000, False),
    ],
)
def test_the_kernels_carry_slots_unless_their_calls_are_tiny(
    ranks, monkeypatch, backend, max_tokens, slot_bytes, dispatches
):
    group = ranks.group(num_experts=2, top_k=1, hidden=7168, max_tokens=max_tokens)
    monkeypatch.setattr(type(group), "backend", backend)
    assert _transport._suits_dispatch(group, slot_bytes) == dispatches
