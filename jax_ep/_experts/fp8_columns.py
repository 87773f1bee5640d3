"""The weights' gradient in FP8. It sums over rows, so its operands are scaled down each column."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_ep._core import fp8
from jax_ep._core.checks import round_up
from jax_ep._core.constants import SCALE_BLOCK
from jax_ep._core.formats import GRADIENT_ROWS
from jax_ep._core.quantized import Joined, Rows, widen
from jax_ep._experts import loops, steps
from jax_ep._experts.kernels import Launch, vector_size
from jax_ep._experts.operation import Operation


class Columns(NamedTuple):
    """Rows in blocks of 128, counted from each group's first. A short block ends in zeros.

    Each block is stored transposed. The blocks after the last group may hold anything.
    """

    values: Array  # [blocks, width, 128]
    scales: Array  # [blocks, width]. They are powers of two, so bfloat16 holds them.

    def widen(self) -> Array:
        """[blocks * 128, width], exactly."""
        columns = self.values.astype(self.scales.dtype) * self.scales[..., None]
        return columns.mT.reshape(-1, columns.shape[1])


def by_blocks(sizes: Array, rows: Rows) -> dict[str, Any]:
    """The operands that every kernel which makes `Columns` takes."""
    blocks = loops.row_tiles(sizes, rows.shape[0], SCALE_BLOCK)
    return {"sizes": sizes, "blocks": blocks, "format": GRADIENT_ROWS}


def _round_columns(launch: Launch, result: Columns, sizes: Array, rows: Rows) -> Columns:
    launch = launch._replace(dtype=rows.dtype)
    return launch("round_columns", {"columns": result}, rows=rows, **by_blocks(sizes, rows))[0]


@functools.partial(Operation, _round_columns)
def round_columns(sizes: Array, rows: Rows) -> Columns:
    _, first, end = by_blocks(sizes, rows)["blocks"]
    members = first[:, None] + jnp.arange(SCALE_BLOCK)
    blocks = widen(rows, jnp.float32).at[members].get(mode="clip")
    columns = jnp.where((members < end[:, None])[..., None], blocks, 0).mT
    values, scales = GRADIENT_ROWS.encode(columns.reshape(-1, SCALE_BLOCK))
    narrow = fp8.kept_narrow(values).reshape(columns.shape)
    return Columns(narrow, scales.reshape(columns.shape[:2]).astype(jnp.bfloat16))


Part = tuple[Array, Columns, Columns]  # The group sizes, the rows and their cotangent.


def _weight_gradient(launch: Launch, result: Any, like: Any, *parts: Part) -> Any:
    sizes, left, right = zip(*parts, strict=True)
    if any(size % vector_size(jnp.bfloat16) for size in like.shape[1:]):
        launch = launch._replace(obstacle=f"The sizes in {like.shape[1:]} are no multiples of 8.")
    lengths = [len(each.values) * SCALE_BLOCK for each in left]
    bounds = steps.over_parts(list(map(_in_blocks, sizes)), lengths, SCALE_BLOCK)
    return launch("multiply_outer_fp8", {"result": result}, left=left, right=right, **bounds)[0]


@functools.partial(Operation, _weight_gradient)
def weight_gradient(like: Array | Joined, *parts: Part) -> Any:
    """It has the form and the dtype of `like`, which is not read."""
    is_narrow = jax.tree.leaves(like)[0].dtype == jnp.bfloat16
    unread = like if is_narrow else jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), like)
    products = (
        (steps.Product(_in_blocks(sizes), left.widen(), unread, None), right.widen())
        for sizes, left, right in parts
    )
    return jax.tree.map(lambda x, y: x.astype(y.dtype), steps.weight_gradient(*products)[0], like)


def _in_blocks(sizes: Array) -> Array:
    return round_up(sizes.clip(0), SCALE_BLOCK)
