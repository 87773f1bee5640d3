"""Sends lent experts to their borrowers, and brings their gradients home.

A lender stages its experts in an outbox, cut into tokens whose ids name the borrowers' slots. So a
dispatch delivers the copies, and a combine sums their gradients in a fixed order. The entries'
tokens alternate, so that every SM has a share of each.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ep._core.constants import MAX_SLOT_BYTES, VECTOR_BYTES
from jax_ep._core.jax_compat import StageAxes, vary_together
from jax_ep._core.vmap import one_by_one
from jax_ep._ops import api
from jax_ep._ops.group import Group
from jax_ep._ops.plan import Plan


class Outbox(NamedTuple):
    """What this rank lends."""

    is_any_lent: Array  # By any rank.
    used: Array  # How many entries are, from the first on.
    experts: Array  # [entries], among this rank's.
    slots: Array  # [entries, K]: where each entry goes, as ids of the group of slots, or -1.


class Carrier(NamedTuple):
    """How the copies travel."""

    slots: Group
    spare_slots: int
    tokens: int  # For each expert.
    zero_unused: bool  # Whether a slot that borrows nothing must hold zeros.
    stages: StageAxes

    def plan(self, outbox: Outbox) -> Plan:
        ids = jnp.tile(outbox.slots, (self.tokens, 1))
        return api.plan(ids, self.slots, capacity=self.spare_slots * self.tokens)

    def cut(self, experts: Array) -> Array:
        """From [n, ...] to [n, tokens, width]."""
        flat = experts.reshape(len(experts), -1)
        padded = jnp.pad(flat, [(0, 0), (0, -flat.shape[1] % (self.tokens * VECTOR_BYTES))])
        return padded.reshape(len(experts), self.tokens, -1)

    def join(self, tokens: Array, like: Array) -> Array:
        flat = tokens.reshape(len(tokens) // self.tokens, -1)
        return flat[:, : math.prod(like.shape[1:])].reshape(-1, *like.shape[1:])


def count_tokens(expert_bytes: int, most: int) -> int:
    """A power of two, which divides the usual sizes. More would leave the slots partly empty."""
    return min(1 << (expert_bytes // MAX_SLOT_BYTES).bit_length(), 1 << most.bit_length() - 1)


def borrow(carrier: Carrier, outbox: Outbox, home: Any) -> Any:
    """From a pytree of this rank's experts to the same of those in its spare slots."""

    @one_by_one
    def run(outbox: Outbox, home: Any) -> Any:
        def stage(x: Array) -> Array:
            def add(entry: Array, staged: Array) -> Array:
                return staged.at[:, entry].set(carrier.cut(x[outbox.experts[entry]][None])[0])

            shape = carrier.tokens, len(outbox.experts), jax.eval_shape(carrier.cut, x).shape[2]
            return lax.collapse(lax.fori_loop(0, outbox.used, add, _new(lax.empty, shape, x)), 0, 2)

        def send() -> Any:
            tokens = jax.tree.map(stage, home)
            arrived = api.dispatch(tokens, carrier.plan(outbox), zero_tail=carrier.zero_unused)
            return jax.tree.map(carrier.join, arrived, home)

        def unused() -> Any:
            fill = jnp.zeros if carrier.zero_unused else lax.empty
            return jax.tree.map(lambda x: _new(fill, (carrier.spare_slots, *x.shape[1:]), x), home)

        return lax.cond(outbox.is_any_lent, send, unused)

    return run(outbox, home)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def borrow_with_gradient(carrier: Carrier, outbox: Outbox, home: Any) -> tuple[Any, Any]:
    """It returns `home` too, so that the gradients that come back are added to its own in place."""
    return _forward(carrier, outbox, home)[0]


def _forward(carrier: Carrier, outbox: Outbox, home: Any) -> tuple[tuple[Any, Any], Outbox]:
    with carrier.stages.restored():
        return (home, borrow(carrier, outbox, home)), outbox


def _backward(carrier: Carrier, outbox: Outbox, gradients: tuple[Any, Any]) -> tuple[None, Any]:
    @one_by_one
    def run(outbox: Outbox, d_home: Any, d_borrowed: Any) -> Any:
        def collect(plan: Plan, total: Array, borrowed: Array) -> Array:
            returned = api.combine(lax.collapse(carrier.cut(borrowed), 0, 2), plan)
            returned = returned.reshape(carrier.tokens, len(outbox.experts), -1)

            def add(entry: Array, total: Array) -> Array:
                expert = outbox.experts[entry]
                return total.at[expert].set(
                    total[expert] + carrier.join(returned[:, entry], total)[0]
                )

            return lax.fori_loop(0, outbox.used, add, total)

        def bring_home(_: Array, totals: Any) -> Any:
            return jax.tree.map(
                functools.partial(collect, carrier.plan(outbox)), totals, d_borrowed
            )

        # A loop of at most one trip leaves the gradients where they lie, which a `cond` may copy.
        return lax.fori_loop(0, outbox.is_any_lent.astype(jnp.int32), bring_home, d_home)

    with carrier.stages.restored():
        return None, run(outbox, *gradients)


borrow_with_gradient.defvjp(_forward, _backward)


def _new(fill: Any, shape: tuple[int, ...], like: Array) -> Array:
    return vary_together([fill(shape, like.dtype), like], ())[0]
