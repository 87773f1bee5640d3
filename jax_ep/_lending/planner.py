"""Decides which experts are lent for one call. Every rank computes the same from the same loads.

In each pass the busiest ranks are paired with the idlest, and each lends its largest expert with as
many rows as bring its partner to the mean. All pairs act at once, so the time does not grow with
the ranks. Of the passes, only as many are kept as pay for their copies.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ep._core import rates
from jax_ep._core.config import MAX_ROWS, Config

_MOST_PASSES = 12
_START_SECONDS = 3e-4  # For planning, and for the products' further groups.


class Limits(NamedTuple):
    passes: int
    spare_slots: int  # The experts that a rank can borrow.
    node_size: int
    capacity: int  # The rows of one round.
    start_rows: int  # The rows that take as long as it takes to lend at all.
    copy_rows: tuple[int, int]  # The rows that take as long as a copy, within a node and across.


class Loans(NamedTuple):
    """Each array is [passes, R], for the loan that a rank makes in a pass. It may have no rows."""

    expert: Array  # Among the lender's own.
    begin: Array  # Of all ranks' assignments to that expert, it takes [begin, end).
    end: Array
    borrower: Array
    slot: Array  # Among the borrower's spare slots, which fill from the first on.

    @property
    def exists(self) -> Array:
        return self.end > self.begin


class _State(NamedTuple):
    kept: Array  # [R, L]: the rows of each expert that are still at home.
    slots: Array  # [R]
    load: Array  # [R]


def limits_for(config: Config, node_size: int, sharing: int, capacity: int, size: int) -> Limits:
    """`sharing` counts the ranks on one GPU, and `size` an expert's weights."""
    passes = min(config.num_ranks, _MOST_PASSES)
    row_seconds = sharing * rates.row_seconds(size)
    start = min(int(_START_SECONDS / row_seconds), MAX_ROWS // 2)
    links = rates.NVLINK_BYTES_PER_SECOND, rates.NETWORK_BYTES_PER_SECOND
    near, far = (int(4 * size / rate / row_seconds) for rate in links)  # A copy and its gradient.
    return Limits(passes, config.spare_slots, node_size, capacity, start, (near, far))


def may_pay(loads: Array, limits: Limits) -> Array:
    """Whether any loan could. `loads` is [R, L]."""
    busiest, mean = loads.sum(1).max(), loads.sum() // len(loads)
    return (busiest > limits.capacity) | (busiest - mean > limits.start_rows + limits.copy_rows[0])


def plan_loans(loads: Array, limits: Limits, unroll: bool = False) -> Loans:
    """The plan that needs the fewest rounds and then the least time. Within nodes wins a tie.

    With `unroll` it takes longer to compile, but a GPU runs all its small kernels as one graph.
    """
    sizes = sorted({limits.node_size, len(loads)})
    plans = [_greedy(loads, limits, size, unroll) for size in sizes]
    loans, busiest, copying = jax.tree.map(lambda *each: jnp.stack(each), *plans)
    rounds = -(-busiest // limits.capacity)
    times = jnp.where(rounds == rounds.min(), busiest + copying, jnp.iinfo(jnp.int32).max)
    best, passes = jnp.divmod(times.argmin(), limits.passes + 1)
    is_kept = jnp.arange(limits.passes)[:, None] < passes
    return jax.tree.map(lambda x: jnp.where(is_kept, x[best], 0), loans)


def _greedy(loads: Array, limits: Limits, size: int, unroll: bool) -> tuple[Loans, Array, Array]:
    """Evens out each run of `size` ranks. Also gives two times in rows, after 0 or more passes."""
    ranks, totals = jnp.arange(len(loads), dtype=jnp.int32), loads.sum(1, dtype=jnp.int32)
    level = -(-totals.reshape(-1, size).sum(1, dtype=jnp.int32).max() // size)  # The best in reach.

    def place(keys: Array) -> Array:
        """Where each rank stands in its run, from the lowest key up."""
        keys, order = keys.reshape(-1, size), jnp.arange(size)
        is_before = (keys[:, None] < keys[..., None]) | (
            (keys[:, None] == keys[..., None]) & (order < order[:, None])
        )
        return is_before.sum(2, dtype=jnp.int32).ravel()

    def one_pass(state: _State, _: None) -> tuple[_State, Array]:
        expert, offer = state.kept.argmax(1).astype(jnp.int32), state.kept.max(1)
        surplus = jnp.where(offer > 0, state.load - level, 0)
        room = jnp.where(state.slots < limits.spare_slots, level - state.load, 0)

        is_pair = (place(-surplus)[:, None] == place(-room)) & (
            ranks[:, None] // size == ranks // size
        )
        # A rank that is nearly even waits, or it would take a slot that a busier one needs.
        is_due = surplus > jnp.repeat(surplus.reshape(-1, size).max(1), size) // 2
        rows = jnp.where(is_due & (surplus > 0), jnp.clip(_picked(is_pair, room), 0, offer), 0)

        lent = (jnp.arange(loads.shape[1]) == expert[:, None]) * rows[:, None]
        taken = _picked(is_pair.T, rows)
        after = _State(state.kept - lent, state.slots + (taken > 0), state.load - rows + taken)
        borrower, slot = _picked(is_pair, ranks), _picked(is_pair, state.slots)
        return after, jnp.stack([expert, offer - rows, offer, borrower, slot, after.load])

    start = _State(loads, 0 * totals, totals)
    _, by_pass = lax.scan(one_pass, start, length=limits.passes, unroll=unroll)
    *fields, after = by_pass.swapaxes(0, 1)
    loans = Loans(*fields)
    crosses = loans.borrower // limits.node_size != ranks // limits.node_size
    sent = loans.exists * jnp.where(crosses, *limits.copy_rows[::-1])
    copying = limits.start_rows + sent.max(1).cumsum()  # A pass waits for its slowest copy.
    return loans, jnp.append(totals.max(), after.max(1)), jnp.pad(copying, (1, 0))


def _picked(is_wanted: Array, values: Array) -> Array:
    """The one value that each row wants. Unlike a gather or a scatter, XLA fuses it."""
    return (is_wanted * values).sum(1, dtype=jnp.int32)
