"""The router is exact. `test_precision_on_the_gpu.py` runs these where products may be rounded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_models import assert_close, make_group, make_mesh, normal

from jax_ep._routing.logits import router_logits
from jax_ep.moe import Layer

BF16 = jnp.bfloat16
every_dtype = pytest.mark.parametrize("dtype", [BF16, jnp.float16, jnp.float32])


@every_dtype
@pytest.mark.parametrize("tokens", [1, 512])
def test_the_product_has_float32_s_precision(tokens, dtype):
    x, router = normal(tokens, 1024).astype(dtype), normal(1024, 256) / 32
    error = jax.jit(router_logits)(x, router) - np.float64(x) @ np.float64(router)
    assert abs(error).max() < 5e-5  # TF32 gives 1e-3.


def test_no_bit_of_the_router_is_lost():
    router = normal(16, 8)
    router[0, :2] = np.finfo(np.float32).max, np.finfo(np.float32).min
    np.testing.assert_array_equal(jax.jit(router_logits)(np.eye(16, dtype=BF16), router), router)


def test_an_infinity_stays_one():
    x, router = np.ones((2, 16), BF16), np.ones((16, 8), np.float32)
    x[1, 1], router[0, 0] = -np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        wanted = np.float32(x) @ router
    np.testing.assert_array_equal(jax.jit(router_logits)(x, router), wanted)


@every_dtype
def test_the_gradients_are_those_of_a_product(dtype):
    x, router, d_logits = normal(5, 16).astype(dtype), normal(16, 8), normal(5, 8)
    found = jax.vjp(router_logits, x, router)[1](d_logits)
    assert [each.dtype for each in found] == [dtype, np.float32]
    assert_close(found, (d_logits @ router.T, np.float32(x).T @ d_logits), tolerance=1e-2)


def test_the_router_stays_float32_beside_bfloat16_experts():
    group = make_group(make_mesh(ep=1), num_experts=64, top_k=4, hidden=64, max_tokens=512)
    wide, narrow = (Layer(group, 8, use_bias=True, param_dtype=d) for d in (np.float32, BF16))
    weights = wide.export(*wide.init(jax.random.key(0))) | {"logit_bias": normal(64)}
    (params, state), x = narrow.load(weights), normal(512, 64).astype(BF16)
    routing = narrow(params, state, x, return_routing=True)[2]
    logits = np.float64(x) @ weights["router_kernel"] + weights["logit_bias"]
    assert params["down"].dtype == BF16
    np.testing.assert_array_equal(routing.expert_ids, np.argsort(-logits)[:, :4])
