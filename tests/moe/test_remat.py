"""Under `jax.checkpoint`, the backward pass keeps to the routing of the forward pass."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from moe_models import EXPERTS, HIDDEN, TOP_K, assert_close, make_layer, make_mesh, normal

from jax_ep.moe import GroupLimitedRouter, SigmoidRouter, SoftmaxRouter

MANUAL = "jax_ep.gate_up", "jax_ep.weights", "jax_ep.plan"


def own_router(logits, bias, top_k):
    scores, ids = lax.top_k(logits, top_k)
    return ids, jax.nn.softmax(scores), jax.nn.softmax(logits)


class Doubled(SoftmaxRouter):
    """It inherits a `weigh` that does not give its weights."""

    def __call__(self, logits, bias, top_k):
        ids, weights, probabilities = own_router(logits, bias, top_k)
        return ids, 2 * weights, probabilities


@pytest.mark.parametrize(
    ("names", "options", "gives_ids"),
    [
        (MANUAL, {}, False),
        (MANUAL, {"router": SigmoidRouter(), "slots": 8, "spare_slots": 1}, False),
        (MANUAL, {"router": GroupLimitedRouter(num_groups=2, top_groups=2)}, False),
        (MANUAL, {"router": own_router}, False),
        (MANUAL, {"router": Doubled()}, False),
        (MANUAL, {}, True),
        (["jax_ep.gate_up"], {}, False),
        (["jax_ep.weights"], {"router": own_router}, False),
        (["jax_ep.rows"], {}, False),
    ],
)
def test_a_near_tie_that_falls_the_other_way_changes_no_gradient(names, options, gives_ids):
    layer, x = make_layer(make_mesh(ep=2), **options), normal(8, HIDDEN)
    params, state = layer.init(jax.random.key(0))
    params["router_kernel"] = np.zeros((HIDDEN, EXPERTS), np.float32)
    # Experts 1 and 2 tie for the second place, until the second column decides.
    params["router_kernel"][:2, :3] = [[2, 1, 1], [0, 1, -1]]
    x[:, :2], x[4:, 0] = (1, 0), 0.5

    noise = 1e-5 * np.eye(HIDDEN, dtype=np.float32)[1]
    signs = itertools.cycle([1, -1])

    def block(params, x):
        # This stands for an earlier layer whose last bits differ when it is computed again.
        x = jax.pure_callback(lambda x: np.asarray(x) + next(signs) * noise, jax.typeof(x), x)
        ids = lax.top_k(x @ params["router_kernel"], TOP_K)[1] if gives_ids else None
        y, stats, routing = layer(params, state, x, expert_ids=ids, return_routing=True)
        by_id = (routing.weights * routing.expert_ids).sum()
        return jnp.sin(y).sum() + stats.balance_loss + by_id

    policy = jax.checkpoint_policies.save_only_these_names(*names)
    plain, again = (
        jax.jit(jax.value_and_grad(each)) for each in (block, jax.checkpoint(block, policy=policy))
    )
    found, *either_way = (jax.device_get(each(params, x)) for each in (again, plain, plain))
    assert abs(either_way[0][0] - either_way[1][0]) > 0.1
    # XLA may run the two callbacks in either order. The loss tells which the forward pass got.
    assert_close(found, min(either_way, key=lambda each: abs(each[0] - found[0])), tolerance=1e-3)
