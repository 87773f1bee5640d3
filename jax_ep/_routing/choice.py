"""Runs any router, ours or a user's, and checks what it returns."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_ep._core.checks import as_int32_ids, check_wide_float
from jax_ep._core.jax_compat import used_arguments
from jax_ep._routing.remat import call_and_keep_choice
from jax_ep._routing.routers import OWN_ROUTERS, Choice, Router, SigmoidRouter, SoftmaxRouter


def choose(router: Router, logits: jax.Array, bias: jax.Array, top_k: int) -> Choice:
    if type(router) in OWN_ROUTERS:
        return router(logits, bias, top_k)

    def checked(logits: jax.Array, bias: jax.Array) -> Choice:
        ids, weights, probabilities = router(logits, bias, top_k)
        ids = as_int32_ids(ids, logits.shape[1])
        remedy = "Have the router return ids, weights, probabilities."
        check_wide_float("weights", weights, remedy)
        if probabilities is None:
            raise TypeError(f"`probabilities` is None, but the balance loss needs them. {remedy}")
        return ids, weights.astype(jnp.float32), probabilities

    return call_and_keep_choice(checked, logits, bias)


def weigh(router: Router, logits: jax.Array, expert_ids: jax.Array) -> jax.Array:
    if not hasattr(router, "weigh"):
        raise TypeError(
            f"`expert_ids` were given, but the router {router!r} cannot weigh them. Pass "
            "`weights` too, or give the router a method `weigh(logits, expert_ids)`."
        )
    return router.weigh(logits, expert_ids)


def needs_bias(router: Router, num_experts: int, top_k: int, axes: Mapping[Any, int]) -> bool:
    """Whether a model with this router has a correction bias. `axes` are the mesh's sizes.

    The models of the softmax and sigmoid routers have none. Any other router has one if it uses it.
    """
    if type(router) in (SoftmaxRouter, SigmoidRouter):
        return False
    shapes = (num_experts, num_experts), (num_experts,)
    trace = jax.make_jaxpr(lambda x, bias: router(x, bias, top_k), axis_env=list(axes.items()))
    return used_arguments(trace(*(jax.ShapeDtypeStruct(s, jnp.float32) for s in shapes)))[1]
