"""`jax_ep.nnx.MoE.from_pretrained`."""

import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import HIDDEN, QWEN3, qwen3, qwen3_block, write
from flax import nnx
from moe_models import assert_close, make_mesh, normal

from jax_ep.nnx import MoE, Quantized

pytestmark = pytest.mark.models


def load(folder, mesh, **options):
    return MoE.from_pretrained(
        write(folder, QWEN3, qwen3()), 1, "ep", max_tokens=8, mesh=mesh, **options
    )


def test_a_module_has_the_weights_their_sharding_and_the_placement(tmp_path):
    placement, x = [[3, 0, 1], [2, 3, 0]], normal(8, HIDDEN)
    with nnx.logical_axis_rules([("mlp", "tensor")]):
        module = load(tmp_path, make_mesh(ep=2, tensor=2), tensor_axis="mlp", placement=placement)
    assert_close(nnx.jit(MoE.__call__)(module, x)[0], qwen3_block(qwen3(), x))
    np.testing.assert_array_equal(module.placement, placement)
    assert module.down[...].dtype == jnp.bfloat16
    assert module.down[...].sharding.spec[:2] == ("ep", "tensor")


def test_quantised_weights_are_no_parameters(tmp_path):
    module = load(tmp_path, make_mesh(ep=2), quantized="int4")
    assert set(nnx.state(module, Quantized)) == {"gate_up", "gate_up_scales", "down", "down_scales"}
    assert set(nnx.state(module, nnx.Param)) == {"router_kernel"}
