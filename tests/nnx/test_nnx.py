"""`jax_ep.nnx.MoE` against a dense layer, and its routers against NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pages
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep.nnx import GroupLimitedRouter, MoE, SoftmaxRouter

pytestmark = pytest.mark.models
EXPERTS, TOP_K, HIDDEN = 16, 3, 8
DEEPSEEK = GroupLimitedRouter(num_groups=4, top_groups=2)


def make_group(mesh=None, **options):
    mesh = mesh or Mesh(np.array(jax.devices()[:2]), ("ep",))
    defaults = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": 128}
    return jax_ep.Group(mesh, "ep", **defaults | options)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_the_softmax_router():
    logits, bias = normal(50, EXPERTS), normal(EXPERTS) / 10
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    ids = np.argsort(-(probabilities + bias))[:, :TOP_K]
    chosen = np.take_along_axis(probabilities, ids, 1)
    for normalize, weights in ((False, chosen), (True, chosen / chosen.sum(1, keepdims=True))):
        found = SoftmaxRouter(normalize=normalize)(logits, bias, TOP_K)
        for a, b in zip(found, (ids, weights, probabilities), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5)


def test_the_group_limited_router():
    # Every biased score is negative, so a closed group's experts must not count as zeros.
    logits, bias = normal(50, EXPERTS), normal(EXPERTS) / 4 - 2
    found = DEEPSEEK(logits, bias, TOP_K)
    for scores, *token in zip(1 / (1 + np.exp(-logits)), *map(np.asarray, found), strict=True):
        groups = np.argsort([-np.sort(g)[-2:].sum() for g in np.split(scores + bias, 4)])[:2]
        ids = [e for e in np.argsort(-(scores + bias)) if e // 4 in groups][:TOP_K]
        wanted = ids, 2.5 * scores[ids] / scores[ids].sum(), scores / scores.sum()
        for a, b in zip(token, wanted, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5)


def dense(layer, x, mask):
    def mlp(gate_up, down):
        gate, up = jnp.split(flat @ gate_up, 2, -1)
        return (jax.nn.silu(gate) * up) @ down

    flat, mask = x.reshape(-1, HIDDEN), mask.reshape(-1, 1)
    logits = flat @ layer.router_kernel[...]
    ids, weights, probabilities = layer.router(logits, layer.router_bias[...], TOP_K)
    chosen = jax.nn.one_hot(ids, EXPERTS) * mask[..., None]
    y = jnp.einsum("tk,tke,eth->th", weights, chosen, mlp(layer.gate_up[...], layer.down[...]))
    if layer.shared_down is not None:
        y += mask * mlp(layer.shared_gate_up[...], layer.shared_down[...])
    loads = chosen.sum((0, 1))
    loss = EXPERTS * (loads / loads.sum()) @ probabilities.mean(0, where=mask)
    return y.reshape(x.shape), (loss, loads)


@pytest.mark.parametrize(
    ("axis_type", "shape", "spec", "options"),
    [
        (AxisType.Auto, (3, 167), P(), {"capacity_factor": 0.5}),
        (AxisType.Explicit, (2, 6), P("data", "ep"), {"router": DEEPSEEK, "shared_width": 6}),
    ],
    ids=["softmax, in rounds, with tokens that do not divide", "deepseek, on explicit axes"],
)
def test_the_layer_and_its_gradients_are_the_dense_ones(axis_type, shape, spec, options):
    mesh = jax.make_mesh((2, 2), ("data", "ep"), (axis_type,) * 2, devices=jax.devices()[:4])
    layer = MoE(make_group(mesh), 4, rngs=nnx.Rngs(0), **options)
    assert layer.down[...].sharding.shard_shape(layer.down.shape) == (EXPERTS // 2, 4, HIDDEN)
    layer.router_bias[...] += np.linspace(0.2, 0, EXPERTS, dtype=np.float32)
    graph, params, bias = nnx.split(layer, nnx.Param, ...)
    x, mask = normal(*shape, HIDDEN), normal(*shape) > -1

    def gradients(apply, params, bias, x):
        def loss(params, x):
            y, (balance, loads) = apply(nnx.merge(graph, params, bias), x)
            return jnp.sin(y).sum() + 50 * balance, (y, balance, loads)

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x)

    wanted = gradients(lambda m, x: dense(m, x, mask), *jax.device_get((params, bias)), x)
    spoilt = jax.device_put(np.where(mask[..., None], x, np.nan), NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        found = gradients(lambda m, x: m(x, mask=mask), params, bias, spoilt)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5 * np.abs(b).max(), equal_nan=False)


def test_updating_the_bias_evens_out_the_loads():
    layer, x = MoE(make_group(), 4, router=DEEPSEEK, rngs=nnx.Rngs(0)), normal(256, HIDDEN) + 1

    @nnx.jit
    def step(layer):
        loads = layer(x)[1].loads
        layer.update_bias(loads, rate=0.01)
        return loads.max() / loads.mean()

    busiest = [float(step(layer)) for _ in range(80)]
    assert busiest[0] > 2
    assert busiest[-1] < 1.4


def test_a_subclass_may_have_attributes_named_like_options():
    class Sized(MoE):
        def __init__(self, group):
            super().__init__(group, 4, rngs=nnx.Rngs(0))
            self.num_experts, self.width = EXPERTS, "narrow"

    y, _ = jax.eval_shape(lambda layer: layer(normal(5, HIDDEN)), Sized(make_group()))
    assert y.shape == (5, HIDDEN)


def test_the_gemm_and_the_dtype_can_be_chosen():
    operands = []

    def gemm(rows, kernels, sizes):
        operands.append((rows.dtype, kernels.dtype, kernels.shape))
        return lax.ragged_dot(rows, kernels, sizes)

    layer = MoE(make_group(), 3, grouped_gemm=gemm, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    y, _ = jax.eval_shape(lambda x: layer(x), normal(5, HIDDEN))
    assert (y.shape, y.dtype) == ((5, HIDDEN), jnp.bfloat16)
    assert operands == [(y.dtype, y.dtype, (8, HIDDEN, 6)), (y.dtype, y.dtype, (8, 3, HIDDEN))]


@pytest.mark.parametrize(
    ("options", "call", "error", "words"),
    [
        ({"group": None}, {}, TypeError, "needs a jax_ep.Group"),
        ({"width": 0}, {}, ValueError, "`width` is 0"),
        ({"shared_width": -1}, {}, ValueError, "`shared_width` is -1"),
        ({"capacity_factor": 0}, {}, ValueError, "`capacity_factor` is 0"),
        ({"param_dtype": jnp.int32}, {}, TypeError, "`param_dtype` is int32"),
        ({"router": SoftmaxRouter}, {}, TypeError, r"such as `SoftmaxRouter\(\)`"),
        ({"router": GroupLimitedRouter(num_groups=5)}, {}, ValueError, "choose 3 of 16"),
        ({}, {"x": normal(4, 7)}, ValueError, r"\(4, 7\), but must be \[..., 8\]"),
        ({}, {"x": normal(258, HIDDEN)}, ValueError, "max_tokens=129"),
        ({}, {"x": np.ones((4, HIDDEN), np.int32)}, TypeError, "`x` has dtype int32"),
        ({}, {"mask": np.ones(3)}, ValueError, r"`mask` has shape \(3,\)"),
    ],
)
def test_wrong_arguments_are_refused(options, call, error, words):
    options = {"group": make_group(), "width": 4, "rngs": nnx.Rngs(0)} | options
    with pytest.raises(error, match=words):
        jax.eval_shape(lambda layer: layer(**{"x": normal(4, HIDDEN)} | call), MoE(**options))


def test_wrong_uses_are_refused():
    layer, x = MoE(make_group(), 4, rngs=nnx.Rngs(0)), normal(4, HIDDEN)
    with pytest.raises(ValueError, match="`top_k` 2, but the layer was made for 3"):
        layer(x, group=make_group(top_k=2))
    with pytest.raises(ValueError, match="inside a `shard_map`"):
        jax.shard_map(
            lambda x: layer(x), mesh=layer.down.sharding.mesh, in_specs=P(), out_specs=P()
        )(x)
    with pytest.raises(ValueError, match=r"`loads` has shape \(2, 16\)"):
        layer.update_bias(np.ones((2, EXPERTS)))
    with pytest.raises(ValueError, match="`top_groups` is 4, but there are only 2"):
        GroupLimitedRouter(num_groups=2)
    with pytest.raises(ValueError, match="`scale` is nan"):
        GroupLimitedRouter(scale=np.nan)


def test_the_manual_s_layer_runs_at_a_smaller_size():
    (code,) = (block.code for block in pages.blocks("docs/moe.md") if "nnx.MoE" in block.code)
    names = {"jax": jax, "jax_ep": jax_ep, "mesh": jax.make_mesh((2,), ("ep",))}
    exec(re.sub(r"\b(7168|4096|2048)\b", "8", code), names)
    layer, x = names["layer"], normal(2, 3, 8)
    gradients = names["step"](layer, x)
    assert all(np.asarray(gradient).any() for gradient in jax.tree.leaves(gradients))
    assert np.asarray(layer.router_bias[...]).any()


def test_an_ungated_activation_may_be_a_module_that_is_trained():
    layer = MoE(make_group(), 4, activation=jax_ep.Ungated(nnx.PReLU()), rngs=nnx.Rngs(0))
    gradients = nnx.jit(nnx.grad(lambda layer: layer(normal(6, HIDDEN))[0].sum()))(layer)
    (slope,) = jax.tree.leaves(gradients["activation"])
    assert slope != 0
