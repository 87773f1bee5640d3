"""The grouped products where no kernel runs: loops of XLA's own GEMMs, one for each tile of rows.

The number of tiles is fixed, or the host would read the loop's predicate after every GEMM. A tile
is half a mean group high, so with large groups the loops do 1.5 times the work of one GEMM.
Quantised weights are the exception, since dequantising an expert costs more than that read.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._core.checks import round_up
from jax_ep._core.jax_compat import vary_together
from jax_ep._core.quantized import Quantized, rows_for, widen

_LEAST_HEIGHT = 128


class _Tile(NamedTuple):
    group: jax.Array  # After the last group, the number of groups.
    start: jax.Array
    is_own: jax.Array  # [height, 1]: the rows that it computes.

    def read(self, rows: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(rows, self.start, len(self.is_own))

    def multiply(self, rows: jax.Array, matrix: jax.Array, result: jax.Array) -> jax.Array:
        product = _dot(self.read(rows), matrix).astype(rows.dtype)
        merged = jnp.where(self.is_own, product, self.read(result))
        return lax.dynamic_update_slice_in_dim(result, merged, self.start, 0)


def multiply(
    sizes: jax.Array, rows: jax.Array, weights: jax.Array, *, transposed: bool
) -> jax.Array:
    """[M, K] times [L, K, N], or if `transposed` [L, N, K], gives [M, N]."""

    def step(result: jax.Array, tile: _Tile) -> Any:
        own = lax.dynamic_index_in_dim(weights, tile.group, keepdims=False)
        return tile.multiply(rows, own.T if transposed else own, result), None

    shape = len(rows), weights.shape[1 if transposed else 2]
    return _loop(step, _zeros(shape, rows.dtype, rows), _tiles(sizes, len(rows)))


def multiply_quantized(
    sizes: jax.Array, rows: jax.Array, weights: Quantized, *, transposed: bool, rounds: bool
) -> jax.Array:
    """The same, with each expert that has rows dequantised in turn. `rounds` quantises the rows.

    All tiles have one height, so that a row's bits do not depend on the batch.
    """
    rows = widen(rows_for(weights, rows), rows.dtype) if rounds else rows
    bounds, height = group_bounds(sizes, len(rows)), _LEAST_HEIGHT
    counts = (jnp.diff(bounds[:-1]) + height - 1) // height
    (busy,) = jnp.nonzero(counts, size=len(sizes))
    padded = jnp.pad(rows, [(0, max(height - len(rows), 0)), (0, 0)])

    def one_group(index: jax.Array, result: jax.Array) -> jax.Array:
        own = widen(weights, rows.dtype, group := busy[index]).T  # As it is stored.

        def step(number: jax.Array, result: jax.Array) -> jax.Array:
            start = jnp.minimum(bounds[group] + number * height, len(padded) - height)
            row = start + jnp.arange(height)[:, None]
            tile = _Tile(group, start, (bounds[group] <= row) & (row < bounds[group + 1]))
            return tile.multiply(padded, own if transposed else own.T, result)

        return lax.fori_loop(0, counts[group], step, result)

    zeros = _zeros((len(padded), weights.shape[1 if transposed else 2]), rows.dtype, rows)
    with jax.named_scope("jax_ep_gemm_loops"):
        return lax.fori_loop(0, jnp.count_nonzero(counts), one_group, zeros)[: len(rows)]


def multiply_outer(sizes: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    """`left.T @ right` over the rows of each group: [M, K] and [M, N] give [L, K, N]."""

    def step(state: Any, tile: _Tile) -> Any:
        result, total, group = state
        ours, theirs = (jnp.where(tile.is_own, tile.read(x), 0) for x in (left, right))
        total = jnp.where(tile.group == group, total, 0) + _dot(ours.T, theirs)
        result = result.at[tile.group].set(total.astype(result.dtype), mode="drop")
        return (result, total, tile.group), None

    shape, tiles = (left.shape[1], right.shape[1]), _tiles(sizes, len(left))
    result, total = _zeros((len(sizes), *shape), left.dtype, left), _zeros(shape, jnp.float32, left)
    return _loop(step, (result, total, tiles.group[0]), tiles)[0]


def _loop(step: Any, state: Any, tiles: _Tile) -> Any:
    with jax.named_scope("jax_ep_gemm_loops"):
        return lax.scan(step, state, tiles)[0]


def _tiles(sizes: jax.Array, length: int) -> _Tile:
    """All tiles, along a first axis. One that would pass the last row starts earlier."""
    height = min(round_up(-(-length // (2 * len(sizes))), _LEAST_HEIGHT), length)
    group, first, end = row_tiles(sizes, length, height)[..., None]
    start = jnp.minimum(first, length - height)
    row = start + jnp.arange(height)
    is_own = (group < len(sizes)) & (first <= row) & (row < end)
    return _Tile(group[:, 0], start[:, 0], is_own[..., None])


def row_tiles(sizes: jax.Array, length: int, height: int) -> jax.Array:
    """[3, tiles]: each tile's group, first row and group's end. The tail is one more group."""
    # Fused into the next sum, the scan would be computed again for each of its terms.
    bounds = lax.optimization_barrier(group_bounds(sizes, length))
    counts = (jnp.diff(bounds) + height - 1) // height
    after = jnp.cumsum(counts, dtype=jnp.int32)
    tile = jnp.arange(-(-length // height) + len(sizes), dtype=jnp.int32)
    group = (tile[:, None] >= after[:-1]).sum(1, dtype=jnp.int32)
    first = bounds[group] + (tile - (after - counts)[group]) * height
    return jnp.stack([group, first, bounds[group + 1]])


def group_bounds(sizes: jax.Array, length: int) -> jax.Array:
    """Where each group begins, and then the tail, and `length`."""
    ends = lax.associative_scan(lambda a, b: jnp.minimum(a + b, length), sizes.clip(0, length))
    return jnp.pad(ends, 1, constant_values=(0, length))


def _dot(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32)


def _zeros(shape: tuple[int, ...], dtype: Any, varying_as: jax.Array) -> jax.Array:
    return vary_together([jnp.zeros(shape, dtype), varying_as], ())[0]
