"""One `expert_mlp`, forward and backward, whose schedule the tests read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_ep


class Size(NamedTuple):
    """On one rank. By default, a rank's share of DeepSeek-V3 in a group of 32."""

    tokens: int = 4096
    experts: int = 8
    top_k: int = 8
    hidden: int = 7168
    width: int = 2048


class Inputs(NamedTuple):
    x: Any
    ids: Any
    weights: Any
    gate_up: Any
    down: Any
    cotangent: Any


def draw(size: Size, ranks: int, seed: jax.Array) -> Inputs:
    """With uniform routing."""
    keys = iter(jax.random.split(jax.random.fold_in(jax.random.key(seed), lax.axis_index("ep")), 5))

    def normal(*shape: int, fan_in: int = 1) -> jax.Array:
        return jax.random.normal(next(keys), shape, jnp.bfloat16) * fan_in**-0.5

    logits = jax.random.normal(next(keys), (size.tokens, ranks * size.experts))
    ids = jnp.argsort(-logits)[:, : size.top_k]
    return Inputs(
        normal(size.tokens, size.hidden),
        ids,
        jax.nn.softmax(jnp.take_along_axis(logits, ids, 1)),
        normal(size.experts, size.hidden, 2 * size.width, fan_in=size.hidden),
        normal(size.experts, size.width, size.hidden, fan_in=size.width),
        normal(size.tokens, size.hidden),
    )


def layer(parts: int | None, group: jax_ep.Group, given: Inputs) -> Any:
    """What belongs to the tokens, and then the kernels' gradients."""

    def apply(x: jax.Array, weights: jax.Array, *kernels: jax.Array) -> jax.Array:
        gate_up, down = kernels
        return jax_ep.expert_mlp(x, given.ids, weights, gate_up, down, group, parts=parts)

    y, pull_back = jax.vjp(apply, given.x, given.weights, given.gate_up, given.down)
    # As in a model, the backward pass cannot begin before the forward one has ended.
    y, cotangent = lax.optimization_barrier((y, given.cotangent))
    by_x, by_weights, *by_kernels = pull_back(cotangent)
    return (y, by_x, by_weights), by_kernels


def on_ranks(mesh: Mesh, function: Callable[..., Any], in_specs: P = P("ep")) -> Any:  # noqa: B008
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=P("ep")))
