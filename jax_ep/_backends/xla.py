"""The operations as plain JAX collectives, for any device.

Shapes are static, so every token goes to every rank, once, and each rank picks its rows.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._backends import Routes, scaling
from jax_ep._core import fp8
from jax_ep._core.checks import round_up
from jax_ep._core.collectives import all_gather, all_to_all
from jax_ep._core.config import Config, Sizes
from jax_ep._core.ordinals import number_alike, sums_before


class _Routes(NamedTuple):
    """-1 stands for "none" throughout."""

    holder: jax.Array  # [T, K]: the rank that has a row for each of this rank's assignments.
    row: jax.Array  # [R, T, K]: the row here of each assignment of the group.
    origin: jax.Array  # [rows]: each row's assignment, as an index into flat [R, T, K].


@dataclasses.dataclass(frozen=True)
class XlaBackend:
    config: Config

    def route_shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        own = (sizes.num_tokens, self.config.top_k)
        return [own, (self.config.num_ranks, *own), (sizes.num_rows,)]

    def plan(self, sizes: Sizes, expert_ids: jax.Array) -> Sequence[jax.Array]:
        ranks, local = self.config.num_ranks, self.config.num_local_experts
        experts = jnp.where((expert_ids >= 0) & (expert_ids < ranks * local), expert_ids, -1)
        ordinals, histogram = number_alike(experts, ranks * local)

        offers = self._exchange(histogram.reshape(ranks, local))  # [source, local expert]
        demand = offers.sum(0, dtype=jnp.int32)
        counts = jnp.minimum(demand, _row_limit(demand, sizes))
        group_sizes = round_up(counts, sizes.alignment)
        room = jnp.full_like(counts, sizes.capacity) if sizes.batched else group_sizes
        starts = sums_before(offers)
        quotas = jnp.stack([sums_before(room) + starts, counts - starts], axis=-1)

        quota = _pick(self._exchange(quotas).reshape(-1, 2), experts)
        first_row, kept = quota[..., 0], quota[..., 1]
        holder = jnp.where(ordinals < kept, experts // local, -1)
        peers = jnp.arange(ranks, dtype=jnp.int32)[:, None, None]
        row = self._exchange(jnp.where(holder == peers, first_row + ordinals, -1))
        at_rows = jnp.full(sizes.num_rows, -1, jnp.int32).at[row.ravel()]
        numbers = jnp.arange(row.size, dtype=jnp.int32)
        origin = at_rows.set(numbers, mode="drop", wrap_negative_indices=False)
        return demand, counts, group_sizes, holder, row, origin

    def dispatch(
        self, sizes: Sizes, routes: Routes, arrays: Sequence[jax.Array], zero_tail: bool
    ) -> Sequence[jax.Array]:
        token = _Routes(*routes).origin // self.config.top_k
        return [_as_bits(lambda bits: _pick(self._gather(bits), token), x) for x in arrays]

    def dispatch_scaled(
        self, sizes: Sizes, routes: Routes, x: jax.Array, weights: jax.Array, *rows: jax.Array
    ) -> Sequence[jax.Array]:
        return scaling.scale_and_dot(self.dispatch(sizes, routes, [x], True)[0], weights, *rows)

    def dispatch_fp8(
        self, sizes: Sizes, routes: Routes, x: jax.Array, zero_tail: bool, power_of_two: bool
    ) -> Sequence[jax.Array]:
        values, scales = self.dispatch(sizes, routes, fp8.quantize(x, power_of_two), zero_tail)
        return values, jnp.where(_Routes(*routes).origin[:, None] >= 0, scales, 1)

    def combine(
        self,
        sizes: Sizes,
        routes: Routes,
        rows: jax.Array,
        weights: jax.Array | None,
        by_token: jax.Array | None = None,
    ) -> jax.Array:
        """Sums in the order of csrc/protocol/sum_order.h."""
        holder, row, _ = routes
        flat = rows.reshape(sizes.num_rows, -1)

        def term(row: jax.Array) -> jax.Array:
            values = _pick(flat, row).astype(jnp.float32)
            return values if weights is None else _pick(weights, row)[..., None] * values

        partials = _add_in_order(term(row[..., k]) for k in range(self.config.top_k))
        arrived = _as_bits(self._exchange, partials.astype(rows.dtype))  # [rank, token, column]
        terms = arrived[jnp.maximum(holder, 0), jnp.arange(sizes.num_tokens)[:, None]]
        sums = _first_of_each(holder, terms.astype(jnp.float32))
        if (node_size := self.config.ranks_per_node) and node_size < self.config.num_ranks:
            node = holder // node_size
            by_node = _add_in_order(
                jnp.where((node == node[:, k, None])[..., None], sums[:, k, None], 0)
                for k in range(self.config.top_k)
            )
            sums = _first_of_each(node, _rounded(by_node, rows.dtype))
        total = _add_in_order(sums[:, k] for k in range(self.config.top_k))
        return total.astype(rows.dtype).reshape(sizes.num_tokens, *rows.shape[1:])

    def dispatch_weights(self, sizes: Sizes, routes: Routes, weights: jax.Array) -> jax.Array:
        return _pick(self._gather(weights).ravel(), _Routes(*routes).origin)

    def collect_weights(self, sizes: Sizes, routes: Routes, values: jax.Array) -> jax.Array:
        holder, row, _ = routes
        returned = self._exchange(_pick(values, row))
        chosen = jnp.take_along_axis(returned, jnp.maximum(holder, 0)[None], axis=0)[0]
        return jnp.where(holder >= 0, chosen, 0)

    def copy_experts(
        self, sizes: Sizes, steps: jax.Array, source: jax.Array, target: jax.Array, adds: bool
    ) -> jax.Array:
        """Every rank gets every step's experts, which takes much memory."""
        sent = _as_bits(self._gather, source[steps[:, 2]][None])  # [rank, step, column]

        def receive(number: jax.Array, target: jax.Array) -> jax.Array:
            direction, peer, expert = steps[number]
            return received(target, expert, sent[peer, number], direction < 0, adds)

        return lax.fori_loop(0, len(steps), receive, target)

    def _gather(self, x: jax.Array) -> jax.Array:
        return all_gather(x, self.config.axis_name)

    def _exchange(self, x: jax.Array) -> jax.Array:
        return all_to_all(x, self.config.axis_name)


