"""Makes `jax.checkpoint` keep the router's choice whenever it keeps something made for it.

Computed again, a near tie may fall the other way, and the backward pass would mix two routings.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

from jax_ep._core.custom_gradient import Inputs, vjp_in, with_gradient
from jax_ep._core.jax_compat import open_jaxpr

Tree = TypeVar("Tree")
_NAMES = "jax_ep.rows", "jax_ep.gate_up", "jax_ep.weights", "jax_ep.plan"


def keep_choice(tree: Tree) -> Tree:
    """A policy that saves any of the layer's names saves one copy of these arrays too."""
    return jax.tree.map(lambda x: functools.reduce(checkpoint_name, _NAMES, x), tree)


def call_and_keep_choice(function: Callable[..., Tree], *arguments: jax.Array) -> Tree:
    """For a function whose choice is hidden inside: keeps its results and all its residuals."""
    traced, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    jaxpr = open_jaxpr(traced)

    def run(inputs: list[Any]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(jaxpr, (), *inputs)

    def rule(moving: Inputs, fixed: Inputs) -> Any:
        return keep_choice(vjp_in(run, moving, fixed))

    # Where nothing that it reads is differentiated, JAX never calls `rule`.
    outputs = keep_choice(with_gradient(run, rule, [*traced.consts, *arguments]))
    return jax.tree.unflatten(jax.tree.structure(results), outputs)
