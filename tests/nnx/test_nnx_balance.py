"""`nnx.MoE` with a placement, and on more mesh axes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from moe_models import EXPLICIT, HIDDEN, SHARDED, WIDTH, assert_close, make_group, make_mesh, normal

from jax_ep import balance
from jax_ep.nnx import MoE

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("error::UserWarning:flax.*")]
FIRST, SECOND = np.array([[[0, 1, 2, 3], [4, 5, 0, -1]], [[5, 2, 4, 0], [1, 3, 2, 5]]])
X = normal(16, HIDDEN)
output = nnx.jit(lambda layer: layer(X)[0])


class Model(nnx.Module):
    def __init__(self, group, **options):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List(MoE(group, WIDTH, rngs=rngs, **options) for _ in range(2))
        self.down = nnx.Param(jnp.ones((8, 1)))  # It only looks like an array of experts.

    def __call__(self, x):
        for layer in self.layers:
            x += self.down[...].mean() * layer(x)[0]
        return x


def test_an_optimiser_s_state_moves_with_the_experts():
    """With no replica, which would sway Adafactor: it scales its steps by whole arrays."""
    rule = optax.chain(optax.adafactor(0.03, min_dim_size_to_factor=9), optax.trace(0.9))
    group = make_group(make_mesh(fsdp=2, ep=2))
    placements = np.array([[[0, 1, 2], [3, 4, 5]], [[5, 2, 4], [1, 3, 0]]])

    def train(rebalances):
        model = Model(group, placement=placements[0], fsdp_axis="fsdp")
        optimizer, losses = nnx.Optimizer(model, rule, wrt=nnx.Param), []
        for number in range(4):
            losses.append(float(step(model, optimizer)))
            if rebalances:
                model.layers[number % 2].rebalance(placements[1], optimizer, model=model)
        return losses, model.layers[0].placement

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: (model(X) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    losses, placement = train(True)
    assert_close(losses, train(False)[0])
    np.testing.assert_array_equal(placement, placements[1])
    assert losses[-1] < 0.9 * losses[0]


def test_replicas_stay_identical_and_nothing_is_compiled_again():
    mesh, compilations = make_mesh(EXPLICIT, fsdp=2, ep=2, tensor=2), []
    layer = MoE(
        make_group(mesh, num_experts=8), WIDTH, placement=FIRST, rngs=nnx.Rngs(0), **SHARDED
    )

    @nnx.jit
    def step(layer, optimizer):
        grads, stats = nnx.grad(lambda m: ((r := m(X))[0].sum(), r[1]), has_aux=True)(layer)
        optimizer.update(layer, grads)
        return stats.loads

    def count(event, *_, **__):
        compilations.append(event.endswith("backend_compile_duration"))

    with jax.set_mesh(mesh):
        optimizer = nnx.Optimizer(layer, optax.adam(0.01), wrt=nnx.Param)
        for number in range(4):
            if number == 2:
                jax.monitoring.register_event_duration_secs_listener(count)
            loads = np.roll(np.asarray(step(layer, optimizer)) ** 3, number)
            slots, before = np.ravel(layer.placement), output(layer)
            held = np.asarray(layer.down[...])[slots >= 0]
            np.testing.assert_array_equal(held, layer.export()["down"][slots[slots >= 0]])
            new = balance.place(loads, num_ranks=2, slots_per_rank=4, previous=layer.placement)
            layer.rebalance(new, optimizer)
            assert_close(output(layer), before)
    jax.monitoring.unregister_event_duration_listener(count)
    assert not any(compilations)


def test_an_optimiser_of_several_layers_needs_its_model():
    model = Model(make_group(make_mesh(ep=2), num_experts=8), placement=FIRST)
    optimizer, layer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param), model.layers[0]
    with pytest.raises(ValueError, match="Pass the module that it was made for as `model`"):
        layer.rebalance(SECOND, optimizer)
    with pytest.raises(ValueError, match="`model` does not hold this layer"):
        layer.rebalance(SECOND, optimizer, model=Model(layer.group, placement=FIRST))
    with pytest.raises(ValueError, match="`model` has none there"):
        layer.rebalance(SECOND, optimizer, model=layer)
    np.testing.assert_array_equal(layer.placement, FIRST)


def test_a_frozen_layer_moves_no_other_s_state_and_an_average_follows():
    model = Model(make_group(make_mesh(ep=2), num_experts=8), placement=FIRST)
    frozen, trained = model.layers
    rule = optax.ema(0.5)._replace(init=lambda params: params)  # Its state is the parameters.
    optimizer = nnx.Optimizer(model, rule, wrt=nnx.All(nnx.Param, nnx.PathContains(1)))
    holders = [optimizer, average := nnx.EMA(model, 0.9, only=nnx.Param)]
    with pytest.raises(ValueError, match="as `model`"):
        frozen.rebalance(SECOND, optimizer)
    for layer, placement in ((frozen, SECOND), (trained, FIRST[::-1])):
        layer.rebalance(placement, holders, model=model)
    assert_close(optimizer.opt_state["layers"][1], nnx.state(trained, nnx.Param), tolerance=0)
    assert_close(average.params, nnx.state(model, nnx.Param), tolerance=0)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (optax.flatten(optax.adam(1)), "without `optax.flatten`"),
        (optax.scale_by_lbfgs(3), r"shape \(3, 14, "),
        (optax.adafactor(1, min_dim_size_to_factor=2), r"shape \(14, 20\)"),
    ],
    ids=["flat", "slots second", "as many slots as the width"],
)
def test_state_whose_slots_cannot_be_found_is_refused(rule, words):
    first = balance.place(np.ones(8), num_ranks=2, slots_per_rank=7)
    layer = MoE(
        make_group(make_mesh(ep=2), num_experts=14), WIDTH, placement=first, rngs=nnx.Rngs(0)
    )
    with pytest.raises(ValueError, match=words):
        layer.rebalance(first[::-1], nnx.Optimizer(layer, rule, wrt=nnx.Param))
    np.testing.assert_array_equal(layer.placement, first)


def test_a_checkpoint_holds_its_placement_and_opens_on_other_ranks(tmp_path):
    def make(ranks, slots, seed):
        group = make_group(make_mesh(ep=ranks), num_experts=ranks * slots)
        placement = balance.place(np.ones(6), num_ranks=ranks, slots_per_rank=slots)
        return MoE(group, WIDTH, placement=placement, rngs=nnx.Rngs(seed))

    layer = make(2, 4, seed=0)
    layer.rebalance(SECOND)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", nnx.state(layer))
        checkpointer.wait_until_finished()
        as_many, more = make(4, 2, seed=1), make(5, 2, seed=2)
        target = nnx.state(as_many)
        nnx.update(as_many, checkpointer.restore(tmp_path / "layer", target))
        more.load(checkpointer.restore(tmp_path / "layer"))
    np.testing.assert_array_equal(as_many.placement, SECOND.reshape(4, 2))
    assert_close([output(as_many), output(more)], [output(layer)] * 2)


def test_a_stack_is_rebalanced_and_scanned():
    group = make_group(make_mesh(ep=2, tensor=2), num_experts=8)

    @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: None})
    def make(key):
        return MoE(group, WIDTH, placement=FIRST, tensor_axis="tensor", rngs=nnx.Rngs(key))

    stack = make(jax.random.split(jax.random.key(0)))
    run = nnx.jit(nnx.scan(lambda x, layer: x + layer(x)[0], out_axes=nnx.Carry))
    before = run(X, stack)
    stack.rebalance(
        np.stack([SECOND, FIRST[::-1]]), nnx.Optimizer(stack, optax.adam(1), wrt=nnx.Param)
    )
    np.testing.assert_array_equal(stack.placement, [SECOND, FIRST[::-1]])
    assert_close(run(X, stack), before)


def test_logical_names_follow_flax_s_rules():
    mesh = make_mesh(data=2, ep=2, model=2)
    names = {"fsdp_axis": "embed", "tensor_axis": "mlp", "shared_width": 4}

    def specs(**rules):
        with nnx.logical_axis_rules(tuple(rules.items())), jax.set_mesh(mesh):
            layer = nnx.eval_shape(lambda: MoE(make_group(mesh), WIDTH, rngs=nnx.Rngs(0), **names))
            return nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(layer, nnx.Param)))

    assert specs(embed=("data", "ep"), mlp="model") == {
        "router_kernel": P("data", None),
        "gate_up": P("ep", "data", None, "model"),
        "down": P("ep", "model", "data"),
        "shared_gate_up": P("data", None, "model"),
        "shared_down": P("model", "data"),
    }
    assert specs(embed=None, mlp=None)["gate_up"] == P("ep", None, None)
    with pytest.raises(ValueError, match=r"`fsdp_axis` is \('embed',\), but must be one of"):
        specs(mlp="model")
