"""Sends lent experts to their borrowers, and brings their gradients home.

Each pass of the planner is a step, in which a rank sends one expert, receives one, or is idle. The
gradients take the same steps the other way, and are added in a fixed order. One call first runs the
direct steps, which on GPUs are those within a node. Each other step is then a dispatch of the
expert, cut into tokens.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ep._backends.cuda import CudaBackend
from jax_ep._backends.xla import received
from jax_ep._core.config import make_sizes
from jax_ep._core.constants import MAX_SLOT_BYTES, VECTOR_BYTES
from jax_ep._core.jax_compat import StageAxes, vary_together
from jax_ep._core.vmap import batch_together, one_by_one
from jax_ep._ops import api, primitives
from jax_ep._ops.group import Group


class Steps(NamedTuple):
    """This rank's part in each step."""

    direction: Array  # 1 to send, -1 to receive, and 0 if the rank is idle.
    peer: Array
    expert: Array  # Among those that it sends from, or receives into.
    dispatched: Array  # The steps from this one on are direct on every rank.


class Carrier(NamedTuple):
    """How the copies travel."""

    group: Group
    spare_slots: int
    reach: int  # From `direct_reach`.
    tokens: int  # For an expert that is dispatched.
    zero_unused: bool  # Whether a slot that borrows nothing must hold zeros.
    stages: StageAxes
    unread: frozenset[str] = frozenset()  # The arrays of which only the gradient travels.


def direct_reach(group: Group) -> int:
    """Steps are direct within runs of this many ranks."""
    if isinstance(backend := group._backend, CudaBackend):
        return group._links[0] if backend.shape.throughput_tokens else 1  # It needs those rings.
    # A loop of dispatches takes less memory. But on CPUs, XLA lets later collectives overtake those
    # of a loop, and then mistakes one for another.
    return group.num_ranks if group._config.mesh.devices.flat[0].platform == "cpu" else 1


def count_tokens(expert_bytes: int, most: int) -> int:
    """A power of two, which divides the usual sizes. More would leave the slots partly empty."""
    return min(1 << (expert_bytes // MAX_SLOT_BYTES).bit_length(), 1 << most.bit_length() - 1)


def borrow(carrier: Carrier, steps: Steps, home: dict[str, Any]) -> Any:
    """From this rank's experts, by name, to those in its spare slots."""

    def unused(x: Array) -> Array:
        fill = jnp.zeros if carrier.zero_unused else lax.empty
        return vary_together([fill((carrier.spare_slots, *x.shape[1:]), x.dtype), x], ())[0]

    @one_by_one
    def run(steps: Steps, home: Any) -> Any:
        sent = {name: x for name, x in home.items() if name not in carrier.unread}
        arrived = (
            run_steps(carrier, steps, sent, jax.tree.map(unused, sent), adds=False) if sent else {}
        )
        return jax.tree.map(unused, home) | arrived

    return run(steps, home)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def borrow_with_gradient(carrier: Carrier, steps: Steps, home: Any) -> tuple[Any, Any]:
    """It returns `home` too, so that the gradients that come back are added to its own in place."""
    return _forward(carrier, steps, home)[0]


def _forward(carrier: Carrier, steps: Steps, home: Any) -> tuple[tuple[Any, Any], Steps]:
    with carrier.stages.restored():
        borrowed = borrow(carrier, steps, home)
        # Or under `vmap`, the whole batch's gradient of `home` would join each element's.
        return (batch_together(home, borrowed), borrowed), steps


def _backward(carrier: Carrier, steps: Steps, gradients: tuple[Any, Any]) -> tuple[None, Any]:
    d_home, d_borrowed = gradients
    with carrier.stages.restored():
        run = one_by_one(functools.partial(run_steps, carrier, adds=True))
        return None, run(steps._replace(direction=-steps.direction), d_borrowed, d_home)


borrow_with_gradient.defvjp(_forward, _backward)


def run_steps(carrier: Carrier, steps: Steps, sources: Any, targets: Any, *, adds: bool) -> Any:
    """Returns `targets` with what has arrived. Both are pytrees with a leading axis of experts."""
    group, reach = carrier.group, carrier.reach
    is_near = steps.peer // reach == lax.axis_index(group._config.axis_name) // reach
    if reach > 1:
        table = jnp.stack([steps.direction * is_near, steps.peer, steps.expert], 1)
        targets = jax.tree.map(functools.partial(_directly, group, table, adds), sources, targets)
    if reach == group.num_ranks:
        return targets

    def dispatch(number: Array, targets: Any) -> Any:
        direction = jnp.where(is_near, 0, steps.direction)[number]
        peer, expert = steps.peer[number], steps.expert[number]
        ids = jnp.where(direction > 0, peer * group.num_local_experts, -1)
        ids = jnp.where(jnp.arange(group._config.top_k) == 0, ids, -1)
        plan = api.make_plan(jnp.tile(ids, (carrier.tokens, 1)), group, capacity=carrier.tokens)
        sent = jax.tree.map(lambda x: _cut(x[expert][None], carrier.tokens), sources)

        def put(target: Array, tokens: Array) -> Array:
            return received(target, expert, _join(tokens, target[:1])[0], direction < 0, adds)

        return jax.tree.map(put, targets, api.dispatch(sent, plan, zero_tail=False))

    return lax.fori_loop(0, steps.dispatched, dispatch, targets)


def _directly(group: Group, table: Array, adds: bool, source: Array, target: Array) -> Array:
    call = primitives.Params(group._backend, make_sizes(group._config, 1, 1, 1, "ragged"))
    return _join(primitives.copy_experts(call, table, _cut(source), _cut(target), adds), target)


def _cut(experts: Array, tokens: int = 1) -> Array:
    """From [n, ...] to [n * tokens, width], where a row is a whole number of vectors."""
    flat = experts.reshape(len(experts), -1)
    padded = jnp.pad(flat, [(0, 0), (0, -flat.shape[1] % (tokens * VECTOR_BYTES))])
    return padded.reshape(len(experts) * tokens, -1)


def _join(tokens: Array, like: Array) -> Array:
    return tokens.reshape(len(like), -1)[:, : math.prod(like.shape[1:])].reshape(like.shape)
