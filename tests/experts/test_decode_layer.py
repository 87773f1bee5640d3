"""The decode layer on one rank, against NumPy and against the separate calls."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_models import assert_close, make_group, make_mesh, normal

import jax_ep
from jax_ep._dropless import fused
from jax_ep._experts import kernels
from jax_ep.moe import GroupLimitedRouter, Layer, SoftmaxRouter

pytestmark = pytest.mark.kernels
BF16 = jnp.bfloat16
GPT_OSS = {"use_bias": True, "activation": jax_ep.ClampedSwiGLU()}
RELU = jax_ep.Ungated(jax_ep.squared_relu)
# Experts, top-k, hidden, width and tokens; the layer's options.
CASES = {
    "one token": ((16, 8, 256, 64, 1), {}),
    "odd sizes": ((5, 3, 200, 72, 33), {"shared_width": 40, "dtype": jnp.float16}),
    "shallow": ((300, 8, 1096, 64, 128), {}),
    "wide chunks": ((4, 2, 320, 192, 128), {"shared_width": 64, "shared_gate": True}),
    "fp8": (
        (64, 8, 448, 320, 40),
        {"quantized": True, "shared_width": 144, "router": GroupLimitedRouter()},
    ),
    "fp8_pow2": ((4, 2, 256, 256, 100), {"quantized": "fp8_pow2", "activation": RELU}),
    "fp8_channel": ((8, 2, 384, 128, 9), {"quantized": "fp8_channel", "weigh_inputs": True}),
    "mxfp4": ((4, 2, 2880, 352, 7), {"quantized": "mxfp4", **GPT_OSS}),
    "int4": (
        (4, 2, 288, 96, 70),
        {"quantized": "int4", "shared_width": 64, "shared_quantized": False},
    ),
}


def call(layer, arrays, x, **more):
    run = jax.jit(lambda arrays, x, more: layer(*arrays, x, return_routing=True, **more))
    (y, stats, routing), text = run(arrays, x, more), run.lower(arrays, x, more).as_text()
    return jax.tree.map(np.float32, (y, stats.loads, routing)), text


def make(experts, top_k, hidden, width, tokens, options):
    sizes = {"num_experts": experts, "top_k": top_k, "hidden": hidden, "max_tokens": tokens}
    layer = Layer(make_group(make_mesh(ep=1), **sizes), width, **{"param_dtype": BF16} | options)
    params, state = layer.init(jax.random.key(0))
    params |= {
        name: normal(*x.shape).astype(x.dtype) for name, x in params.items() if "bias" in name
    }
    return layer, (params, state), normal(tokens, hidden).astype(options.get("dtype", BF16))


@pytest.mark.parametrize("case", CASES)
def test_one_call_has_the_same_bits_as_the_large_tiles(case, monkeypatch):
    layer, arrays, x = make(*CASES[case][0], CASES[case][1])
    mask = np.arange(len(x)) % 5 != 3
    x[~mask] = np.nan
    found, text = call(layer, arrays, x, mask=mask)
    if jax.devices()[0].compute_capability == "9.0":
        assert text.count("custom_call @jax_ep") == 1 + layer.shared_gate
        assert "`decode_layer` runs on the hopper" in jax_ep.kernel_report(layer, *arrays, x)
    monkeypatch.setattr(fused, "can_fuse", lambda *_: False)
    monkeypatch.setattr(kernels, "MOST_GROUPS_OF_FEW", 0)
    layer.group._programs.clear()
    jax.clear_caches()
    wanted, text = call(layer, arrays, x, mask=mask)
    assert "jax_ep_decode" not in text
    assert "_few" not in text
    assert np.isfinite(found[0]).all()
    assert found[0].any()
    jax.tree.map(np.testing.assert_array_equal, found, wanted)
    layer.group.close()


def test_it_matches_numpy_with_repeated_missing_and_invalid_ids():
    layer, (params, state), x = make(6, 3, 2880, 2880, 20, {"shared_width": 96})
    ids, weights = np.resize([2, 2, 5, -1, 0, 1, 4], (20, 3)), normal(20, 3)
    ids[3], ids[4, 1], ids[5, 2], mask = -1, 6, -2, np.arange(20) != 6
    weights[ids == -1], x[~mask] = np.nan, np.nan
    (y, *_), _ = call(layer, (params, state), x, expert_ids=ids, weights=weights, mask=mask)

    def expert(gate_up, down):
        gate, up = np.split(np.float32(x) @ np.float32(gate_up), 2, axis=1)
        return gate / (1 + np.exp(-gate)) * up @ np.float32(down)

    wanted = expert(params["shared_gate_up"], params["shared_down"])
    for number, matrices in enumerate(zip(params["gate_up"], params["down"], strict=True)):
        wanted += np.where(ids == number, weights, 0).sum(1, keepdims=True) * expert(*matrices)
    wanted[~mask] = 0
    assert np.isnan(y[4:6]).all()
    assert_close(np.delete(y, [4, 5], 0), np.delete(wanted, [4, 5], 0), tolerance=1e-2)
    layer.group.close()


def test_a_router_may_learn_or_weigh_in_bfloat16_or_see_an_odd_width():
    layer, arrays, x = make(8, 2, 16, 16, 4, {"outer_hidden": 100})
    x, ids = normal(4, 100).astype(BF16), np.resize(np.arange(7), (4, 2))

    class Coarse(SoftmaxRouter):
        def weigh(self, logits, expert_ids):
            return super().weigh(logits, expert_ids).astype(BF16)

    @functools.partial(jax.jit, static_argnums=0)
    def results(layer, arrays):
        def total(heat):
            def router(logits, *others):
                return SoftmaxRouter()(heat * logits, *others)

            return dataclasses.replace(layer, router=router)(*arrays, x)[0].astype("f4").sum()

        coarse = dataclasses.replace(layer, router=Coarse())
        return jax.grad(total)(1.0), coarse(*arrays, x, expert_ids=ids)[0], layer(*arrays, x)[0]

    in_rounds = dataclasses.replace(layer, capacity_factor=1.5)
    assert_close(results(layer, arrays), results(in_rounds, arrays), tolerance=1e-2)
    layer.group.close()


def test_it_can_be_mapped_and_differentiated():
    layer, (params, state), x = make(8, 2, 128, 64, 6, {"shared_width": 64})

    def run(params, x):
        return layer(params, state, x)[0]

    batches = np.stack([x, -x])
    np.testing.assert_array_equal(
        np.float32(jax.jit(jax.vmap(run, (None, 0)))(params, batches)),
        np.float32([jax.jit(run)(params, each) for each in batches]),
    )
    in_rounds = Layer(layer.group, 64, shared_width=64, param_dtype=BF16, capacity_factor=1.5)

    @functools.partial(jax.jit, static_argnums=0)
    def gradients(layer):
        def total(params, x):
            return layer(params, state, x)[0].sum()

        def over_batches(params, batches):
            return jax.vmap(total, (None, 0))(params, batches).sum()

        alone = jax.grad(jax.checkpoint(total), (0, 1))(params, x)
        return alone, jax.grad(over_batches, (0, 1))(params, batches)

    assert_close(gradients(layer), gradients(in_rounds), tolerance=1e-2)
    layer.group.close()
