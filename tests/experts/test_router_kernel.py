"""The router's one operation against NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_models import make_group, make_mesh

from jax_ep import kernel_report
from jax_ep._routing.kernel import Operands, Rule, route, run_router
from jax_ep._routing.routers import (
    GroupLimitedRouter,
    SigmoidRouter,
    SoftmaxRouter,
    SoftplusRouter,
)
from jax_ep.moe import Layer
from jax_ep.moe._routing import Tokens, route_tokens, router_kernel_call

BF16, F16 = jnp.bfloat16, jnp.float16
MANY = 2400  # More tokens than any card takes by segments.
kernels = pytest.mark.kernels
run = jax.jit(run_router, static_argnums=1)


def draw(tokens, hidden, experts, dtype=BF16):
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    x, mask = normal((tokens, hidden)).astype(dtype), np.arange(tokens) % 7 != 3
    x[~mask] = np.nan
    matrix = normal((hidden, experts)) / np.float32(hidden**0.5)
    return Operands(x, matrix, normal(experts) / 4, normal(experts) / experts, mask)


def logits_of(operands, epsilon):
    x = np.where(operands.mask[:, None], np.float64(operands.tokens), 0)
    norm = np.sqrt((x**2).mean(1, keepdims=True) + epsilon) if epsilon else 1
    return x @ np.float64(operands.router_kernel) / norm + operands.logit_bias


def scores_of(router, logits):
    if isinstance(router, SoftmaxRouter):
        return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    if isinstance(router, SoftplusRouter):
        return np.sqrt(np.logaddexp(logits, 0))
    return 1 / (1 + np.exp(-logits))


def best(scores, count):
    return np.argsort(-scores, kind="stable")[:, :count]


def choice_of(operands, rule, logits):
    router, logits, mask = rule.router, np.float64(logits), operands.mask[:, None]
    scores = scores_of(router, logits)
    ranked = (logits if isinstance(router, SigmoidRouter) else scores) + operands.router_bias
    if isinstance(router, GroupLimitedRouter):
        groups = ranked.reshape(len(ranked), router.num_groups, -1)
        closed = best(np.sort(groups)[..., -2:].sum(2), None)[:, router.top_groups :]
        np.put_along_axis(groups, closed[..., None], -np.inf, 1)
    ids = best(ranked, rule.top_k)
    weights = np.take_along_axis(scores, ids, 1)
    normalize = getattr(router, "normalize", isinstance(router, SoftplusRouter))
    if normalize or (normalize is None and rule.top_k > 1):
        weights /= weights.sum(1, keepdims=True)
    return np.where(mask, ids, -1), np.where(mask, getattr(router, "scale", 1) * weights, 0)


def assert_matches_numpy(operands, rule):
    logits, ids, weights = run(operands, rule)
    np.testing.assert_allclose(logits, logits_of(operands, rule.norm_epsilon), atol=2e-5)
    wanted_ids, wanted_weights = choice_of(operands, rule, logits)
    np.testing.assert_array_equal(ids, wanted_ids)
    np.testing.assert_allclose(weights, wanted_weights, rtol=1e-5)


def on_hopper():
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"


def skip_without_kernel():
    if not on_hopper():
        pytest.skip("only Hopper has the kernel")


def on_kernels(*values):
    return pytest.param(*values, marks=kernels)


@pytest.mark.parametrize("tokens", [19, on_kernels(MANY)])
@pytest.mark.parametrize(
    ("hidden", "experts", "dtype", "rule"),
    [
        (72, 6, BF16, Rule(1e-3, SoftmaxRouter(normalize=False), 6)),
        (40, 60, F16, Rule(0, GroupLimitedRouter(num_groups=3, top_groups=2), 4)),
        on_kernels(2880, 128, BF16, Rule(0, SoftmaxRouter(), 4)),
        on_kernels(7168, 256, BF16, Rule(0, GroupLimitedRouter(), 8)),
        on_kernels(8, 1, BF16, Rule(0, SigmoidRouter(), 1)),
        on_kernels(1096, 161, F16, Rule(1e-6, SigmoidRouter(), 3)),
        on_kernels(520, 384, BF16, Rule(0, SoftplusRouter(scale=1.5), 6)),
        on_kernels(264, 32, BF16, Rule(0, GroupLimitedRouter(num_groups=32, normalize=False), 2)),
        on_kernels(264, 2048, BF16, Rule(0, SoftmaxRouter(), 32)),
    ],
)
def test_the_results_are_numpy_s(tokens, hidden, experts, dtype, rule):
    operands = draw(tokens, hidden, experts, dtype)
    assert_matches_numpy(operands, rule)
    report = kernel_report(lambda operands: run_router(operands, rule), operands)
    assert ("`route` runs on the hopper kernel" in report) == on_hopper()


ROUTERS = SoftmaxRouter(), SigmoidRouter(), GroupLimitedRouter(), SoftplusRouter(scale=2)
every_router = pytest.mark.parametrize("router", ROUTERS, ids=lambda each: type(each).__name__)


@kernels
@every_router
def test_a_tie_goes_to_the_lower_id(router):
    matrix = np.random.default_rng(0).integers(-2, 2, (16, 256)).astype(np.float32)
    matrix[0], matrix[1, 5::32] = 0, 3  # All tie, and then the best all fall to one lane.
    zeros, mask = np.zeros(256, np.float32), np.ones(16, bool)
    operands = Operands(np.eye(16, dtype=BF16), matrix, zeros, zeros, mask)
    assert_matches_numpy(operands, Rule(0, router, 8))


@kernels
@every_router
@pytest.mark.parametrize("tokens", [16, MANY])
def test_nan_and_infinities_rank_as_in_the_definition(router, tokens):
    operands, rule = draw(tokens, 16, 64), Rule(0, router, 8)
    operands.tokens[:3, 0] = np.nan, np.inf, -np.inf
    operands.tokens[4:8, 1] = 0
    operands.router_kernel[1, 9], operands.logit_bias[20:] = np.inf, -np.inf
    logits, ids, weights = run(operands, rule)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(logits[4:10], logits_of(operands, 0)[4:10], atol=1e-5)
    wanted = jax.jit(router, static_argnums=2)(logits, operands.router_bias, 8)
    for found, defined, if_masked in zip((ids, weights), wanted, (-1, 0), strict=False):
        defined = np.where(operands.mask[:, None], defined, if_masked)
        np.testing.assert_allclose(found, defined, rtol=1e-5)


@kernels
@pytest.mark.parametrize(
    ("hidden", "experts", "dtype", "rule"),
    [
        (1096, 128, BF16, Rule(1e-6, SoftmaxRouter(), 8)),
        (264, 72, F16, Rule(0, GroupLimitedRouter(), 8)),
        (264, 1, BF16, Rule()),
    ],
)
def test_a_token_has_the_same_bits_in_any_batch(hidden, experts, dtype, rule):
    skip_without_kernel()
    operands = draw(20000, hidden, experts, dtype)
    whole = jax.device_get(run(operands, rule))
    np.testing.assert_array_equal(run(operands, Rule(rule.norm_epsilon))[0], whole[0])
    for some in np.s_[-1:], np.s_[1:6], np.s_[9:137], np.s_[3:2500], np.s_[:7000], np.s_[:9000]:
        fewer = operands._replace(tokens=operands.tokens[some], mask=operands.mask[some])
        for found, wanted in zip(run(fewer, rule), whole, strict=True):
            np.testing.assert_array_equal(found, wanted[some])


@pytest.mark.parametrize("router", [ROUTERS[0], on_kernels(ROUTERS[2])])
def test_the_derivatives_are_the_definition_s(router):
    operands, rule = draw(5, 16, 16), Rule(1e-3, router, 2)

    def transformed(function):
        def floats(*trained):
            return function(Operands(*trained, *operands[3:]), rule=rule)[::2]

        def in_every_way(*trained):
            values, backward = jax.vjp(floats, *trained)
            stacked = jax.vmap(floats)(*(jnp.stack([x, 2 * x]) for x in trained))
            return values, backward(values), stacked

        return jax.tree.leaves(jax.jit(in_every_way)(*operands[:3]))

    found = transformed(run_router)
    for ours, wanted in zip(found, transformed(route), strict=True):
        np.testing.assert_allclose(np.float32(ours), np.float32(wanted), rtol=1e-2, atol=1e-3)
    for with_gradient, plain in zip(found, run(operands, rule)[::2], strict=False):
        np.testing.assert_array_equal(with_gradient, plain)


def layer_s_call(**options):
    layer = Layer(make_group(make_mesh(ep=1), num_experts=8, top_k=2, hidden=16), 8, **options)
    x, matrix, logit_bias, bias, mask = draw(4, 16, 8)
    arrays = {"router_kernel": matrix, "router_bias": bias, "logit_bias": logit_bias}
    return layer, Tokens(x, mask, None, None, None), arrays


def test_the_kernel_chooses_for_no_subclass_of_our_routers():
    class Own(SoftmaxRouter):
        pass

    assert [*router_kernel_call(*layer_s_call()).results] == ["logits", "ids", "routing_weights"]
    assert router_kernel_call(*layer_s_call(router=Own())) is None


@kernels
def test_a_layer_routes_in_one_launch_and_its_gradient_sorts_nothing():
    skip_without_kernel()
    layer, tokens, arrays = layer_s_call(use_bias=True, router_norm=1e-6)

    def routing(arrays, tokens):
        logits, (ids, weights, _) = route_tokens(layer, tokens, arrays)
        return logits, ids, weights

    def loss(arrays, tokens):
        _, (_, weights, probabilities) = route_tokens(layer, tokens, arrays)
        return (weights**2).sum() + (probabilities**2).sum()

    forward, backward = (
        jax.jit(each).lower(arrays, tokens).compile().as_text()
        for each in (routing, jax.grad(loss))
    )
    assert re.findall(r" (custom-call|fusion|copy)\(", forward) == ["custom-call"]
    assert not re.search(r" (sort|topk)\(|TopK", backward)


def test_a_lone_token_has_a_batch_s_logits():
    x, matrix, *_ = draw(3, 256, 8)
    alone, among_others = (run(Operands(each, matrix), Rule())[0] for each in (x[:1], x))
    if jax.default_backend() != "cpu":
        skip_without_kernel()
    np.testing.assert_array_equal(alone, among_others[:1])
