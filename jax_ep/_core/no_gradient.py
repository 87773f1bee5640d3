"""Marks arrays whose gradient would be wrong."""

import functools
from typing import Any, NoReturn

import jax


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def refuse_gradient(arrays: Any, message: str) -> Any:
    """The same pytree. Asking for its gradient raises a `TypeError` with the message."""
    return arrays


@refuse_gradient.defjvp
def _raise(message: str, *_: Any) -> NoReturn:
    raise TypeError(message)
