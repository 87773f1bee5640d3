"""Scaled FP8 in plain JAX. For rows, csrc/device/fp8.cuh computes the same bits."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._core.constants import SCALE_BLOCK

DTYPE = jnp.float8_e4m3fn
LARGEST, SMALLEST_AMAX = 448.0, 1e-4
SMALLEST_GRADIENT_AMAX = 1e-28  # Its scale times the smallest of a weight is still a normal float.


def num_blocks(width: int) -> int:
    return -(-width // SCALE_BLOCK)


def scale_bytes(width: int) -> int:
    return 4 * num_blocks(width)


def pad_to_blocks(x: jax.Array) -> jax.Array:
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % SCALE_BLOCK)])


def quantize(
    x: jax.Array, power_of_two: bool = False, smallest_amax: float = SMALLEST_AMAX
) -> tuple[jax.Array, jax.Array]:
    blocks = pad_to_blocks(x).astype(jnp.float32).reshape(len(x), -1, SCALE_BLOCK)
    scales = scales_for(blocks, power_of_two, smallest_amax)
    values = _divide(blocks, scales[..., None]).astype(DTYPE)
    return values.reshape(len(x), -1)[:, : x.shape[1]], scales


def scales_for(blocks: jax.Array, power_of_two: bool, smallest_amax: float) -> jax.Array:
    """One for each run of float32 values along the last axis."""
    amax = _largest_bits(blocks)
    amax = jnp.maximum(amax, jnp.float32(smallest_amax).view(jnp.int32)).view(jnp.float32)
    scales = _divide(amax, jnp.float32(LARGEST))
    return _up_to_power_of_two(scales) if power_of_two else scales


def dequantize(values: jax.Array, scales: jax.Array, dtype: Any) -> jax.Array:
    factors = jnp.repeat(scales, SCALE_BLOCK, axis=-1)[..., : values.shape[-1]]
    return (values.astype(jnp.float32) * factors).astype(dtype)


def quantize_weights(weights: jax.Array, power_of_two: bool = False) -> tuple[jax.Array, jax.Array]:
    """With a scale for each square block of the last two axes.

    A kernel gives a trainer the same bits, so it has no division, which XLA rounds as it likes.
    """

    def block_amax(x: jax.Array) -> jax.Array:
        return pad_to_blocks(x).reshape(*x.shape[:-1], -1, SCALE_BLOCK).max(-1).mT

    weights = weights.astype(jnp.float32)
    scales = jnp.maximum(block_amax(block_amax(abs(weights))), SMALLEST_AMAX) * (1 / LARGEST)
    scales = _up_to_power_of_two(scales) if power_of_two else scales
    factors = dequantize_weights(jnp.ones_like(weights), _reciprocal(scales), jnp.float32)
    return (weights * factors).astype(DTYPE), scales


def dequantize_weights(values: jax.Array, scales: jax.Array, dtype: Any) -> jax.Array:
    by_row = jnp.repeat(scales, SCALE_BLOCK, axis=-2)[..., : values.shape[-2], :]
    return dequantize(values, by_row, dtype)


def quantize_channels(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With a scale for each row of [..., out, in]."""
    weights = weights.astype(jnp.float32)
    scales = jnp.maximum(largest_magnitude(weights), SMALLEST_AMAX)[..., None] / LARGEST
    return (weights / scales).astype(DTYPE), scales


def dequantize_channels(values: jax.Array, scales: jax.Array, dtype: Any) -> jax.Array:
    return (values.astype(jnp.float32) * scales).astype(dtype)


def largest_magnitude(x: jax.Array) -> jax.Array:
    """Along the last axis of float32 values."""
    return _largest_bits(x).view(jnp.float32)


def kept_narrow(values: Any) -> Any:
    """XLA may drop a cast to a narrow float that a cast to a wide one follows."""
    return lax.optimization_barrier(values)


def _reciprocal(scales: jax.Array) -> jax.Array:
    """Correctly rounded. The remainder of the mantissas' quotient is small, so int32 holds it."""
    bits = scales.view(jnp.int32)
    mantissa = bits & 0x007FFFFF | 0x00800000
    rough = (2.0**47 / mantissa.astype(jnp.float32)).astype(jnp.int32)
    exact = rough + (mantissa - 2 * rough * mantissa) // (2 * mantissa)
    return ((252 << 23) - (bits & 0x7F800000) + exact).view(jnp.float32)


def _largest_bits(x: jax.Array) -> jax.Array:
    """As bits, NaN is the largest, whatever a device's `max` makes of it."""
    return (x.view(jnp.int32) & 0x7FFFFFFF).max(-1)


def _up_to_power_of_two(scales: jax.Array) -> jax.Array:
    rounded = ((scales.view(jnp.int32) + 0x007FFFFF) & 0x7F800000).view(jnp.float32)
    return jnp.where(jnp.isnan(scales), scales, rounded)


def _divide(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """XLA would multiply by the reciprocal of a constant or a broadcast, which rounds twice."""
    return x / lax.optimization_barrier(jnp.broadcast_to(divisor, x.shape))
