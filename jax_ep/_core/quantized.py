"""The forms of a product's operands: plain or quantised, and in one array or two."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_ep._core import fp8


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Format:
    name: str  # As in the names of its kernels.
    encode: Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # To values and scales.
    decode: Callable[[jax.Array, jax.Array, DTypeLike], jax.Array]
    rows: "Format | None" = None  # For weights, the format of the rows that they multiply.


FP8_ROWS = Format("fp8", fp8.quantize, fp8.dequantize)
FP8_WEIGHTS = Format("fp8", fp8.quantize_weights, fp8.dequantize_weights, FP8_ROWS)


class Joined(NamedTuple):
    """Weights whose last experts lie in an array of their own."""

    home: jax.Array
    borrowed: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.home) + len(self.borrowed), *self.home.shape[1:]


def in_one_array(x: jax.Array | Joined) -> jax.Array:
    return jnp.concatenate(x) if isinstance(x, Joined) else x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    values: jax.Array | Joined
    scales: jax.Array
    format: Format = jax.tree.static(repr=False)
    dtype: DTypeLike = jax.tree.static(default=jnp.float32)  # Of the array that it stands for.
    transposed: bool = jax.tree.static(default=False)  # Its last two axes are stored swapped.

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, height, width = self.values.shape
        return (*leading, width, height) if self.transposed else self.values.shape

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        stored = self.format.decode(in_one_array(self.values), self.scales, dtype)
        return stored.mT if self.transposed else stored


Rows = jax.Array | Quantized
Matrix = Rows | Joined


def row_format(weights: Matrix) -> Format | None:
    return weights.format.rows if isinstance(weights, Quantized) else None
