"""Routing that comes from outside, or is returned."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_models import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    WIDTH,
    assert_close,
    make_group,
    make_layer,
    make_mesh,
    normal,
)

from jax_ep.moe import GroupLimitedRouter, Layer, SigmoidRouter, SoftmaxRouter

KEY = jax.random.key(0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("router", "scores", "total"),
    [
        (SoftmaxRouter(), np.exp, 1),
        (SoftmaxRouter(normalize=False), lambda x: np.exp(x) / np.exp(x).sum(), None),
        (SigmoidRouter(), sigmoid, None),
        (GroupLimitedRouter(num_groups=3, top_groups=2), sigmoid, 2.5),
        (GroupLimitedRouter(num_groups=3, top_groups=2, scale=1, normalize=False), sigmoid, None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_router_weighs_any_ids_as_its_own(router, scores, total):
    logits, ids = normal(3, EXPERTS), np.array([[5, 0], [-1, 2], [-1, -1]])
    wanted = np.where(ids >= 0, [scores(row)[i] for row, i in zip(logits, ids, strict=True)], 0)
    if total:
        wanted[:2] *= total / wanted[:2].sum(1, keepdims=True)
    assert_close(router.weigh(logits, ids), wanted)
    assert np.isfinite(jax.grad(lambda x: (router.weigh(x, ids) ** 2).sum())(logits)).all()
    own, weights, _ = router(logits, np.zeros(EXPERTS), TOP_K)
    np.testing.assert_array_equal(router.weigh(logits, own), weights)


def test_a_rollout_s_routing_is_replayed():
    layer, x = make_layer(make_mesh(data=2, ep=2), slots=8, spare_slots=1), normal(3, 5, HIDDEN)
    (params, state), mask = layer.init(KEY), normal(3, 5) > -1

    @jax.jit
    def run(state, **given):
        def loss(params):
            y, *others = layer(params, state, x, mask=mask, return_routing=True, **given)
            return jnp.sin(y).sum(), (y, *others)

        return jax.grad(loss, has_aux=True)(params)

    first = _, (y, _, routing) = run(state)
    assert_close(routing.logits, mask[..., None] * x @ np.asarray(params["router_kernel"]))
    best = np.argsort(-routing.logits)[..., :TOP_K]
    np.testing.assert_array_equal(routing.expert_ids, np.where(mask[..., None], best, -1))

    swayed = state | {"router_bias": np.float32([9, 9, 0, 0, 0, 0])}
    assert_close(run(swayed, expert_ids=routing.expert_ids), first)
    grads, (doubled, *_) = run(swayed, expert_ids=routing.expert_ids, weights=2 * routing.weights)
    assert_close(doubled, 2 * y)
    assert not np.asarray(grads["router_kernel"]).any()


def test_the_rounds_are_counted_and_a_wrong_id_gives_nan():
    layer = Layer(make_group(make_mesh(data=2, ep=2), max_tokens=256), WIDTH, capacity_factor=0.5)
    ids = np.resize([0, 3], (1024, TOP_K))  # 512 rows on each rank, in rounds of 256.
    ids[512:], ids[7, 0] = 5, EXPERTS  # And 1024 on one rank of the second copy.
    run = jax.jit(lambda *arrays: layer(*arrays, expert_ids=ids, return_routing=True))
    y, _, routing = run(*layer.init(KEY), normal(1024, HIDDEN))
    assert routing.num_rounds == 4
    assert np.isnan(y).any(1).nonzero()[0].tolist() == [7]


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"expert_ids": np.zeros((4, 3), int)}, ValueError, "it must have (4, 2)"),
        ({"expert_ids": np.zeros((4, 2))}, TypeError, "must hold integers"),
        ({"weights": np.zeros((4, 2))}, ValueError, "without `expert_ids`"),
        ({"expert_ids": np.zeros((4, 2), int)}, TypeError, "Pass `weights` too"),
    ],
)
def test_wrong_routing_is_refused(given, error, words):
    layer = make_layer(make_mesh(ep=2), router=SoftmaxRouter().__call__)
    with pytest.raises(error, match=re.escape(words)):
        jax.eval_shape(lambda: layer(*layer.init(KEY), normal(4, HIDDEN), **given))
