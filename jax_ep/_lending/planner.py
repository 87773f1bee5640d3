"""Decides which experts are lent for one call. Every rank computes the same from the same loads.

In each pass the busiest ranks are paired with the idlest, and each lends its largest expert with as
many rows as bring its partner to the mean. All pairs act at once, so the time does not grow with
the ranks. Of the passes, only as many are kept as pay for their copies.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ep._core.config import MAX_ROWS, Config

_MOST_PASSES = 12
_MOST_STAGED = 4  # With a small `top_k`, an outbox for all passes would take much memory.
# What lending costs, in the time of a training step's rows. A row takes six operations for each of
# an expert's weights. A copy and its gradient take four bytes for each.
_OPERATIONS_PER_SECOND = 700e12
_BYTES_PER_SECOND = 400e9, 50e9  # On NVLink, and across nodes.
_START_SECONDS = 1e-3  # For the plan, the staging and the launches of any loans.


class Limits(NamedTuple):
    passes: int
    spare_slots: int  # The experts that a rank can borrow.
    outbox: int  # The copies that a rank can stage for sending.
    fan_out: int  # The ranks that one staged copy can go to.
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
    entry: Array  # In the lender's outbox, which does too.
    lane: Array  # Among that entry's borrowers.

    @property
    def exists(self) -> Array:
        return self.end > self.begin


class _State(NamedTuple):
    kept: Array  # [R, L]: the rows of each expert that are still at home.
    borrowers: Array  # [R, L]: how many each expert has.
    entry: Array  # [R, L]: its latest in the outbox.
    entries: Array  # [R]
    slots: Array  # [R]
    load: Array  # [R]


def limits_for(config: Config, node_size: int, sharing: int, capacity: int, size: int) -> Limits:
    """`sharing` counts the ranks on one GPU, and `size` an expert's weights."""
    passes, fan_out = min(config.num_ranks, _MOST_PASSES), config.top_k
    outbox = min(
        max(config.spare_slots + 1, min(-(-passes // fan_out), _MOST_STAGED)), config.max_tokens
    )
    row_seconds = 6 * size * sharing / _OPERATIONS_PER_SECOND
    start = min(int(_START_SECONDS / row_seconds), MAX_ROWS // 2)
    near, far = (int(4 * size / rate / row_seconds) for rate in _BYTES_PER_SECOND)
    return Limits(
        passes, config.spare_slots, outbox, fan_out, node_size, capacity, start, (near, far)
    )


def may_pay(loads: Array, limits: Limits) -> Array:
    """Whether any loan could. `loads` is [R, L]."""
    busiest, mean = loads.sum(1).max(), loads.sum() // len(loads)
    return (busiest > limits.capacity) | (busiest - mean > limits.start_rows + limits.copy_rows[0])


def plan_loans(loads: Array, limits: Limits) -> Loans:
    """The plan that needs the fewest rounds and then the least time. Within nodes wins a tie."""
    plans = [_greedy(loads, limits, size) for size in sorted({limits.node_size, len(loads)})]
    loans, busiest, copying = jax.tree.map(lambda *each: jnp.stack(each), *plans)
    rounds = -(-busiest // limits.capacity)
    times = jnp.where(rounds == rounds.min(), busiest + copying, jnp.iinfo(jnp.int32).max)
    best, passes = jnp.divmod(times.argmin(), limits.passes + 1)
    is_kept = jnp.arange(limits.passes)[:, None] < passes
    return jax.tree.map(lambda x: jnp.where(is_kept, x[best], 0), loans)


def _greedy(loads: Array, limits: Limits, size: int) -> tuple[Loans, Array, Array]:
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
        can_send = (state.borrowers % limits.fan_out > 0) | (state.entries < limits.outbox)[:, None]
        offers = jnp.where(can_send, state.kept, 0)
        expert, offer = offers.argmax(1).astype(jnp.int32), offers.max(1)
        surplus = jnp.where(offer > 0, state.load - level, 0)
        room = jnp.where(state.slots < limits.spare_slots, level - state.load, 0)

        is_pair = (place(-surplus)[:, None] == place(-room)) & (
            ranks[:, None] // size == ranks // size
        )
        # A rank that is nearly even waits, or it would take a slot that a busier one needs.
        is_due = surplus > jnp.repeat(surplus.reshape(-1, size).max(1), size) // 2
        rows = jnp.where(is_due & (surplus > 0), jnp.clip(_picked(is_pair, room), 0, offer), 0)

        is_lent = (jnp.arange(loads.shape[1]) == expert[:, None]) & (rows > 0)[:, None]
        end, lane = _picked(is_lent, state.kept), _picked(is_lent, state.borrowers) % limits.fan_out
        entry = jnp.where(lane == 0, state.entries, _picked(is_lent, state.entry))
        taken = _picked(is_pair.T, rows)
        after = _State(
            state.kept - is_lent * rows[:, None],
            state.borrowers + is_lent,
            jnp.where(is_lent, entry[:, None], state.entry),
            state.entries + ((rows > 0) & (lane == 0)),
            state.slots + (taken > 0),
            state.load - rows + taken,
        )
        borrower, slot = _picked(is_pair, ranks), _picked(is_pair, state.slots)
        return after, jnp.stack([expert, end - rows, end, borrower, slot, entry, lane, after.load])

    start = _State(loads, 0 * loads, 0 * loads, 0 * totals, 0 * totals, totals)
    *fields, after = lax.scan(one_pass, start, length=limits.passes)[1].swapaxes(0, 1)
    loans = Loans(*fields)
    crosses = loans.borrower // limits.node_size != ranks // limits.node_size
    sent = loans.exists * jnp.where(crosses, *limits.copy_rows[::-1])
    received = jnp.zeros_like(sent).at[jnp.arange(limits.passes)[:, None], loans.borrower].add(sent)
    copying = jnp.maximum(sent.cumsum(0), received.cumsum(0)).max(1)  # On the busiest link.
    copying += limits.start_rows
    return loans, jnp.append(totals.max(), after.max(1)), jnp.pad(copying, (1, 0))


def _picked(is_wanted: Array, values: Array) -> Array:
    """The one value that each row wants. Unlike a gather or a scatter, XLA fuses it."""
    return (is_wanted * values).sum(1, dtype=jnp.int32)
