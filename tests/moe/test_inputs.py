"""No input is taken for something else, and nothing that is missing is made up."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from moe_models import EXPERTS, HIDDEN, assert_close, make_group, make_layer, make_mesh, normal

from jax_ep import balance
from jax_ep.moe import GroupLimitedRouter, Layer, SigmoidRouter, SoftmaxRouter

KEY = jax.random.key(0)
PLACEMENT = np.array([[0, 1, 2, 3], [4, 5, 0, 1]])


@pytest.mark.parametrize(
    ("name", "dtype", "quantized"),
    [
        ("down", jnp.float8_e5m2, False),
        ("down", jnp.float8_e4m3fnuz, False),
        ("gate_up", jnp.float4_e2m1fn, False),
        ("down", jnp.int8, False),
        ("down", jnp.int4, False),
        ("router_kernel", jnp.complex64, False),
        ("router_bias", bool, False),
        ("flat_placement", jnp.float32, False),
        ("down", jnp.float8_e5m2, True),
        ("down", jnp.bfloat16, True),
        ("down_scales", jnp.uint8, True),
    ],
)
def test_an_array_of_the_wrong_kind_is_refused(name, dtype, quantized):
    layer = make_layer(make_mesh(ep=2), slots=8, quantized=quantized)
    params, state = jax.eval_shape(layer.init, KEY)
    arrays = {n: np.ones(x.shape, x.dtype) for n, x in (params | state).items()}
    arrays["flat_placement"] = PLACEMENT.ravel()
    arrays[name] = arrays[name].astype(dtype)
    for use in (layer.load, lambda arrays: layer(arrays, {}, normal(4, HIDDEN))):
        with pytest.raises(TypeError, match=f"`{name}` has dtype {np.dtype(dtype)}"):
            use(arrays)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("mask", {"mask": np.float32([0, 0, -np.inf, -np.inf])}),
        ("x", {"x": np.ones((4, HIDDEN), np.int8)}),
        ("x", {"x": np.ones((4, HIDDEN), jnp.float8_e4m3fn)}),
        ("weights", dict.fromkeys(("expert_ids", "weights"), np.ones((4, 2), int))),
    ],
)
def test_tokens_of_the_wrong_kind_are_refused(name, given):
    layer = make_layer(make_mesh(ep=2), dtype=jnp.bfloat16)
    with pytest.raises(TypeError, match=f"`{name}` has dtype"):
        layer(*layer.init(KEY), **{"x": normal(4, HIDDEN)} | given)


def test_a_router_s_unsigned_ids_can_be_masked():
    def router(*arguments):
        ids, *others = SoftmaxRouter()(*arguments)
        return ids.astype(jnp.uint8), *others

    layer = make_layer(make_mesh(ep=2), router=router)
    y, _ = layer(*layer.init(KEY), normal(4, HIDDEN), mask=np.array([1, 0, 1, 1]))
    assert np.asarray(y).any(1).tolist() == [True, False, True, True]


def test_wide_integers_do_not_wrap_round():
    layer = make_layer(mesh := make_mesh(ep=2), slots=8)
    stepped = layer.update_bias({"router_bias": np.zeros(3, "f")}, np.array([2**32, 1, 2]), rate=1)
    np.testing.assert_array_equal(stepped["router_bias"], [-1, 1, 1])

    wrong = np.where(PLACEMENT == 5, 2**32 + 5, PLACEMENT)

    @jax.shard_map(mesh=mesh, in_specs=P(), out_specs=P("ep"))
    def route(ids):
        return balance.route(ids, wrong, layer.group)

    np.testing.assert_array_equal(jax.jit(route)(np.array([[4, 5]])), [[4, 8]] * 2)


def test_an_expert_that_a_traced_placement_gives_no_slot_gives_nan():
    layer = make_layer(make_mesh(ep=2), slots=8)
    arrays = jax.jit(layer.init)(KEY, np.minimum(PLACEMENT, 4))
    y, _, routing = layer(*arrays, normal(32, HIDDEN), return_routing=True)
    is_lost = np.any(routing.expert_ids == 5, 1)
    assert 0 < is_lost.sum() < 32
    np.testing.assert_array_equal(np.isnan(y), np.broadcast_to(is_lost[:, None], y.shape))


@pytest.mark.parametrize(
    ("router", "needs_bias"),
    [
        (SoftmaxRouter(), False),
        (SigmoidRouter(), False),
        (GroupLimitedRouter(num_groups=3, top_groups=2), True),
        (lambda logits, bias, top_k: SigmoidRouter()(logits, 2 * bias, top_k), True),
        (lambda logits, _, top_k: SigmoidRouter()(jax.lax.psum(logits, "ep"), 0, top_k), False),
    ],
)
def test_a_correction_bias_is_zeros_only_for_a_model_that_has_none(router, needs_bias):
    layer = make_layer(make_mesh(ep=2), router=router)
    params, _ = layer.init(KEY)
    if needs_bias:
        with pytest.raises(ValueError, match="lack `router_bias`"):
            layer.load(params)
    else:
        np.testing.assert_array_equal(layer.load(params)[1]["router_bias"], np.zeros(EXPERTS))


def test_arrays_by_slot_are_not_taken_for_arrays_by_expert():
    layer, order = make_layer(make_mesh(ep=2), slots=EXPERTS), np.array([[5, 2, 4], [1, 3, 0]])
    params, state = layer.init(KEY, order)
    for bare in (params, jax.device_get(params)):
        with pytest.raises(ValueError, match="lack `flat_placement`"):
            layer.load(bare)
    by_expert = layer.export(params, state)
    named = by_expert | {"router_bias": None, "flat_placement": np.arange(EXPERTS)}
    for weights in (params | state, by_expert, named):
        assert_close(layer.load(weights, order), (params, state), tolerance=0)


def test_a_checkpoint_of_format_2_gives_the_same_output():
    """Commit c630478 saved it with a call's input and results, as bits under `part.name.dtype`."""
    stored = {"params": {}, "state": {}, "call": {}}
    for key, bits in np.load(Path(__file__).parent / "format_2/layer.npz").items():
        part, name, dtype = key.split(".")
        stored[part][name] = bits.view(jnp.dtype(dtype))
    params, state, call = stored.values()
    assert params["router_kernel"].dtype == jnp.bfloat16

    group = make_group(make_mesh(ep=2, tensor=2), num_experts=4, hidden=8)
    options = {"quantized": True, "use_bias": True, "param_dtype": jnp.bfloat16}
    layer = Layer(group, 256, num_experts=3, tensor_axis="tensor", **options)
    for arrays in ((params, state), layer.load(params | state, layer.placement(state))):
        y, stats, routing = layer(*arrays, call["x"], return_routing=True)
        np.testing.assert_array_equal(routing.expert_ids, call["expert_ids"])
        assert_close((routing.logits, stats.loads), (call["logits"], call["loads"]), 1e-6)
        assert_close(y, call["y"], tolerance=2**-7)  # One unit in bfloat16's last place.


def test_a_router_must_return_probabilities():
    layer = make_layer(make_mesh(ep=2), router=lambda *given: (*SigmoidRouter()(*given)[:2], None))
    with pytest.raises(TypeError, match="`probabilities` is None"):
        layer(*layer.init(KEY), normal(4, HIDDEN))
