"""The default parameters beside tokens in half precision."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_models import HIDDEN, SHARDED, assert_close, make_layer, make_mesh, normal

MATRICES = "gate_up", "down", "shared_gate_up", "shared_down"


def plainly(loss, params, batches):
    return loss(params, batches[0])


def scanned_and_recomputed(loss, params, batches):
    return jax.lax.map(functools.partial(jax.checkpoint(loss), params), batches).sum()


@pytest.mark.parametrize("run", [plainly, scanned_and_recomputed])
def test_they_give_the_results_of_rounded_ones_and_gradients_that_were_never_rounded(run):
    options = {"shared_width": 6, "dtype": jnp.bfloat16, "capacity_factor": 1.1, **SHARDED}
    layer = make_layer(make_mesh(fsdp=2, ep=2, tensor=2), spare_slots=1, **options)
    (params, state), batches = layer.init(jax.random.key(0)), normal(2, 32, HIDDEN)

    @jax.jit
    @jax.value_and_grad
    def step(params):
        return run(lambda p, x: jnp.sin(jnp.float32(layer(p, state, x)[0])).sum(), params, batches)

    rounded = params | {name: params[name].astype(jnp.bfloat16) for name in MATRICES}
    (loss, found), (wanted_loss, wanted) = jax.device_get((step(params), step(rounded)))
    assert loss == wanted_loss
    assert_close(found, wanted, tolerance=0.02)
    for name in MATRICES:
        assert np.mean(found[name] != found[name].astype(jnp.bfloat16)) > 0.9
