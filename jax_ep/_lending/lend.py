"""Turns a call on a group with spare slots into one on its group of slots.

There each rank has its L own experts and then its spare slots, which hold what it has borrowed.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ep._core.collectives import all_gather
from jax_ep._core.config import Config, make_sizes
from jax_ep._core.constants import MAX_SLOT_BYTES
from jax_ep._core.jax_compat import stage_axes, vary_together
from jax_ep._core.ordinals import number_alike
from jax_ep._core.quantized import Joined, Master, Quantized
from jax_ep._core.vmap import one_by_one
from jax_ep._experts.weights import Experts
from jax_ep._lending.copies import (
    Carrier,
    Steps,
    borrow,
    borrow_with_gradient,
    count_tokens,
    direct_reach,
)
from jax_ep._lending.planner import Limits, Loans, limits_for, may_pay, plan_loans
from jax_ep._ops import api
from jax_ep._ops.group import Group
from jax_ep._routing.remat import keep_choice
from jax_ep._runtime.tuning import slot_bytes

_MOST_LAUNCHES = 64  # For one copy. A group for a few tokens would need thousands.
_MOST_BYTES = 2**31 - 1  # In one of an expert's arrays.


def lend(
    experts: Experts, ids: Array, group: Group, capacity: int, zero_unused: bool
) -> tuple[Experts, Array, Group]:
    """Returns the experts, the ids and the group for the slots, if any loan could be made."""
    config = group._config
    limits = limits_for(config, *group._links, capacity, count_weights(experts))
    size = max(x.nbytes // len(x) for x in jax.tree.leaves(experts))
    slots, tokens = group._slots, carrying_tokens(config, limits, len(ids), size)
    if not (slots and tokens):
        return experts, ids, group

    (ids,) = vary_together([ids], config.axis_name)
    ids, steps = keep_choice(one_by_one(functools.partial(_decide, group, limits))(ids))
    reach = direct_reach(group)
    carrier = Carrier(slots, config.spare_slots, reach, tokens, zero_unused, stage_axes())
    leaves, tree = jax.tree.flatten(experts)
    given = jax.tree.unflatten(tree, vary_together([*leaves, ids], ())[:-1])._asdict()
    fixed = {name: x for name, x in given.items() if isinstance(x, Quantized)}
    trained = {name: x for name, x in given.items() if name not in fixed and x is not None}
    masters = {name: x for name, x in trained.items() if isinstance(x, Master)}
    fixed |= {f"{name}.rounded": x.rounded for name, x in masters.items()}
    trained |= {name: x.original for name, x in masters.items()}
    carrier = carrier._replace(unread=frozenset(masters))
    home, borrowed = borrow_with_gradient(carrier, steps, trained) if trained else ({}, {})
    home, borrowed = home | fixed, borrowed | (borrow(carrier, steps, fixed) if fixed else {})
    joined = {name: _join(home[name], borrowed[name]) for name in home}
    for name in masters:
        joined[name] = Master(joined.pop(f"{name}.rounded"), joined[name])
    return Experts(**joined), ids, slots


def count_weights(experts: Experts) -> int:
    """Those in one expert's two matrices."""
    return sum(math.prod(x.shape[1:]) for x in experts[:2])


def carrying_tokens(config: Config, limits: Limits, num_tokens: int, size: int) -> int:
    """The tokens for an expert whose largest array has `size` bytes, or 0 if no loan can pay."""
    most_rows = make_sizes(config, num_tokens, None, 1, "ragged").capacity
    tokens = count_tokens(size, config.max_tokens)
    row_bytes = MAX_SLOT_BYTES if limits.node_size == config.num_ranks else slot_bytes(config)
    is_too_slow = size > min(_MOST_LAUNCHES * tokens * row_bytes, _MOST_BYTES)
    return 0 if is_too_slow or most_rows <= min(limits.capacity, limits.start_rows) else tokens


def _join(home: Any, borrowed: Any) -> Any:
    """The kernels read weights from both arrays. Only biases and scales are copied into one."""
    if isinstance(borrowed, Quantized):
        values, scales = _join(home.values, borrowed.values), (home.scales, borrowed.scales)
        return dataclasses.replace(home, values=values, scales=jnp.vstack(scales))
    return Joined(home, borrowed) if home.ndim == 3 else jnp.vstack([home, borrowed])


def _decide(group: Group, limits: Limits, ids: Array) -> tuple[Array, Steps]:
    """The slot of each assignment, and the copies that this rank sends and receives for that."""
    config, local = group._config, group.num_local_experts
    me, per_rank = lax.axis_index(config.axis_name), local + config.spare_slots
    is_expert = (ids >= 0) & (ids < config.num_experts)
    experts = jnp.where(is_expert, ids, -1)
    unknown = jnp.where(ids == -1, -1, config.num_ranks * per_rank)
    at_home = jnp.where(is_expert, experts // local * per_rank + experts % local, unknown)
    own = (experts[..., None] == jnp.arange(config.num_experts)).sum((0, 1), dtype=jnp.int32)
    by_source = _from_every_rank(own, group)
    loads = by_source.sum(0, dtype=jnp.int32).reshape(-1, local)

    def with_loans() -> tuple[Array, Steps]:
        loans = plan_loans(loads, limits, unroll=group.backend == "cuda")
        slot = loans.borrower * per_rank + local + loans.slot
        is_earlier = jnp.arange(config.num_ranks)[:, None] < me
        ordinal = (by_source * is_earlier).sum(0)[experts] + number_alike(experts, len(own))[0]
        expert, begin, end, to = (x[:, experts // local] for x in (*loans[:3], slot))
        is_lent = is_expert & (expert == experts % local) & (begin <= ordinal) & (ordinal < end)
        slots = jnp.where(is_lent.any(0), (is_lent * to).sum(0, dtype=jnp.int32), at_home)
        return slots, _own_steps(loans, me, direct_reach(group))

    nothing = *[jnp.zeros(limits.passes, jnp.int32)] * 3, jnp.int32(0)
    idle = Steps(*vary_together([*nothing, ids], ())[:-1])
    return lax.cond(may_pay(loads, limits), with_loans, lambda: (at_home, idle))


def _own_steps(loans: Loans, me: Array, reach: int) -> Steps:
    passes, lenders = jnp.indices(loans.expert.shape, jnp.int32)
    lends, borrows = (loans.exists & (ranks == me) for ranks in (lenders, loans.borrower))

    def own(if_lending: Any, if_borrowing: Any) -> Array:
        return (lends * if_lending + borrows * if_borrowing).sum(1, dtype=jnp.int32)

    is_far = loans.exists & (lenders // reach != loans.borrower // reach)
    dispatched = (is_far * (passes + 1)).max()
    return Steps(
        own(1, -1), own(loans.borrower, lenders), own(loans.expert, loans.slot), dispatched
    )


def _from_every_rank(row: Array, group: Group) -> Array:
    """An all-gather, on the group's own transport if it has room."""
    if (plan := api.plan_to_every_rank(group)) is None:
        return all_gather(row[None], group._config.axis_name)
    return api.dispatch(jnp.tile(row, (plan._sizes.num_tokens, 1)), plan)
