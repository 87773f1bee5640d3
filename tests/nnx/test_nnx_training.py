"""Optimisers and averages need not know of loans, and a run that had placements resumes."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from moe_models import HIDDEN, WIDTH, assert_close, make_group, make_mesh, normal

from jax_ep.moe import Layer, slots_to_experts
from jax_ep.nnx import MoE

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("error::UserWarning:flax.*")]
PLACEMENT = np.array([[5, 2, 4, 0], [1, 3, 2, -1]])
ADAM = optax.adam(0.03)


@functools.cache
def skewed(spare_slots):
    """A layer in which every token chooses expert 0, and a function for its gradients."""
    group = make_group(make_mesh(ep=4), num_experts=8, max_tokens=160, spare_slots=spare_slots)
    layer, x = MoE(group, WIDTH, capacity_factor=1.1, rngs=nnx.Rngs(0)), normal(640, HIDDEN)
    layer.router_bias[...] += 10 * jnp.eye(8)[0]

    def loss(layer):
        y, _, routing = layer(x, return_routing=True)
        return ((y - x) ** 2).sum(), routing.num_rounds

    return layer, nnx.jit(nnx.grad(loss, has_aux=True))


def each_matrix(params):
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return jax.tree.map(lambda _: matrix, params)


@pytest.mark.parametrize(
    "rule",
    [
        optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(1.0)),
        optax.adafactor(0.1, min_dim_size_to_factor=9),
        optax.contrib.muon(0.05, muon_weight_dimension_numbers=each_matrix),
    ],
    ids=["clipping", "Adafactor", "Muon"],
)
def test_loans_change_no_optimiser_s_steps_and_no_average(rule):
    update = nnx.jit(lambda optimizer, layer, grads: optimizer.update(layer, grads))

    def train(spare_slots):
        start, gradients = skewed(spare_slots)
        layer, rounds = nnx.clone(start), set()
        optimizer, average = nnx.Optimizer(layer, rule, wrt=nnx.Param), nnx.EMA(layer, 0.5)
        for _ in range(4):
            grads, count = gradients(layer)
            update(optimizer, layer, grads)
            average.update(layer)
            rounds.add(int(count))
        moved = functools.partial(jax.tree.map, np.subtract, nnx.state(start))
        return (moved(nnx.state(layer)), moved(average.params)), rounds

    (found, rounds), (wanted, plain_rounds) = train(2), train(0)
    assert rounds == {1}
    assert min(plain_rounds) > 1
    assert abs(wanted[1]["down"][...]).max() > 0.01
    assert_close(found, wanted, tolerance=1e-3)


def stored(name, like):
    """Commit c630478 saved these after three steps of Adam and a rebalancing, and after three more.

    Its six experts lay in eight slots, with replicas, and each of two layers had its own placement.
    """
    path_of = functools.partial(jax.tree_util.keystr, simple=True, separator="/")
    with np.load(Path(__file__).parent / "format_2/training.npz") as file:
        return jax.tree.map_with_path(lambda keys, _: file[path_of(keys)], {name: like})[name]


def small_group(ranks, experts, **options):
    return make_group(make_mesh(ep=ranks), num_experts=experts, hidden=4, **options)


def test_a_stack_of_layers_resumes_as_it_would_have_gone_on():
    old, layer = (
        Layer(small_group(4, 8, spare_slots=n), 3, num_experts=6, use_bias=True) for n in (0, 1)
    )
    params, state = jax.eval_shape(old.init, jax.random.key(0))
    checkpoint, x = stored("layer", (params, state, ADAM.init(params))), stored("x", 0)
    params, state, moments = slots_to_experts(checkpoint, checkpoint[1], layer.group)

    def loss(params):
        y, _ = jax.lax.scan(lambda x, own: (x + layer(*own, x)[0], None), x, (params, state))
        return (y**2).mean()

    @jax.jit
    def step(params, moments):
        updates, moments = ADAM.update(jax.grad(loss)(params), moments)
        return optax.apply_updates(params, updates), moments

    for _ in range(3):
        params, moments = jax.device_get(step(params, moments))
    found = [layer.export(*jax.tree.map(lambda x, i=i: x[i], (params, state))) for i in range(2)]
    assert_close(found, stored("layer_later", found))
    assert not params["down"][:, 6:].any()


class Model(nnx.Module):
    def __init__(self, group, **options):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List(MoE(group, 3, rngs=rngs, **options) for _ in range(2))
        self.down = nnx.Param(jnp.ones((8, 4)))  # It only looks like an array of experts.

    def __call__(self, x):
        for layer in self.layers:
            x += layer(x)[0]
        return x @ self.down[...].T


def test_a_flax_model_and_its_optimiser_resume_as_they_would_have_gone_on():
    def make(group, **options):
        model = Model(group, **options)
        return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)

    old, x = make(small_group(2, 8), placement=PLACEMENT), stored("x", 0)
    checkpoint = stored("nnx", nnx.state(old))
    model, optimizer = make(group := small_group(2, 6, spare_slots=1))
    nnx.update((model, optimizer), slots_to_experts(checkpoint, checkpoint[0], group))

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).mean())(model))

    for _ in range(3):
        step(model, optimizer)
        nnx.update(
            (model, optimizer), jax.device_get(nnx.state((model, optimizer)))
        )  # One program.
    found = [layer.export() for layer in model.layers], model.down[...]
    assert_close(found, stored("nnx_later", found))


def test_a_migration_keeps_dtypes_shardings_and_factored_state():
    options = {"num_experts": 6, "param_dtype": jnp.bfloat16, "tensor_axis": "tensor"}
    mesh, key = make_mesh(ep=2, tensor=2), jax.random.key(0)
    old, new = (
        Layer(make_group(mesh, num_experts=8, spare_slots=n), WIDTH, **options) for n in (0, 1)
    )
    rule = optax.scale_by_factored_rms(min_dim_size_to_factor=9)

    def checkpoint(params, state):
        return params, state, rule.update(params, rule.init(params), params)[1]

    before, wanted = checkpoint(*old.init(key, PLACEMENT)), checkpoint(*new.init(key))
    found = slots_to_experts(before, before[1], new.group)
    assert_close(found, wanted)
    assert jax.tree.map(jnp.result_type, found) == jax.tree.map(jnp.result_type, wanted)
    assert jax.tree.map(lambda x: x.sharding, found[:2]) == new.shardings()


def test_what_a_migration_cannot_order_is_refused():
    layer = Layer(make_group(make_mesh(ep=2), num_experts=8), WIDTH, num_experts=6)
    params, state = jax.device_get(layer.init(jax.random.key(0), PLACEMENT))
    other = state | {"flat_placement": PLACEMENT[::-1].ravel()}
    for tree, given, words in (
        ((params, optax.flatten(ADAM).init(params)), state, "as the state of `optax.flatten`"),
        ((params, optax.scale_by_lbfgs(3).init(params)), state, r"has shape \(3, 8, 14, 20\)"),
        ({"moe": params}, {"block": state}, r"\[\('block',\)\], but `tree` has experts at \[\]"),
        (params, params, r"at the paths \[\]"),
        ([params | state, params | other], state, "`1/flat_placement` is"),
        (params, {"flat_placement": np.arange(9)}, "holds 9 experts"),
        (params, {"flat_placement": np.arange(8) | 1}, "gives expert 0 of 8 no slot"),
    ):
        with pytest.raises(ValueError, match=words):
            slots_to_experts(tree, given, layer.group)


def test_a_module_does_not_ignore_a_placement_that_it_holds():
    lending, plain = (small_group(2, 8, spare_slots=n) for n in (1, 0))
    placed = MoE(plain, 3, placement=PLACEMENT, rngs=nnx.Rngs(0))
    padded = MoE(lending, 3, num_experts=6, rngs=nnx.Rngs(0))
    assert padded.placement is None
    nnx.update(padded, nnx.state(placed))
    placed.group = lending
    for layer in (placed, padded):
        with pytest.raises(ValueError, match="`slots_to_experts`"):
            layer(normal(4, 4))
    with pytest.raises(ValueError, match="takes no placement"):
        MoE(lending, 3, placement=PLACEMENT, rngs=nnx.Rngs(0))
