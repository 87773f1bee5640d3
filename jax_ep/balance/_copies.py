"""Copies slots within and between ranks.

Those that travel do so in rounds, in each of which a rank sends at most one slot and receives at
most one. Every rank works out the same rounds from the placements.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._core.jax_compat import vary_together
from jax_ep._core.ordinals import number_alike
from jax_ep._ops.group import Group
from jax_ep.balance._transport import choose_transport

Arrays = list[jax.Array]
_LOCAL, _PENDING = -1, -2  # In place of a round's number.


def copy_slots(
    sources: jax.Array, targets: jax.Array, *arrays: jax.Array, group: Group, slots: int, adds: bool
) -> Arrays:
    """Copies slot `sources[r, i]` of the arrays to slot `targets[r, i]` of the results.

    Args:
        sources: Slots numbered over all ranks. A copy within rank `r` is in row `r`.
        targets: The same, for results of `slots` slots on each rank.
        arrays: This rank's slots.
        group: The ranks that take part.
        slots: See `targets`.
        adds: Whether a result is the sum of its copies. If not, `targets` lists all slots in order,
            a source of -1 gives zeros, and one past the last slot gives NaN.
    """
    ranks, me = group.num_ranks, lax.axis_index(group._config.axis_name)
    (senders, reads), (receivers, writes) = divmod(sources, len(arrays[0])), divmod(targets, slots)
    is_copy = (jnp.minimum(senders, receivers) >= 0) & (jnp.maximum(senders, receivers) < ranks)
    is_local, sent = is_copy & (senders == receivers), list(map(_to_bits, arrays))
    transport = choose_transport(group, sent)
    round_of = _schedule(senders, receivers, reads, is_copy & ~is_local, transport.fan_out)

    def begin(x: jax.Array, bits: jax.Array) -> jax.Array:
        if adds:
            dtype = x.dtype if x.dtype.itemsize > 4 else jnp.float32
            zeros = vary_together([jnp.zeros((slots, *x.shape[1:]), dtype), x], ())[0]
            at = jnp.where(is_local, writes, slots)[me]
            return zeros.at[at].add(x[reads[me]].astype(dtype), mode="drop")
        each = (slice(None), *[None] * (x.ndim - 1))
        nan = _to_bits(jnp.full(2, _nan_of(x.dtype), x.dtype))[0]  # Two nibbles fill a byte.
        zero_or_nan = jnp.where(sources[me] >= 0, nan, jnp.zeros_like(nan))
        return jnp.where(is_local[me][each], bits[reads[me]], zero_or_nan[each])

    def one_round(number: jax.Array, results: Arrays) -> Arrays:
        now = round_of == number
        sender_of = jnp.full(ranks, -1).at[receivers].max(jnp.where(now, senders, -1), mode="drop")
        read = jnp.where(now & (senders == me), reads, 0).max()
        write = jnp.where(now & (receivers == me), writes, 0).max()

        def deliver(y: jax.Array, x: jax.Array, bits: jax.Array) -> jax.Array:
            arrived = transport.send(bits[read], sender_of)
            value = y[write] + _from_bits(arrived, x.dtype).astype(y.dtype) if adds else arrived
            value = jnp.where(sender_of[me] >= 0, value, y[write])
            return lax.dynamic_update_index_in_dim(y, value, write, 0)

        return list(map(deliver, results, arrays, sent))

    results = lax.fori_loop(0, round_of.max() + 1, one_round, list(map(begin, arrays, sent)))
    finish = jnp.astype if adds else _from_bits
    return [finish(y, x.dtype) for y, x in zip(results, arrays, strict=True)]


def _schedule(
    senders: jax.Array, receivers: jax.Array, reads: jax.Array, travels: jax.Array, fan_out: int
) -> jax.Array:
    """The round of each copy. Up to `fan_out` copies of one slot may share a round.

    A round is filled until each waiting copy has a busy rank. So there are fewer rounds than the
    most copies that leave a rank and the most that reach one, together.
    """

    def least(values: jax.Array, among: jax.Array, ranks: jax.Array) -> jax.Array:
        """For each copy, the least of the values `among` those of its rank."""
        none = jnp.iinfo(jnp.int32).max
        by_rank = jnp.full(len(ranks), none, jnp.int32).at[ranks]
        return by_rank.min(jnp.where(among, values, none), mode="drop")[ranks]

    def place(among: jax.Array, ranks: jax.Array) -> jax.Array:
        return number_alike(jnp.where(among, ranks, -1), len(ranks))[0]

    def fill(state: Any) -> Any:
        round_of, number = state
        now, can_go = round_of == number, round_of == _PENDING
        for ranks in (senders, receivers):
            can_go &= least(round_of, now, ranks) != number
        asked = can_go & (place(can_go, receivers) == 0)
        offered = asked & (reads == least(reads, asked, senders))
        goes = offered & (place(offered, senders) < fan_out)
        return jnp.where(goes, number, round_of), number + ~goes.any()

    start = vary_together(
        [jnp.where(travels, _PENDING, _LOCAL).astype(jnp.int32), jnp.int32(0)], ()
    )
    return lax.while_loop(lambda state: (state[0] == _PENDING).any(), fill, tuple(start))[0]


def _nan_of(dtype: Any) -> Any:
    """What `jnp.take` gives out of bounds."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min or jnp.iinfo(dtype).max
    return True if dtype == jnp.bool else jnp.nan


def _to_bits(x: jax.Array) -> jax.Array:
    """XLA may widen a narrow float that it only copies, which changes a NaN.

    On GPUs it also gives wrong nibbles in arrays of an odd size, so those travel as bytes.
    """
    bits = jax.dtypes.itemsize_bits(x.dtype)
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}"))
    return x.astype(jnp.int8) if bits < 8 else x


def _from_bits(x: jax.Array, dtype: Any) -> jax.Array:
    if not jnp.issubdtype(dtype, jnp.floating):
        return x.astype(dtype)
    return lax.bitcast_convert_type(x.astype(f"uint{jax.dtypes.itemsize_bits(dtype)}"), dtype)
