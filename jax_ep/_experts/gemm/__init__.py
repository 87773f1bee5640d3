"""A grouped GEMM that multiplies each row with its own group's kernel only.

On NVIDIA GPUs `lax.ragged_dot` compiles to a dense product of every row with every group, so there
it is Pallas kernels, or loops if jax cannot compile those. On other devices it is `lax.ragged_dot`.
"""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jax_ep._core.checks import SUMMABLE
from jax_ep._core.jax_compat import HAS_PALLAS_TRITON, vary_together
from jax_ep._core.vmap import one_by_one

products = importlib.import_module(".pallas" if HAS_PALLAS_TRITON else ".loops", __name__)
_ROW_BY_ROW = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())


def grouped_gemm(rows: jax.Array, kernels: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """`lax.ragged_dot` of [M, K] and [G, K, N]. Rows after the last group give zeros."""
    if rows.dtype != kernels.dtype or rows.dtype not in SUMMABLE:
        raise TypeError(
            f"The grouped GEMM got {rows.dtype} rows and {kernels.dtype} kernels, but both must be "
            "bfloat16, float16 or float32. Cast them, or use `lax.ragged_dot`."
        )
    if rows.ndim != 2 or kernels.shape[:-1] != (*group_sizes.shape, rows.shape[1]):
        raise ValueError(
            f"The grouped GEMM got rows {rows.shape}, kernels {kernels.shape} and group sizes "
            f"{group_sizes.shape}, but needs [M, K], [G, K, N] and [G]."
        )
    return _gemm(*vary_together([rows, kernels, group_sizes.astype(jnp.int32)], ()))


@jax.custom_vjp
def _gemm(rows: jax.Array, kernels: jax.Array, sizes: jax.Array) -> jax.Array:
    return _product(rows, kernels, sizes)


_gemm.defvjp(
    lambda *operands: (_gemm(*operands), operands),
    lambda saved, cotangent: (*_gradients(saved, cotangent), None),
)


@one_by_one
def _product(rows: jax.Array, kernels: jax.Array, sizes: jax.Array) -> jax.Array:
    elsewhere = functools.partial(lax.ragged_dot, out_sharding=_whole())
    return lax.platform_dependent(rows, kernels, sizes, cuda=products.multiply, default=elsewhere)


@one_by_one
def _gradients(operands: tuple[jax.Array, ...], cotangent: jax.Array) -> Any:
    rows, kernels, sizes = operands

    def on_gpu() -> Any:
        return (
            products.multiply(cotangent, kernels, sizes, transposed=True),
            products.sum_outer_products(rows, cotangent, sizes),
        )

    def elsewhere() -> Any:
        return (
            lax.ragged_dot(cotangent, kernels.mT, sizes, out_sharding=_whole()),
            lax.ragged_dot_general(rows, cotangent, sizes, _ROW_BY_ROW, out_sharding=_whole()),
        )

    return lax.platform_dependent(cuda=on_gpu, default=elsewhere)


def _whole() -> P | None:
    """`ragged_dot` infers no sharding, and wants one while any mesh axis is explicit."""
    return P() if jax.sharding.get_abstract_mesh().explicit_axes else None
