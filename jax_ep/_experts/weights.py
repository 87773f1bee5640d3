"""The weights of gated MLPs, checked. H is the hidden size, and W an expert's width."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ep._core import fp8
from jax_ep._core.checks import as_array
from jax_ep._core.constants import SCALE_BLOCK


class BlockScaled(NamedTuple):
    """FP8 kernels, with a scale for each block of 128 by 128 values."""

    values: jax.Array
    scales: jax.Array

    @classmethod
    def quantize(cls, kernels: jax.Array) -> "BlockScaled":
        kernels = kernels.astype(jnp.float32)
        by_row = (
            abs(fp8.pad_to_blocks(kernels)).reshape(*kernels.shape[:-1], -1, SCALE_BLOCK).max(-1)
        )
        blocks = fp8.pad_to_blocks(by_row.mT).reshape(*by_row.mT.shape[:-1], -1, SCALE_BLOCK)
        scales = jnp.maximum(blocks.max(-1).mT, fp8.SMALLEST_AMAX) / fp8.LARGEST
        factors = widened(cls(jnp.ones_like(kernels), scales), jnp.float32)
        return cls((kernels / factors).astype(fp8.DTYPE), scales)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


class TransposedFp8(BlockScaled):
    """Such kernels with the last two axes of both arrays swapped: [..., out, in]."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, columns, rows = self.values.shape
        return *leading, rows, columns


def transpose_fp8(values: ArrayLike, scales: ArrayLike) -> TransposedFp8:
    """Lays FP8 kernels out as Hopper's tensor cores want them. Call it once, outside the step.

    Args:
        values: float8_e4m3fn [L, in, out].
        scales: float32, one for each block of 128 by 128 values.

    Returns:
        A pytree that `expert_mlp` takes in place of the pair. Its arrays are [L, out, in].
    """
    return TransposedFp8(*(each.mT for each in _as_pair("kernels", (values, scales))))


def widened(kernels: jax.Array | BlockScaled, dtype: Any) -> jax.Array:
    """Dequantises FP8 kernels, into an array of their whole size."""
    if not isinstance(kernels, BlockScaled):
        return kernels
    if isinstance(kernels, TransposedFp8):
        return widened(BlockScaled(*kernels), dtype).mT
    by_row = jnp.repeat(kernels.scales, SCALE_BLOCK, axis=-2)[..., : kernels.shape[-2], :]
    return fp8.dequantize(kernels.values, by_row, dtype)


class Experts(NamedTuple):
    """Each array has a leading axis of experts, but for a shared expert's."""

    gate_up: jax.Array | BlockScaled  # [H, 2 * W], with the gate first.
    down: jax.Array | BlockScaled  # [W, H]
    gate_up_bias: jax.Array | None = None  # [2 * W]
    down_bias: jax.Array | None = None  # [H]


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], *map(fp8.num_blocks, shape[-2:])


def as_experts(given: Experts, count: int, x: jax.Array) -> Experts:
    """`count` experts for the tokens `x`, from what a user passed."""
    experts = Experts(
        _as_kernels("gate_up", given.gate_up, x),
        _as_kernels("down", given.down, x),
        *(
            None if bias is None else _as_dtype_of(name, bias, x)
            for name, bias in zip(Experts._fields[2:], given[2:], strict=True)
        ),
    )
    hidden, width = x.shape[1], experts.down.shape[1] if len(experts.down.shape) == 3 else 0
    wanted = (hidden, 2 * width), (width, hidden), (2 * width,), (hidden,)
    if not width or any(
        each is not None and each.shape != (count, *shape)
        for each, shape in zip(experts, wanted, strict=True)
    ):
        found = [f"`{n}` {each.shape}" for n, each in experts._asdict().items() if each is not None]
        raise ValueError(
            f"The experts have the shapes {', '.join(found)}. But this rank holds {count} and `x` "
            f"has {hidden} columns, so the kernels must be [{count}, {hidden}, 2 * W] and "
            f"[{count}, W, {hidden}], and a bias lacks its kernel's middle axis. Shard their first "
            "axis over the group."
        )
    return experts


def _as_kernels(name: str, value: Any, x: jax.Array) -> jax.Array | BlockScaled:
    if not isinstance(value, tuple | list):
        return _as_dtype_of(name, value, x)
    kernels = _as_pair(name, value)
    return TransposedFp8(*kernels) if isinstance(value, TransposedFp8) else kernels


def _as_pair(name: str, value: Sequence[Any]) -> BlockScaled:
    if len(value) != 2:
        raise TypeError(f"`{name}` holds {len(value)} items, but FP8 kernels are (values, scales).")
    values, scales = (as_array(f"{name}[{i}]", each) for i, each in enumerate(value))
    if (values.dtype, scales.dtype) != (fp8.DTYPE, jnp.float32):
        raise TypeError(
            f"`{name}` is a pair of {values.dtype} and {scales.dtype}, but FP8 kernels are "
            "float8_e4m3fn values and float32 scales."
        )
    if scales.shape != scales_shape(values.shape):
        raise ValueError(
            f"`{name}` has values {values.shape} and scales {scales.shape}, but a scale for each "
            f"block of {SCALE_BLOCK} by {SCALE_BLOCK} makes {scales_shape(values.shape)}. "
            "Transpose and shard the scales as the values."
        )
    return BlockScaled(values, scales)


def _as_dtype_of(name: str, value: Any, x: jax.Array) -> jax.Array:
    if (array := as_array(name, value)).dtype != x.dtype:
        remedy = "Pass FP8 kernels as (values, scales)" if array.dtype == fp8.DTYPE else "Cast one"
        raise TypeError(f"`{name}` has dtype {array.dtype}, but `x` has {x.dtype}. {remedy}.")
    return array
