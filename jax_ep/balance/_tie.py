"""Keeps replicas identical under an optimiser that knows nothing of them."""

import functools
from typing import Any

import jax

from jax_ep._core.jax_compat import StageAxes, stage_axes
from jax_ep._ops.group import Group
from jax_ep.balance._replicas import sum_replicas


def tie_replicas(params: Any, placement: jax.Array, group: Group) -> Any:
    """The identity, whose gradient is `sum_replicas`."""
    return _tie(group, stage_axes(), params, placement)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tie(group: Group, stages: StageAxes, params: Any, placement: jax.Array) -> Any:
    return params


def _backward(group: Group, stages: StageAxes, placement: jax.Array, grads: Any) -> Any:
    with stages.restored():
        return sum_replicas(grads, placement, group), None


_tie.defvjp(lambda group, stages, params, placement: (params, placement), _backward)
