"""Sends rows between chosen pairs of ranks. The pairs are data, so two programs serve them all."""

import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ep._ops import api
from jax_ep._ops.group import Group

AXIS = "ep"
Pair = tuple[int, int]  # From, to.
_WORD_BYTES = 4
_TRIALS = 2


@dataclasses.dataclass(frozen=True)
class Load:
    """What one rank sends another in a call."""

    mode: Any
    tokens: int
    words: int  # In a row.
    chain: int  # Calls that are timed together.

    @property
    def bytes(self) -> int:
        return self.tokens * self.words * _WORD_BYTES

    def group(self, mesh: Mesh, timeout: float) -> Group:
        """Expert `r` lives on rank `r`."""
        return Group(
            mesh,
            AXIS,
            num_experts=mesh.size,
            top_k=1,
            hidden=self.words,
            max_tokens=self.tokens,
            dtype=jnp.float32,
            backend="cuda" if mesh.devices.flat[0].platform == "gpu" else "xla",
            mode=self.mode,
            timeout=timeout,
        )


class Outcome(NamedTuple):
    """As the ranks of this process saw it."""

    damaged: list[Pair]
    seconds: float | None  # For one dispatch, if any of them received.


class Probe:
    """Every process calls it with the same pairs, in which no rank sends or receives twice."""

    def __init__(self, mesh: Mesh, group: Group, load: Load) -> None:
        self._mesh, self._group, self._load = mesh, group, load
        self._check, self._chain = self._on_ranks(self._round_trip), self._on_ranks(self._repeat)
        self._seeds = itertools.count()

    def __call__(self, pairs: list[Pair]) -> Outcome:
        orders = np.full((self._mesh.size, 3), -1, np.int32)  # Its target, its source, a seed.
        sources, targets = np.transpose(pairs)
        orders[sources, 0], orders[targets, 1], orders[:, 2] = targets, sources, next(self._seeds)
        sharding = NamedSharding(self._mesh, P(AXIS))
        on_ranks = jax.make_array_from_callback(orders.shape, sharding, lambda index: orders[index])
        wrong, x, plan = jax.block_until_ready(self._check(on_ranks))
        seconds = min(self._time(x, plan) for _ in range(_TRIALS))

        damaged, received = [], False
        for shard in wrong.addressable_shards:
            rank = shard.index[0].start or 0
            target, source, _ = orders[rank].tolist()
            for peer, words in zip((target, source), np.asarray(shard.data)[0], strict=True):
                if peer >= 0 and words:
                    damaged.append((peer, rank))
            received |= source >= 0
        return Outcome(damaged, seconds if received else None)

    def _time(self, x: jax.Array, plan: Any) -> float:
        start = time.perf_counter()
        jax.block_until_ready(self._chain(x, plan))
        return (time.perf_counter() - start) / self._load.chain

    def _round_trip(self, orders: jax.Array) -> Any:
        """Counts the wrong words from this rank's target, and from its source."""
        target, source, seed = orders
        me, tokens = lax.axis_index(AXIS), self._load.tokens
        plan = api.plan(jnp.full((tokens, 1), target), self._group, capacity=tokens)
        x = self._pattern(me, target, 2 * seed)
        rows = api.dispatch(x, plan, zero_tail=False)
        # The answer is not an echo, so that damage is blamed on one direction.
        answer = api.combine(self._pattern(me, source, 2 * seed + 1), plan)
        wrong = [
            (answer != self._pattern(target, me, 2 * seed + 1)).sum(),
            (rows != self._pattern(source, me, 2 * seed)).sum(),
        ]
        return jnp.stack(wrong), x, plan

    def _repeat(self, x: jax.Array, plan: Any) -> jax.Array:
        for _ in range(self._load.chain):  # Each needs the last, so none hides another's trip.
            x = api.dispatch(x, plan, zero_tail=False)
        return x

    def _pattern(self, source: jax.Array, target: jax.Array, seed: jax.Array) -> jax.Array:
        """Each word is a checksum of its sender, receiver, call and position."""
        shape = self._load.tokens, self._load.words
        bits = jnp.arange(shape[0] * shape[1], dtype=jnp.uint32).reshape(shape)
        for part in (source, target, seed):
            bits = (bits + part.astype(jnp.uint32) + 1) * np.uint32(0x9E3779B1)
            bits ^= bits >> 15
        # A normal, finite float, which a sum with zeros keeps exactly.
        return lax.bitcast_convert_type(bits & np.uint32(0xBFFFFFFF) | 1 << 23, jnp.float32)

    def _on_ranks(self, function: Callable[..., Any]) -> Any:
        def on_rank(*arguments: Any) -> Any:
            results = function(*jax.tree.map(lambda x: x[0], arguments))
            return jax.tree.map(lambda x: x[None], results)

        return jax.jit(jax.shard_map(on_rank, mesh=self._mesh, in_specs=P(AXIS), out_specs=P(AXIS)))
