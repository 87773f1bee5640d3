"""examples/tokamax_gemm.py, for a card on which tokamax has the faster grouped GEMM."""

import runpy

import jax
import jax.numpy as jnp
import pytest
from commands import TESTS
from jax.extend import backend
from moe_models import HIDDEN, assert_close, make_group, make_layer, make_mesh, normal

from jax_ep import moe

pytestmark = pytest.mark.models


class B200:
    platform, device_kind, compute_capability = "gpu", "NVIDIA B200", "10.0"
    core_count, shared_memory_per_block_optin = 148, 232448


@pytest.fixture
def gemm():
    return runpy.run_path(TESTS.parent / "examples/tokamax_gemm.py")["grouped_gemm"]


def both_passes(layer):
    def loss(params, state, x):
        return jnp.sin(layer(params, state, x)[0]).sum()

    return jax.jit(jax.value_and_grad(loss, (0, 2)))


def test_results_and_gradients_are_those_of_our_own_product(gemm):
    recipe = {"grouped_gemm": gemm, "parts": 2}
    ours, theirs = (make_layer(make_mesh(ep=2), use_bias=True, **each) for each in ({}, recipe))
    operands = *ours.init(jax.random.key(0)), normal(16, HIDDEN)
    assert_close(both_passes(theirs)(*operands), both_passes(ours)(*operands))


def test_a_training_step_lowers_to_its_kernels_for_blackwell(gemm, monkeypatch):
    """Unlike its products for CPUs, those kernels do not say which mesh axes they vary over."""
    monkeypatch.setattr(backend, "get_default_device", lambda: B200)
    group = make_group(make_mesh(ep=2), hidden=512, max_tokens=512)
    layer = moe.Layer(group, 256, param_dtype=jnp.bfloat16, grouped_gemm=gemm)
    arrays, x = jax.eval_shape(layer.init, jax.random.key(0)), jnp.ones((1024, 512), jnp.bfloat16)
    text = both_passes(layer).trace(*arrays, x).lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call @mosaic_gpu" in text
    assert "ragged_dot_general" not in text
