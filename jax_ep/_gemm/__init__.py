"""A grouped GEMM that multiplies each row with its own group's kernel only.

On NVIDIA GPUs `lax.ragged_dot` compiles to a dense product of every row with every group, so there
it is Pallas kernels, or loops if jax cannot compile those. On other devices it is `lax.ragged_dot`.
"""

import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._checks import SUMMABLE
from jax_ep._jax_compat import HAS_PALLAS_TRITON, vary_together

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
    on_gpu = products.multiply
    return lax.platform_dependent(rows, kernels, sizes, cuda=on_gpu, default=lax.ragged_dot)


def _backward(saved: Any, cotangent: jax.Array) -> Any:
    def on_gpu(rows: Any, kernels: Any, sizes: Any, cotangent: Any) -> Any:
        return (
            products.multiply(cotangent, kernels, sizes, transposed=True),
            products.sum_outer_products(rows, cotangent, sizes),
        )

    def elsewhere(rows: Any, kernels: Any, sizes: Any, cotangent: Any) -> Any:
        return (
            lax.ragged_dot(cotangent, kernels.mT, sizes),
            lax.ragged_dot_general(rows, cotangent, sizes, _ROW_BY_ROW),
        )

    return *lax.platform_dependent(*saved, cotangent, cuda=on_gpu, default=elsewhere), None


_gemm.defvjp(lambda *operands: (_gemm(*operands), operands), _backward)
