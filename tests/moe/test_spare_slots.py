"""A layer whose group lends experts is the plain layer, in fewer rounds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_models import (
    EXPERTS,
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

import jax_ep
from jax_ep._tools.bench.routing import recorded
from jax_ep.moe import Layer

KEY = jax.random.key(0)
FULL = {"shared_width": 6, "use_bias": True, "bias_init": jax.nn.initializers.normal(1)}


def test_granite_s_routing_takes_one_round_and_matches_a_dense_layer():
    all_ids, all_weights = recorded()
    sizes = {"num_experts": 32, "top_k": 8, "max_tokens": 256}
    layer = Layer(make_group(make_mesh(ep=8), spare_slots=2, **sizes), WIDTH, capacity_factor=1.03)
    (params, state), x = layer.init(KEY), normal(2048, HIDDEN)

    def sparse(params, x, weights, ids):
        y, _, routing = layer(
            params, state, x, expert_ids=ids, weights=weights, return_routing=True
        )
        return jnp.sin(y).sum(), (y, routing.num_rounds)

    def dense(params, x, weights, ids):
        shares = jnp.einsum("tk,tke->te", weights, jax.nn.one_hot(ids, 32))
        gate, up = jnp.split(jnp.einsum("th,ehw->tew", x, params["gate_up"]), 2, -1)
        y = jnp.einsum("tew,ewh->th", shares[..., None] * jax.nn.silu(gate) * up, params["down"])
        return jnp.sin(y).sum(), (y, 1)

    found, wanted = (jax.jit(jax.grad(f, (0, 1, 2), has_aux=True)) for f in (sparse, dense))
    for ids, weights in zip(np.int32(all_ids), np.float32(all_weights), strict=True):
        assert np.bincount(ids.ravel() // 4).max() > 1.1 * ids.size / 8
        arguments = x, weights, ids
        assert_close(found(params, *arguments), wanted(jax.device_get(params), *arguments))


@pytest.mark.parametrize("gives_ids", [False, True], ids=["the router's", "given"])
def test_loans_work_with_every_option_of_the_layer(gives_ids):
    """Rank 0 of each copy of the group holds four of the six experts."""
    x, random = normal(4 * 320, HIDDEN), np.random.default_rng(0)
    given = {"mask": random.random(len(x)) < 0.95}
    if gives_ids:
        given["expert_ids"] = random.integers(-1, 4, (len(x), 2))
    policy = jax.checkpoint_policies.save_only_these_names("jax_ep.plan", "jax_ep.gate_up")

    def run(layer):
        @functools.partial(jax.checkpoint, policy=policy if gives_ids else None)
        def loss(params, x):
            y, stats, routing = layer(params, state, x, return_routing=True, **given)
            return jnp.sin(y).sum() + stats.balance_loss, (y, stats, routing.num_rounds)

        params, state = layer.init(KEY)
        (grads, of_x), (*results, rounds) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x)
        return (layer.export(grads, state), of_x, results), grads, rounds

    mesh = make_mesh(fsdp=2, ep=2, tensor=2)
    group = make_group(mesh, num_experts=8, max_tokens=320, spare_slots=2)
    options = {"capacity_factor": 1.1, "parts": 1 + gives_ids, **FULL, **SHARDED}
    found, grads, rounds = run(Layer(group, WIDTH, num_experts=EXPERTS, **options))
    wanted, *_ = run(Layer(make_group(make_mesh(ep=1), max_tokens=len(x)), WIDTH, **FULL))
    assert_close(found, wanted)
    assert np.sum(np.asarray(found[2][1].loads)[:4]) > 1.1 * 2 * len(x) / 2  # Too many for a round.
    assert rounds == 1
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        assert not np.asarray(grads[name])[EXPERTS:].any()


@pytest.mark.parametrize("axes", [(0, None), (None, 0)], ids=["routings", "gate_up"])
def test_under_vmap_shared_weights_get_the_batch_s_gradient_once(axes):
    mesh, random = make_mesh(ep=2), np.random.default_rng(0)
    stacks = random.integers(2, size=(2, 3, 16, 1)), normal(2, 3, 2, HIDDEN, 2 * WIDTH)
    ids, gate_up = (x[:, 0] if axis is None else x for x, axis in zip(stacks, axes, strict=True))
    x, down = normal(2, 16, HIDDEN), normal(2, 2, WIDTH, HIDDEN)

    def gradients(spare_slots):
        group = make_group(mesh, num_experts=4, top_k=1, max_tokens=16, spare_slots=spare_slots)

        def loss(*given):
            gate_up, down, ids, x = (each[0] for each in given)

            def one(ids, gate_up):
                return jax_ep.expert_mlp(x, ids, x[:, :1], gate_up, down, group, capacity=20)

            return jax.lax.psum((jax.vmap(one, axes)(ids, gate_up) ** 2).sum(), "ep")

        mapped = jax.shard_map(loss, mesh=mesh, in_specs=jax.P("ep"), out_specs=jax.P())
        return jax.jit(jax.grad(mapped, (0, 1)))(gate_up, down, ids, x)

    assert_close(gradients(1), gradients(0))


@pytest.mark.parametrize("options", [FULL, {"quantized": True}], ids=["biases", "quantised"])
def test_a_padded_layer_has_the_plain_layer_s_experts_and_then_zeros(options):
    plain = make_layer(make_mesh(ep=2), **options)
    padded = make_layer(make_mesh(EXPLICIT, ep=4), slots=12, spare_slots=1, **options)
    weights, (params, state) = plain.export(*plain.init(KEY)), padded.init(KEY)
    assert padded.placement(state) is None
    for name, value in jax.device_get(params | state).items():
        assert_close(value[: len(weights[name])], weights[name], tolerance=0)
        assert not value[len(weights[name]) :].any()
    assert_close(padded.export(params, state), weights, tolerance=0)

    placed = make_layer(make_mesh(ep=5), slots=10, **options)
    served = placed.load(params | state)
    for source in (weights, params | state, served[0] | served[1]):
        assert_close(padded.load(source), (params, state), tolerance=0)


def test_an_idle_expert_s_id_gives_nan():
    layer = make_layer(make_mesh(ep=2), slots=8, spare_slots=1)
    ids = np.array([[0, 5], [6, 0], [-1, 4], [1, 7], [8, 2], [3, -1]])
    y, stats = layer(*layer.init(KEY), normal(6, HIDDEN), expert_ids=ids, weights=np.ones((6, 2)))
    assert np.isnan(y).mean(1).tolist() == [0, 1, 0, 1, 1, 0]
    assert stats.loads.tolist() == [2, 1, 1, 1, 1, 1]


def test_arrays_by_slot_are_not_taken_for_a_padded_layer_s():
    placed, padded = (make_layer(make_mesh(ep=2), slots=8, spare_slots=n) for n in (0, 1))
    params, state = placed.init(KEY, np.array([[5, 2, 4, 0], [1, 3, 2, 5]]))
    with pytest.raises(ValueError, match=r"lie by slot.*`slots_to_experts`"):
        padded(params, state, normal(4, HIDDEN))
    with pytest.raises(ValueError, match=r"needs \(6, 20, 28\).*Pass `params \| state`"):
        padded.load(params)
    with pytest.raises(ValueError, match="not idle zeros"):
        padded.load(params | {"router_bias": state["router_bias"]})


def test_a_layer_that_lends_takes_no_placement():
    layer = make_layer(make_mesh(ep=2), slots=8, spare_slots=1)
    arrays, placement = layer.init(KEY), np.arange(8).reshape(2, 4) % EXPERTS
    for use, *arguments in (
        (layer.init, KEY),
        (layer.load, layer.export(*arrays)),
        (layer.rebalance, *arrays),
    ):
        with pytest.raises(ValueError, match=r"`spare_slots=1`.*takes no placement"):
            use(*arguments, placement)


def test_experts_that_the_ranks_do_not_divide_are_led_to_padding():
    with pytest.raises(ValueError, match=r"Pad to 8.*num_experts=6\)`.*`spare_slots`"):
        make_group(make_mesh(ep=4))
