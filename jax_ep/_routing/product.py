"""The router's product, with float32's precision on tensor cores.

By default a GPU rounds float32 operands to TF32, and some tokens then choose other experts.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._core.jax_compat import vary_together

_BFLOAT16_BITS = 0xFFFF0000  # Those bits of a float32 that a bfloat16 has too.


def product(x: jax.Array, router: jax.Array) -> jax.Array:
    """float32[T, E] from tokens [T, H] and the router [H, E]."""
    return _logits(*vary_together([x, router], ()))


@jax.custom_vjp
def _logits(x: jax.Array, router: jax.Array) -> jax.Array:
    if x.dtype == router.dtype != jnp.float32:
        return _dot(x, router)
    if router.dtype.itemsize > 4:
        return _dot(x, router, lax.Precision.HIGHEST)
    if len(x) == 1:  # One token needs no tensor cores. A CPU would add it up in another order.
        return lax.platform_dependent(
            cpu=lambda: _logits(jnp.vstack([x, x]), router)[:1],
            default=lambda: _dot(x, router, lax.Precision.HIGHEST),
        )
    router = router.astype(jnp.float32)
    if x.dtype == jnp.bfloat16:
        return _in_three_terms(x, router)
    return _dot(x.astype(jnp.float32), router, lax.DotAlgorithmPreset.BF16_BF16_F32_X6)


def _gradients(operands: tuple[jax.Array, jax.Array], d_logits: jax.Array) -> Any:
    """They make no choice, so they have the precision of the experts' gradients."""
    x, router = operands
    if x.dtype == jnp.bfloat16:  # In float16, the balance loss's cotangents would underflow.
        d_logits = d_logits.astype(x.dtype)
    d_x, d_router = _dot(d_logits, router.astype(x.dtype).T), _dot(x.T, d_logits)
    return d_x.astype(x.dtype), d_router.astype(router.dtype)


_logits.defvjp(lambda *operands: (_logits(*operands), operands), _gradients)


def _in_three_terms(x: jax.Array, router: jax.Array) -> jax.Array:
    """Three bfloat16 terms add up to a float32 exactly. Side by side, they read `x` only once.

    Each term also has a sum of its own, so the tensor cores cannot truncate the small ones away.
    """
    high = _truncated(router)
    middle = _truncated(router - high)
    terms = [term.astype(jnp.bfloat16) for term in (high, middle, router - high - middle)]
    side_by_side = lax.optimization_barrier(jnp.hstack(terms))  # Or XLA joins them in its GEMM.
    large, medium, small = jnp.split(_dot(x, side_by_side), 3, axis=1)
    # An infinite operand makes the smaller products NaN.
    return jnp.where(jnp.isfinite(large), large + (medium + small), large)


def _truncated(x: jax.Array) -> jax.Array:
    """XLA may remove a cast to bfloat16 and back, and such a cast may round up to infinity."""
    return (x.view(jnp.uint32) & jnp.uint32(_BFLOAT16_BITS)).view(jnp.float32)


def _dot(x: jax.Array, y: jax.Array, precision: Any = None) -> jax.Array:
    return jnp.dot(x, y, precision=precision, preferred_element_type=jnp.float32)
