"""Checks of single arguments."""

import math
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

SUMMABLE = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16), jnp.dtype(jnp.float32))


def positive_int(name: str, value: Any, least: int = 1) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(
            f"`{name}` is {value!r}, but must be an integer that is known before tracing. "
            "Pass a Python int."
        )
    if number < least:
        raise ValueError(f"`{name}` is {number}, but must be at least {least}.")
    return number


def is_positive_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) < math.inf


def check_ranks_per_node(value: Any, ranks: int) -> None:
    if value is not None and ranks % positive_int("ranks_per_node", value):
        divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
        raise ValueError(
            f"`ranks_per_node` is {value}, but must divide the {ranks} ranks. "
            f"Use one of {divisors}, or leave it out."
        )


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` is {value!r}, but must be True or False.")
    return bool(value)


def one_of(name: str, value: Any, choices: tuple[str | None, ...]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"`{name}` is {value!r}, but must be one of {listed}.")
    return value


def as_array(name: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"`{name}` is a {type(value).__name__}, but must be an array.")
    array = jnp.asarray(value)
    if any(spec := jax.typeof(array).sharding.spec):
        raise ValueError(
            f"`{name}` is still sharded as {spec}, but the call needs one device's array. Make "
            "those mesh axes manual with `shard_map`, or replicate it with `jax.sharding.reshard`."
        )
    return array


def is_key(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def as_summable(name: str, value: Any) -> jax.Array:
    array = as_array(name, value)
    if array.dtype not in SUMMABLE:
        raise TypeError(
            f"`{name}` has dtype {array.dtype}, but must be bfloat16, float16 or float32. "
            "Cast it with `astype`."
        )
    return array


def as_expert_ids(value: Any, top_k: int, num_experts: int) -> jax.Array:
    is_array = isinstance(value, jax.Array | np.ndarray)
    ids = as_array("expert_ids", as_int32_ids(value, num_experts) if is_array else value)
    if ids.ndim != 2 or ids.shape[1] != top_k:
        raise ValueError(
            f"`expert_ids` has shape {ids.shape}, but must be [tokens, {top_k}] for a group with "
            f"`top_k={top_k}`. Flatten any batch axes into the first."
        )
    return ids


def as_int32_ids(value: Any, num_experts: int) -> jax.Array:
    """An id that int32 cannot hold stays invalid, instead of wrapping round."""
    check_integers("expert_ids", value, "`lax.top_k` returns the weights first and the ids second.")
    return clip_to_int32(value, num_experts)


def clip_to_int32(integers: Any, highest: int = 2**31 - 1) -> jax.Array:
    """Clips a wider dtype to [-2, `highest`]. A cast or `jnp.asarray` would wrap it round."""
    values = integers if isinstance(integers, np.ndarray) else jnp.asarray(integers)
    if (limits := jnp.iinfo(values.dtype)).max > np.iinfo(np.int32).max:
        values = values.clip(max(limits.min, -2), highest)
    return jnp.asarray(values.astype(np.int32))


def dtype_of(value: Any) -> np.dtype[Any]:
    return value.dtype if hasattr(value, "dtype") else jnp.asarray(value).dtype


def check_integers(name: str, value: Any, remedy: str) -> None:
    if not jnp.issubdtype(dtype := dtype_of(value), jnp.integer):
        raise TypeError(f"`{name}` has dtype {dtype}, but must hold integers. {remedy}")


def is_wide_float(dtype: Any) -> bool:
    """Narrower floats, like integers, mean nothing without their scales."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 2


def check_wide_float(name: str, value: Any, remedy: str) -> None:
    if not is_wide_float(dtype := dtype_of(value)):
        raise TypeError(
            f"`{name}` has dtype {dtype}, but must hold floats of at least 16 bits. {remedy}"
        )


def round_up(value: Any, multiple: int) -> Any:
    return (value + multiple - 1) // multiple * multiple
