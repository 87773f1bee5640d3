"""Checks dispatch and combine at the benchmark's own size, before any time is believed."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ep._core.fp8 import dequantize
from jax_ep._ops import api
from jax_ep._tools.bench.ways import Way
from jax_ep._tools.bench.workload import DTYPE, Workload


def count_wrong_values(work: Workload, way: Way, *, fp8: bool = False) -> int:
    """On this process's ranks. The data are -1, 0 and 1, so every sum is exact."""
    case, ids = work.case, work.routings[0]
    tokens = np.arange(work.ranks * case.tokens, dtype=np.int32).reshape(work.ranks, -1)
    order = np.argsort(ids, axis=None, kind="stable").astype(np.int32)
    sources = np.full((work.ranks, work.capacity), -1, np.int32)
    for rank in range(work.ranks):
        own = order[work.holders[0].ravel()[order] == rank]
        sources[rank, : len(own)] = own // case.top_k
    weights = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), ids.shape)

    def pattern(numbers: jax.Array) -> jax.Array:
        mixed = numbers.astype(jnp.uint32)[:, None] * 40503 + jnp.arange(
            case.hidden, dtype=jnp.uint32
        )
        return ((mixed * mixed >> 11) % 3).astype(DTYPE) - 1

    def count(
        ids: jax.Array, weights: jax.Array, tokens: jax.Array, sources: jax.Array
    ) -> jax.Array:
        plan = way.plan(ids)
        rows = way.dispatch(pattern(tokens), plan)
        if fp8:  # It holds -1, 0 and 1 exactly.
            rows = dequantize(*api.dispatch_fp8(pattern(tokens), plan), DTYPE)
        wrong_rows = (rows != pattern(sources)) & (sources >= 0)[:, None]
        wanted = pattern(tokens) * weights.sum(1, keepdims=True).astype(DTYPE)
        wrong_sums = way.combine(rows, plan, weights) != wanted
        return (wrong_rows.sum() + wrong_sums.sum())[None]

    wrong = work.on_ranks(count)(*map(work.put, (ids, weights, tokens, sources)))
    return sum(int(shard.data[0]) for shard in wrong.addressable_shards)
