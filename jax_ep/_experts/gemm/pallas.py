"""The grouped products as Pallas kernels, which read only the rows in groups."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jax_ep._experts.gemm.tiles import dot, group_bounds, row_tiles

_STAGES = 3  # With these tiles, 96 KiB of shared memory, which every GPU since Ampere has.


def multiply(
    rows: jax.Array,
    kernels: jax.Array,
    sizes: jax.Array,
    *,
    transposed: bool = False,
    interpret: bool = False,
) -> jax.Array:
    """Each row times its group's kernel: [G, K, N], or [G, N, K] if `transposed`."""
    (length, depth), width = rows.shape, kernels.shape[1 if transposed else 2]
    tile_m, tile_n, tile_k = _tile_sizes(length, width, depth, rows.dtype)
    across, tiles = pl.cdiv(width, tile_n), row_tiles(sizes, length, tile_m)

    def kernel(tiles: Any, rows: Any, kernels: Any, result: Any) -> None:
        tile, column = _div_mod(pl.program_id(0), across)
        group = tiles[0, tile]
        m = _Span(tiles[1, tile], tile_m, tiles[2, tile])
        n = _Span(column * tile_n, tile_n, width)

        def step(i: jax.Array, total: jax.Array) -> jax.Array:
            k = _Span(i * tile_k, tile_k, depth)
            right = _load(kernels, n, k, group).T if transposed else _load(kernels, k, n, group)
            return total + dot(_load(rows, m, k), right)

        steps = (group < len(sizes)).astype(jnp.int32) * pl.cdiv(depth, tile_k)
        _store(result, _sum(step, steps, m, n), m, n)

    result = _result_like(rows, (length, width))
    return _launch(kernel, tiles.shape[1] * across, result, interpret)(tiles, rows, kernels)


def sum_outer_products(
    left: jax.Array, right: jax.Array, sizes: jax.Array, *, interpret: bool = False
) -> jax.Array:
    """From [M, K] and [M, N] to [G, K, N]: `left.T @ right` over the rows of each group."""
    (length, depth), width = left.shape, right.shape[1]
    tile_k, tile_n, tile_m = _tile_sizes(depth, width, length, left.dtype)
    down, across = pl.cdiv(depth, tile_k), pl.cdiv(width, tile_n)

    def kernel(bounds: Any, left: Any, right: Any, result: Any) -> None:
        group, tile = _div_mod(pl.program_id(0), down * across)
        row, column = _div_mod(tile, across)
        k, n = _Span(row * tile_k, tile_k, depth), _Span(column * tile_n, tile_n, width)
        start, end = bounds[group], bounds[group + 1]

        def step(i: jax.Array, total: jax.Array) -> jax.Array:
            m = _Span(start + i * tile_m, tile_m, end)
            return total + dot(_load(left, m, k).T, _load(right, m, n))

        steps, _ = _div_mod(end - start + tile_m - 1, tile_m)
        _store(result, _sum(step, steps, k, n), k, n, group)

    result = _result_like(left, (len(sizes), depth, width))
    launch = _launch(kernel, len(sizes) * down * across, result, interpret)
    return launch(group_bounds(sizes, length), left, right)


def _tile_sizes(height: int, width: int, depth: int, dtype: Any) -> list[int]:
    largest = (128, 128, 64) if dtype.itemsize == 2 else (64, 64, 32)
    wanted = (max(pl.next_power_of_2(size), 16) for size in (height, width, depth))
    return list(map(min, wanted, largest))


def _result_like(x: jax.Array, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, x.dtype, manual_axis_type=jax.typeof(x).manual_axis_type)


def _launch(kernel: Any, blocks: int, result: Any, interpret: bool) -> Any:
    options = triton.CompilerParams(num_warps=4, num_stages=_STAGES)
    return pl.pallas_call(
        kernel, result, grid=(blocks,), compiler_params=options, interpret=interpret
    )


class _Span(NamedTuple):
    """A tile's extent along one axis. What lies at or after `end` is masked."""

    start: jax.Array
    size: int
    end: jax.Array | int

    def is_inside(self) -> jax.Array:
        return self.start + jnp.arange(self.size, dtype=jnp.int32) < self.end


def _window(array: Any, down: _Span, across: _Span, *leading: jax.Array) -> tuple[Any, jax.Array]:
    view = array.at[*leading, pl.ds(down.start, down.size), pl.ds(across.start, across.size)]
    return view, down.is_inside()[:, None] & across.is_inside()[None, :]


def _load(array: Any, *where: Any) -> jax.Array:
    view, mask = _window(array, *where)
    return triton.load(view, mask=mask, other=0)


def _store(array: Any, tile: jax.Array, *where: Any) -> None:
    view, mask = _window(array, *where)
    triton.store(view, tile.astype(array.dtype), mask=mask)


def _sum(step: Any, steps: jax.Array, down: _Span, across: _Span) -> jax.Array:
    zeros = jnp.zeros((down.size, across.size), jnp.float32)
    return lax.fori_loop(jnp.int32(0), steps, step, zeros)


def _div_mod(value: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(value, jnp.int32(divisor)), lax.rem(value, jnp.int32(divisor))
