"""A whole layer that drops nothing, in rounds of bounded size.

Round i takes the i-th slice of the rows that a plan without a capacity would make. The first round
is the three plain calls, and is differentiated as they are. The others run in a loop, which keeps
nothing for the backward pass and computes each round again there.

A batch may come in parts. Each has rows of its own, and a round takes a slice of each part's.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jax_ep._core.checks import as_expert_ids, positive_int
from jax_ep._core.closures import Closure
from jax_ep._core.collectives import pmax
from jax_ep._core.config import make_sizes
from jax_ep._core.custom_gradient import Inputs, merge, vjp_in, with_gradient
from jax_ep._core.jax_compat import vary_together, varying_axes, without_dead_code
from jax_ep._core.quantized import Master
from jax_ep._core.vmap import loop_in_step, one_by_one
from jax_ep._ops import api
from jax_ep._ops.group import Group, backend_for_call
from jax_ep._ops.plan import Plan

_FEW_ROUNDS = 8  # Up to here, a large sum over rounds stays in its own dtype.

Plans = Sequence[Plan]  # One for each part.


@dataclasses.dataclass(frozen=True)
class Round:
    """From plans and all inputs to a term of the sum."""

    jaxpr: Any
    unread: tuple[tuple[int, tuple[int, ...]], ...]  # Each such input's index and shape.

    def __call__(self, plans: Plans, inputs: list[Any]) -> jax.Array:
        return Closure(inputs, self.jaxpr)(plans)

    def hollow(self, inputs: Inputs) -> Inputs:
        """With a scalar for each unread one, which `scan` would otherwise keep for every layer."""
        unread = {i for i, _ in self.unread if i in inputs}
        return inputs | {i: jnp.zeros_like(inputs[i], shape=()) for i in unread}

    def filled(self, inputs: Inputs) -> Inputs:
        unread = {i: shape for i, shape in self.unread if i in inputs}
        return inputs | {i: lax.broadcast(inputs[i], shape) for i, shape in unread.items()}


class _Schedule(NamedTuple):
    num_rounds: jax.Array  # The same on every rank.
    first: Plans
    expert_ids: Sequence[jax.Array]  # [T, K] for each part.
    round_of: Sequence[jax.Array]  # The same: the round in which each assignment travels.

    def plans(self, number: ArrayLike) -> Plans:
        def plan(first: Plan, ids: jax.Array, round_of: jax.Array) -> Plan:
            ids, sizes = jnp.where(round_of == number, ids, -1), first._sizes
            return api.make_plan(
                ids, first._group, capacity=sizes.capacity, alignment=sizes.alignment
            )

        return list(map(plan, self.first, self.expert_ids, self.round_of))


def apply_experts(
    fn: Callable[[Any, Any, jax.Array], jax.Array],
    params: Any,
    x: Any,
    expert_ids: ArrayLike,
    weights: ArrayLike | None,
    group: Group,
    *,
    capacity: int,
    alignment: int = 1,
    wire: Literal["fp8"] | None = None,
) -> jax.Array:
    """Dispatches, runs the experts and combines, in as many rounds as the busiest rank needs.

    Nothing is dropped. `jax.grad` works in `params`, `x`, `weights` and whatever `fn` closes over;
    forward mode and second derivatives do not.

    Args:
        fn: `fn(params, rows, group_sizes) -> rows`, on `capacity` rows laid out as by `dispatch`.
            Each result must depend on its own row only. Any group may be empty. Padding rows
            are zeros: unless `fn` and its derivative are finite there, its parameters' gradient
            can be NaN.
        params: This rank's experts, as any pytree.
        x: As in `dispatch`.
        expert_ids: As in `plan`.
        weights: As in `combine`.
        group: The ranks that take part.
        capacity: The rows of one round. It sets memory and speed. With more than one round, it
            also sets the order of a token's sum, and so can change the result's last bit.
        alignment: As in `plan`.
        wire: As in `dispatch`.

    Returns:
        [T, ...] in the dtype that `fn` returns. A token with an id that is neither an expert nor
        -1 gives NaN.
    """
    if not callable(fn):
        raise TypeError(
            f"`fn` is a {type(fn).__name__}, but must be a function "
            "`fn(params, rows, group_sizes)`."
        )
    config = backend_for_call(group, "apply_experts").config
    ids = api.recheck_devices(as_expert_ids(expert_ids, config.top_k, config.num_experts), group)

    def one_round(params: Any, plans: Plans) -> jax.Array:
        (plan,) = plans
        rows = fn(params, api.dispatch(x, plan, wire=wire), plan.group_sizes)
        _check_rows(rows, plan._sizes.capacity)
        return api.combine(rows, plan, weights)

    capacities = [positive_int("capacity", capacity)]
    y, _ = in_rounds(one_round, params, [ids], capacities, group, alignment=alignment)
    return nan_for_invalid_ids(y, expert_ids, group)


def nan_for_invalid_ids(y: jax.Array, expert_ids: ArrayLike, group: Group) -> jax.Array:
    config = group._config
    ids = as_expert_ids(expert_ids, config.top_k, config.num_experts)
    is_lost = ((ids < -1) | (ids >= config.num_experts)).any(1)
    return jnp.where(jnp.expand_dims(is_lost, range(1, y.ndim)), jnp.nan, y)


def in_rounds(
    one_round: Callable[[Any, Plans], jax.Array],
    params: Any,
    expert_ids: Sequence[ArrayLike],
    capacities: Sequence[int],
    group: Group,
    *,
    alignment: int = 1,
) -> tuple[jax.Array, jax.Array]:
    """The sum of `one_round(params, plans)` over all rounds, and their number.

    Each part has its ids and its capacity.
    """
    config = group._config
    whole = [
        api.make_plan(ids, group, capacity=capacity, alignment=alignment)
        for ids, capacity in zip(expert_ids, capacities, strict=True)
    ]
    run, inputs = _trace_round(one_round, params, whole)
    if _takes_at_most(1, whole):
        return run(whole, inputs), jnp.int32(1)
    if config.can_lose_ranks:
        raise ValueError(
            f"`capacity` is {sum(capacities)}, so a call may take several rounds, but ranks that "
            f'lose a peer could not agree how many. With `on_lost_rank="continue"`, pass '
            f"`capacity={sum(map(_worst_case, whole))}`."
        )
    ids = [as_expert_ids(each, config.top_k, config.num_experts) for each in expert_ids]
    schedule = jax.tree.map(lambda x: checkpoint_name(x, "jax_ep.plan"), _schedule(ids, whole))
    return _all_rounds(run, schedule, inputs), schedule.num_rounds


def _trace_round(
    one_round: Callable[[Any, Plans], jax.Array], params: Any, plans: Plans
) -> tuple[Round, list[Any]]:
    """One round, with every array that it closes over made an input, as its gradient needs."""
    # Cast here, a replicated parameter has its gradient summed over ranks once, not every round.
    axes = varying_axes(plans[0].counts)
    params = jax.tree.map(
        lambda p: vary_together([p], axes)[0] if isinstance(p, jax.Array) else p, params
    )
    traced = Closure.trace(functools.partial(one_round, params), plans)
    nodes = jax.tree.leaves(params, lambda x: isinstance(x, Master))
    originals = jax.tree.leaves([each.original for each in nodes if isinstance(each, Master)])
    unread = [(i, x.shape) for i, x in enumerate(traced.arrays) if id(x) in map(id, originals)]
    return Round(traced.jaxpr, tuple(unread)), traced.arrays


def _check_rows(rows: Any, capacity: int) -> None:
    if not isinstance(rows, jax.Array):
        raise TypeError(f"`fn` returned a {type(rows).__name__}, but must return one array.")
    if rows.shape[:1] != (capacity,):
        raise ValueError(
            f"`fn` returned shape {rows.shape}, but must return one row for each of the "
            f"{capacity} that it gets. Keep the leading axis."
        )


# Which assignment goes in which round.


@one_by_one
def _schedule(ids: Sequence[jax.Array], whole: Plans) -> _Schedule:
    """The plans `whole` are for all of `ids`, and serve as they are if no rank's rows overflow."""
    needed = functools.reduce(jnp.maximum, (-(-p.rows_needed // _step(p)) for p in whole))
    num_rounds = _most_on_any_rank(needed, whole[0]._group)
    zeros = list(map(jnp.zeros_like, ids))
    leaves, structure = jax.tree.flatten(_Schedule(num_rounds, whole, ids, zeros))
    single = jax.tree.unflatten(structure, vary_together(leaves, ()))  # Typed as the other branch.

    def in_slices() -> _Schedule:
        sliced = single._replace(round_of=list(map(_round_of_each, ids, whole)))
        return sliced._replace(first=sliced.plans(0))

    return lax.cond(num_rounds > 1, in_slices, lambda: single)


def _step(plan: Plan) -> int:
    """The rows that a round can use."""
    return plan._sizes.capacity // plan._sizes.alignment * plan._sizes.alignment


def _round_of_each(ids: jax.Array, whole: Plan) -> jax.Array:
    unbounded = api.make_plan(ids, whole._group, alignment=whole._sizes.alignment)
    round_of_row = (jnp.arange(unbounded._sizes.capacity) // _step(whole)).astype(jnp.float32)
    return api.collect_weights(round_of_row, unbounded).astype(jnp.int32)


def _most_on_any_rank(rounds: jax.Array, group: Group) -> jax.Array:
    """At least 1, also in a failed group, whose calls give -1 and NaN."""
    config, mesh, varying = group._config, jax.sharding.get_abstract_mesh(), varying_axes(rounds)
    # Copies of the group keep in step too, or a collective in `fn` could wait for ever.
    axes = [
        axis
        for axis in mesh.manual_axes
        if axis not in config.axis_name
        and mesh.shape[axis] > 1
        and (axis in varying or not varying)  # Without `check_vma`, anything may vary.
    ]
    if to_all := api.plan_to_every_rank(group):
        told = jnp.full((to_all._sizes.num_tokens, config.top_k), rounds, jnp.float32)
        heard = api.dispatch_weights(told, to_all)
        rounds = jnp.where(heard > 1, heard, 1).max().astype(jnp.int32)
    else:
        axes += config.axis_name
    return jnp.maximum(pmax(rounds, tuple(axes)), 1)


# The sum over rounds, and its gradient.


def _all_rounds(run: Round, schedule: _Schedule, inputs: list[Any]) -> jax.Array:
    """The schedule's arrays follow the inputs, and are never differentiated."""
    (leaves, tree), count = jax.tree.flatten(schedule), len(inputs)

    def total(given: list[Any]) -> jax.Array:
        schedule, inputs = jax.tree.unflatten(tree, given[count:]), given[:count]
        return _add_later_rounds(run(schedule.first, inputs), run, schedule, inputs)

    def rule(moving: Inputs, fixed: Inputs) -> Any:
        schedule = jax.tree.unflatten(tree, merge(moving, fixed)[count:])
        fixed = {i: each for i, each in fixed.items() if i < count}
        y, first = vjp_in(functools.partial(run, schedule.first), moving, fixed)
        saved = first, schedule, run.hollow(moving), run.hollow(fixed)
        y = _add_later_rounds(y, run, schedule, merge(moving, fixed))
        return y, jax.tree_util.Partial(functools.partial(_pull_back, run), saved)

    return with_gradient(total, rule, inputs + leaves)


def _pull_back(run: Round, saved: Any, cotangent: jax.Array) -> Any:
    def again(plans: Plans, operands: Any) -> Any:
        moving, fixed, cotangent = operands
        _, pull_back = vjp_in(functools.partial(run, plans), run.filled(moving), run.filled(fixed))
        return without_dead_code(pull_back, cotangent)

    first, schedule, moving, fixed = saved
    return _add_later_rounds(first(cotangent), again, schedule, (moving, fixed, cotangent))


def _add_later_rounds(
    first: Any, term_of: Callable[[Plans, Any], Any], schedule: _Schedule, operands: Any
) -> Any:
    """Adds `term_of(plans, operands)` of each later round to the tree `first`."""

    def add(number: jax.Array, total: Any, given: tuple[_Schedule, Any]) -> Any:
        schedule, operands = given
        term = term_of(schedule.plans(number), operands)
        return jax.tree.map(lambda a, b: a + b.astype(a.dtype), total, term)

    def add_all(_: jax.Array, first: Any, given: tuple[_Schedule, Any]) -> Any:
        schedule, _operands = given
        start = jax.tree.map(lambda x: _widen(x, schedule.first), first)
        total = loop_in_step(schedule.num_rounds, add, start, given)
        return jax.tree.map(lambda a, b: a.astype(b.dtype), total, first)

    # A loop of at most one trip leaves `first` where it lies, which a `cond` may copy.
    return loop_in_step(jnp.minimum(schedule.num_rounds, 2), add_all, first, (schedule, operands))


def _widen(x: jax.Array, plans: Plans) -> jax.Array:
    """Sums run in float32, unless that would cost much memory to save few roundings.

    That is so for the gradients of large experts, most of which have rows in one round only.
    """
    rows = sum(max(plan._sizes.capacity, plan._sizes.num_tokens) for plan in plans)
    is_large = x.size > rows * plans[0]._group._config.hidden
    few_rounds = _takes_at_most(_FEW_ROUNDS, plans)
    return x if x.dtype.itemsize >= 4 or (is_large and few_rounds) else x.astype(jnp.float32)


def _takes_at_most(rounds: int, plans: Plans) -> bool:
    """Whether so many rounds are enough for any routing."""
    return all(_worst_case(plan) <= rounds * plan._sizes.capacity for plan in plans)


def _worst_case(plan: Plan) -> int:
    """The capacity that is enough for any routing."""
    config, sizes = plan._group._config, plan._sizes
    return make_sizes(config, sizes.num_tokens, None, sizes.alignment, "ragged").capacity