def received(target: Any, expert: Any, arrived: Any, receives: Any, adds: bool) -> jax.Array:
    """`target` after a step of `copy_experts`."""
    held = target[expert]
    return target.at[expert].set(jnp.where(receives, held + arrived if adds else arrived, held))


def _pick(x: jax.Array, indices: jax.Array) -> jax.Array:
    """`x[indices]`, with zeros for -1. It selects, so a NaN that is not picked cannot leak."""
    picked = x.at[jnp.maximum(indices, 0)].get(mode="promise_in_bounds")
    wanted = jnp.expand_dims(indices >= 0, range(indices.ndim, picked.ndim))
    return jnp.where(wanted, picked, jnp.zeros((), x.dtype))


def _as_bits(move: Any, x: jax.Array) -> jax.Array:
    """Moves floats as integers. XLA may widen a narrow float on the way, which changes a NaN."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return move(x)
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(move(bits), x.dtype)


def _first_of_each(keys: jax.Array, values: jax.Array) -> jax.Array:
    """Keeps `values[t, k]` where `keys[t, k]` is new to token t and not -1. The rest are zeros."""
    is_repeat = jnp.tril(keys[:, :, None] == keys[:, None, :], -1).any(-1)
    return jnp.where(((keys >= 0) & ~is_repeat)[..., None], values, 0)


def _rounded(x: jax.Array, dtype: Any) -> jax.Array:
    """Rounds `x` to `dtype` and back, behind a barrier, since XLA may drop plain conversions."""
    return _as_bits(lax.optimization_barrier, x.astype(dtype)).astype(x.dtype)


def _add_in_order(terms: Any) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _row_limit(demand: jax.Array, sizes: Sizes) -> jax.Array | int:
    """The most rows that any expert keeps."""
    if sizes.batched:
        return sizes.capacity // sizes.alignment * sizes.alignment

    def try_bit(limit: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        rows = round_up(jnp.minimum(demand, limit + bit), sizes.alignment).sum()
        return jnp.where(rows <= sizes.capacity, limit + bit, limit), None

    bits = jnp.array([1 << i for i in reversed(range(sizes.capacity.bit_length()))], jnp.int32)
    return lax.scan(try_bit, demand[0] * 0, bits)[0]  # The start has to vary as `demand` does.
