"""The experts' weights, checked. H is the hidden size, and W an expert's width."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ep._core import fp8
from jax_ep._core.checks import as_array, check_wide_float
from jax_ep._core.formats import FP8_WEIGHTS, Format
from jax_ep._core.quantized import Master, Matrix, Quantized, as_quantized


class Experts(NamedTuple):
    """Each array has a leading axis of experts. An ungated expert has W in place of 2 * W."""

    gate_up: Matrix  # [H, 2 * W], with the gate first.
    down: Matrix  # [W, H]
    gate_up_bias: jax.Array | None = None  # [2 * W]
    down_bias: jax.Array | None = None  # [H]


def transpose_fp8(values: ArrayLike, scales: ArrayLike) -> Quantized:
    """Lays FP8 weights out as Hopper's tensor cores want them. Call it once, outside the step.

    Args:
        values: float8_e4m3fn [L, in, out].
        scales: float32, one for each block of 128 by 128 values.

    Returns:
        A pytree that `expert_mlp` takes in place of the pair. Its arrays are [L, out, in].
    """
    swapped = jax.tree.map(jnp.matrix_transpose, _as_fp8("weights", (values, scales)))
    return dataclasses.replace(swapped, transposed=True)


def as_experts(
    given: Experts, count: int, halves: int, x: jax.Array, format: Format | None
) -> Experts:
    """`count` experts for the tokens `x`, from what a user passed. They train in any `format`."""
    check = _as_trained_in_fp8 if format else _as_weights
    experts = Experts(*(check(*each, x) for each in given._asdict().items()))
    hidden, width = x.shape[1], experts.down.shape[1] if len(experts.down.shape) == 3 else 0
    wanted = (hidden, halves * width), (width, hidden), (halves * width,), (hidden,)
    if not width or any(
        each is not None and each.shape != (count, *shape)
        for each, shape in zip(experts, wanted, strict=True)
    ):
        found = [f"`{n}` {each.shape}" for n, each in experts._asdict().items() if each is not None]
        inner = "2 * W" if halves == 2 else "W"
        raise ValueError(
            f"The experts have the shapes {', '.join(found)}. But this rank holds {count} and `x` "
            f"has {hidden} columns, so the weights must be [{count}, {hidden}, {inner}] and "
            f"[{count}, W, {hidden}], and a bias lacks its weights' middle axis. Shard their first "
            "axis over the group."
        )
    return experts


def as_read(experts: Experts) -> Experts:
    """With each `Master` replaced by its rounded copy."""
    return Experts._make(each.rounded if isinstance(each, Master) else each for each in experts)


def _as_weights(name: str, value: Any, x: jax.Array) -> Any:
    if name.endswith("bias"):
        return None if value is None else _as_plain(name, value, x).astype(x.dtype)
    if isinstance(value, Quantized):
        return as_quantized(name, value)
    if isinstance(value, tuple | list):
        return _as_fp8(name, value)
    array = _as_plain(name, value, x)
    return array if array.dtype == x.dtype else Master.of(array, x.dtype)


def _as_trained_in_fp8(name: str, value: Any, x: jax.Array) -> Any:
    if value is None and name.endswith("bias"):
        return None
    remedy = "`compute='fp8'` rounds plain weights itself. For quantised ones, leave it out."
    if isinstance(value, Quantized | tuple | list):
        raise TypeError(f"`{name}` is a {type(value).__name__}, but must be one array. {remedy}")
    check_wide_float(name, array := as_array(name, value), remedy)
    return array.astype(x.dtype) if name.endswith("bias") else array


def _as_fp8(name: str, value: Sequence[Any]) -> Quantized:
    if len(value) != 2:
        raise TypeError(f"`{name}` holds {len(value)} items, but FP8 weights are (values, scales).")
    return as_quantized(name, Quantized(value[0], value[1], FP8_WEIGHTS))


def _as_plain(name: str, value: Any, x: jax.Array) -> jax.Array:
    if (array := as_array(name, value)).dtype not in (x.dtype, jnp.float32):
        remedy = "Pass FP8 weights as (values, scales)" if array.dtype == fp8.DTYPE else "Cast one"
        raise TypeError(f"`{name}` has dtype {array.dtype}, but `x` has {x.dtype}. {remedy}.")
    return array
