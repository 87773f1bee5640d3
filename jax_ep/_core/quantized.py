"""The forms of a product's operands: plain or quantised, and in one array or two."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_ep._core.checks import as_array, check_wide_float
from jax_ep._core.formats import Format, as_format, cast
from jax_ep._core.no_gradient import refuse_gradient


class Joined(NamedTuple):
    """Weights whose last experts lie in an array of their own."""

    home: jax.Array
    borrowed: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.home) + len(self.borrowed), *self.home.shape[1:]


class Master(NamedTuple):
    """Float32 weights beside tokens in half precision.

    Only the rounded copy is ever read, sent or kept, and only the original has a gradient.
    """

    rounded: Any
    original: Any

    @classmethod
    def of(cls, weights: jax.Array, dtype: DTypeLike) -> "Master":
        return cls(lax.stop_gradient(weights).astype(dtype), weights)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rounded.shape


def in_one_array(x: jax.Array | Joined) -> jax.Array:
    return jnp.concatenate(x) if isinstance(x, Joined) else x


def _expert(x: jax.Array | Joined, index: jax.Array) -> jax.Array:
    if isinstance(x, Joined):
        beyond = index - len(x.home)
        return jnp.where(beyond < 0, _expert(x.home, index), _expert(x.borrowed, beyond))
    # On a CPU, XLA would widen all narrow floats to slice them, or copy their bits in advance.
    whole, index = lax.optimization_barrier((x, index))
    bits = whole.view(f"uint{8 * x.dtype.itemsize}")
    own = lax.dynamic_index_in_dim(bits, index, keepdims=False, allow_negative_indices=False)
    return own.view(x.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Expert weights as `values` and `scales`. Make it with `quantize` or `from_arrays`.

    It is a pytree whose arrays begin with the experts' axis, and it has no gradient.
    """

    values: jax.Array | Joined
    scales: jax.Array
    format: Format = jax.tree.static()
    dtype: DTypeLike = jax.tree.static(default=jnp.float32)  # Of the array that it stands for.
    transposed: bool = jax.tree.static(default=False)  # Its last two axes are stored swapped.

    @classmethod
    def from_arrays(cls, values: ArrayLike, scales: ArrayLike, format: str) -> "Quantized":
        """Takes a checkpoint's arrays [L, out, ...], and rounds nothing."""
        own = as_format("format", format)
        arrays: Any = [x if hasattr(x, "dtype") else jnp.asarray(x) for x in (values, scales)]
        if own.takes_scales(arrays[1].dtype):
            arrays[1] = cast(arrays[1], own.scales_dtype)
        return _checked("values", cls(arrays[0], arrays[1], own, transposed=True))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the array that it stands for, [L, in, out]."""
        *leading, height, packed = self.values.shape
        width = packed * self.format.per_byte
        return (*leading, width, height) if self.transposed else (*leading, height, width)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The weights [L, in, out] that it stands for."""
        return widen(frozen(self), dtype)


Rows = jax.Array | Quantized
Matrix = Rows | Joined | Master


def quantize(weights: ArrayLike, format: str) -> Quantized:
    """Rounds expert weights for serving. It works under `jit`, and has no gradient.

    Args:
        weights: [L, in, out].
        format: "fp8", "fp8_pow2", "fp8_channel", "mxfp4" or "int4".

    Returns:
        What `expert_mlp` and `grouped_gemm` take in place of the weights. `P("ep")` shards it.
    """
    own, array = as_format("format", format), jnp.asarray(weights)
    check_wide_float("weights", array, "If they are quantised, use `Quantized.from_arrays`.")
    if array.ndim < 3 or not array.size:
        raise ValueError(
            f"`weights` has shape {array.shape}, but must be [L, in, out] and not empty. For one "
            "matrix, pass `weights[None]`."
        )
    own.check_depth("weights", array.shape[-2])
    return _quantize(own, array)


@jax.jit
def _quantize(format: Format, weights: jax.Array) -> Quantized:
    return Quantized(*encode(format, weights.mT), format, transposed=True)


def encode(format: Format, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The values and scales of weights [..., out, in]."""
    return format.encode(refuse_gradient(weights, _no_gradient(format)))


def widen(x: Rows, dtype: DTypeLike, expert: jax.Array | None = None) -> jax.Array:
    """Dequantises all of it, or one expert. A plain array stays as it is."""
    if not isinstance(x, Quantized):
        return x
    if expert is None:
        stored = x.format.decode(in_one_array(x.values), x.scales, dtype)
    else:
        stored = x.format.decode(_expert(x.values, expert), _expert(x.scales, expert), dtype)
    return stored.mT if x.transposed else stored


def row_format(weights: Matrix | None) -> Format | None:
    return weights.format.rows if isinstance(weights, Quantized) else None


def encode_rows(rows: jax.Array, format: Format) -> Quantized:
    return Quantized(*format.encode(rows), format, rows.dtype)


def rows_for(weights: Matrix, rows: jax.Array) -> Rows:
    """The rows in the format that those weights multiply."""
    format = row_format(weights)
    return encode_rows(rows, format) if format else rows


def frozen(weights: Quantized) -> Quantized:
    """The same weights. Asking for their gradient is an error."""
    return refuse_gradient(weights, _no_gradient(weights.format))


def _no_gradient(format: Format) -> str:
    return (
        f"A gradient was asked for in {format.name} weights, but quantised values and scales have "
        "none. Train weights in bfloat16 or float32, or keep these out of the gradient with "
        "`lax.stop_gradient`."
    )


def as_quantized(name: str, given: Quantized) -> Quantized:
    """One device's weights, from what a user passed."""
    values, scales = (as_array(f"{name}.{x}", getattr(given, x)) for x in ("values", "scales"))
    return frozen(_checked(name, dataclasses.replace(given, values=values, scales=scales)))


def _checked(name: str, weights: Quantized) -> Quantized:
    """Refuses arrays that do not fit its format, or each other."""
    values, scales, format = in_one_array(weights.values), weights.scales, weights.format
    if not isinstance(format, Format):
        raise TypeError(f"`{name}` was made by hand. Use `Quantized.from_arrays` or `quantize`.")
    dtypes = jnp.dtype(format.values_dtype), jnp.dtype(format.scales_dtype)
    if (values.dtype, scales.dtype) != dtypes:
        raise TypeError(
            f"`{name}` has {values.dtype} values and {scales.dtype} scales, but {format} weights "
            f"have {dtypes[0]} values and {dtypes[1]} scales."
        )
    if len(values.shape) < 3:
        raise ValueError(f"`{name}` has values {values.shape}, which lack the axis of experts.")
    unpacked = *values.shape[:-1], values.shape[-1] * format.per_byte
    format.check_depth(name, unpacked[-1])
    if scales.shape != (wanted := format.shapes(unpacked)[1]):
        raise ValueError(
            f"`{name}` has values {values.shape} and scales {scales.shape}, but a scale for each "
            f"block of {format.block[0]} by {format.block[1] or unpacked[-1]} makes {wanted}. "
            "Transpose and shard the scales as the values."
        )
    return weights
