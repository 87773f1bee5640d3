"""With spare slots, `expert_mlp` gives the dense layer and its gradients, exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import Setup, on_gpu

import jax_ep
from jax_ep._dropless.expert_mlp import run_experts
from jax_ep._dropless.parts import Split
from jax_ep._experts.mlp import MLP
from jax_ep._experts.weights import Experts

TOKENS, TOP_K, HIDDEN, LOCAL = 12, 2, 16, 3
SETUPS = [Setup("throughput"), Setup("latency", 4)] if on_gpu() else [Setup()]


@pytest.mark.ranks(8, setups=SETUPS)
def test_lent_experts_give_the_dense_layer_and_their_gradients_come_home(ranks):
    """Every gate is 32, where SiLU is the identity. So each expert gives `scale * x`."""
    sizes = {"top_k": TOP_K, "hidden": HIDDEN, "max_tokens": TOKENS}
    group = ranks.group(num_experts=8 * LOCAL, spare_slots=2, **sizes)
    gate_up = np.tile(np.eye(HIDDEN, 2 * HIDDEN, HIDDEN, jnp.bfloat16), (LOCAL, 1, 1))
    bias = np.tile(np.repeat([32, 0], HIDDEN).astype(jnp.bfloat16), (LOCAL, 1))
    mlp = MLP.of(jax.nn.silu, False, jax_ep.grouped_gemm)

    @ranks.compile
    def layer(x, ids, weights, scales, cotangent):
        def apply(x, weights, scales):
            down = (scales[:, None, None] / 32 * np.eye(HIDDEN)).astype(x.dtype)
            experts = Experts(jnp.asarray(gate_up), down, jnp.asarray(bias))
            split = Split(TOKENS, 1)
            return run_experts(mlp, experts, (x, ids, weights), group, 36, split, None)

        y, backward, rounds = jax.vjp(apply, x, weights, scales.astype(jnp.float32), has_aux=True)
        return y, backward(cotangent), rounds

    x, uneven, weights, scales = ranks.layer_inputs(group, TOKENS, TOP_K, HIDDEN, jnp.bfloat16)
    x, weights = np.sign(x), np.sign(weights)  # So that bfloat16 holds every sum.
    even = np.arange(uneven.size, dtype=np.int32).reshape(uneven.shape) % (8 * LOCAL)
    on_one_rank, on_two = 21 + even % 3, even % 2 * 10
    for ids in (even, uneven, on_one_rank, on_two, np.full_like(even, 22), np.full_like(even, -1)):
        dense = oracle.DenseLayer(x, ids, weights, scales)
        cotangent = ranks.small_integers(TOKENS, HIDDEN, limit=1)
        found = layer(x, ids, np.where(dense.kept, weights, np.nan), scales, cotangent)
        ranks.assert_equal(found, (dense.y, dense.gradients(cotangent), np.ones(8, np.int32)))


@pytest.mark.ranks(8, setups=SETUPS[:1])
def test_the_plain_calls_ignore_the_option(ranks):
    sizes = {"num_experts": 8 * LOCAL, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": TOKENS}
    group, ids = ranks.group(spare_slots=1, **sizes), ranks.expert_ids(TOKENS, TOP_K, experts=24)
    counts = ranks.run(lambda ids: jax_ep.plan(ids, group).counts, ids)
    wanted = np.bincount(ids[ids >= 0], minlength=24).reshape(8, LOCAL).astype(np.int32)
    ranks.assert_equal(counts, wanted)
