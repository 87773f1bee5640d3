"""Maps experts to slots."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ep._checks import as_expert_ids
from jax_ep._group import Group, backend_for_call
from jax_ep.balance._slots import Slots, checked_placement

_GOLDEN = np.uint32(0x9E3779B9)  # 2^32 over the golden ratio.


def route(expert_ids: ArrayLike, placement: ArrayLike, group: Group) -> jax.Array:
    """Turns the router's ids into those of slots, for `plan` or `apply_experts`.

    It runs inside `shard_map`, and sends nothing. An expert's replicas share its tokens about
    equally. Which one a token takes depends only on the token's rank and position.

    Args:
        expert_ids: Integers [T, K]. -1 stays -1. Any other that has no slot becomes R * S, which
            `plan` counts in `num_invalid`.
        placement: [R, S], the same on every rank. It may be traced.
        group: One that was made with `num_experts=R * S`.

    Returns:
        int32[T, K].
    """
    config = backend_for_call(group, "route").config
    placement = checked_placement("placement", placement, config)
    if placement.size != config.num_experts:
        raise ValueError(
            f"`placement` has {placement.size} slots, but the group was made with "
            f"`num_experts={config.num_experts}`. Make it with `num_experts={placement.size}`."
        )
    ids, slots = as_expert_ids(expert_ids, config.top_k, placement.size), Slots(placement)

    # Multiples of the golden ratio fall evenly in [0, 1) at any stride. Taking turns would send all
    # of an expert's tokens to one replica, if it were chosen by every other token.
    tokens = lax.axis_index(config.axis_name) * len(ids) + jnp.arange(len(ids), dtype=jnp.int32)
    fraction = (tokens.astype(jnp.uint32) * _GOLDEN >> 16)[:, None]  # Of 2^16.
    replica = (fraction * slots.count(ids).astype(jnp.uint32) >> 16).astype(jnp.int32)
    return jnp.where(ids == -1, -1, slots.find(ids, replica))
