"""MXFP4 and INT4 weights [..., out, in], with a scale for each run of 32 values along `in`.

A byte holds two neighbours, the first in its low half, so a run is one vector of 16 bytes. Only
integer operations touch the codes, since XLA's support for such narrow types differs by device.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._core.fp8 import largest_magnitude

RUN = 32
_MANTISSA_BITS, _EXPONENT_BIAS, _NAN_EXPONENT = 23, 127, 255  # Of float32. E8M0 is its exponent.
_E2M1_MIDPOINTS = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0  # Between 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
_E2M1_SIGN = 8
_INT4_LARGEST, _INT4_OFFSET = 7, 8


def quantize_mxfp4(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The scale is the least that brings a run within 7, which is as near to 6 as 5 is."""
    runs = _in_runs(weights.astype(jnp.float32))
    amax = largest_magnitude(runs)
    carry = (1 << _MANTISSA_BITS - 2) - 1  # From a mantissa above 1.75.
    exponents = jnp.maximum(((amax.view(jnp.uint32) + carry) >> _MANTISSA_BITS), 3) - 2
    sizes = abs(runs) * _power_of_two(2 * _EXPONENT_BIAS - exponents)[..., None]
    # A tie goes to the even code.
    codes = sum((sizes >= x if i % 2 else sizes > x) * 1 for i, x in enumerate(_E2M1_MIDPOINTS))
    scales = jnp.where(jnp.isfinite(amax), exponents, _NAN_EXPONENT).astype(jnp.uint8)
    return _pack(codes + _E2M1_SIGN * jnp.signbit(runs)), scales


def dequantize_mxfp4(values: jax.Array, scales: jax.Array, dtype: Any) -> jax.Array:
    codes = _unpack(values)
    size = codes % _E2M1_SIGN
    normal = (size + 2 * (_EXPONENT_BIAS - 1) << _MANTISSA_BITS - 1).view(jnp.float32)
    magnitudes = jnp.where(size < 2, size.astype(jnp.float32) / 2, normal)
    factors = jnp.where(scales == _NAN_EXPONENT, jnp.nan, _power_of_two(scales))
    return _scaled(jnp.where(codes < _E2M1_SIGN, magnitudes, -magnitudes), factors, dtype)


def quantize_int4(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    runs = _in_runs(weights.astype(jnp.float32))
    # To bfloat16. XLA may remove a cast to it and back.
    scales = lax.reduce_precision(largest_magnitude(runs) / _INT4_LARGEST, 8, 7)
    steps = jnp.round(runs / jnp.where(scales > 0, scales, 1)[..., None])
    codes = steps.clip(-_INT4_LARGEST, _INT4_LARGEST) + _INT4_OFFSET
    return _pack(codes), scales.astype(jnp.bfloat16)


def dequantize_int4(values: jax.Array, scales: jax.Array, dtype: Any) -> jax.Array:
    return _scaled(_unpack(values).astype(jnp.float32) - _INT4_OFFSET, scales, dtype)


def _power_of_two(exponents: jax.Array) -> jax.Array:
    return (exponents.astype(jnp.uint32) << _MANTISSA_BITS).view(jnp.float32)


def _in_runs(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // RUN, RUN)


def _scaled(runs: jax.Array, scales: jax.Array, dtype: Any) -> jax.Array:
    return lax.collapse(runs * scales.astype(jnp.float32)[..., None], -2).astype(dtype)


def _pack(codes: jax.Array) -> jax.Array:
    """From [..., runs, 32] to bytes [..., 16 * runs]."""
    pairs = codes.astype(jnp.uint8).reshape(*codes.shape[:-1], RUN // 2, 2)
    return lax.collapse(pairs[..., 0] | pairs[..., 1] << 4, -2)


def _unpack(values: jax.Array) -> jax.Array:
    pairs = values.astype(jnp.uint32)[..., None] >> 4 * lax.iota(jnp.uint32, 2) & 15
    return _in_runs(lax.collapse(pairs, -2))
