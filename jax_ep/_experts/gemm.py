"""A grouped GEMM that multiplies each row with its own group's kernel only.

It is one of two bilinear operations, which transpose into each other.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_ep._core.checks import as_array, as_summable
from jax_ep._core.jax_compat import vary_together
from jax_ep._experts import cuda, loops
from jax_ep._experts.operation import Operation, Type


def grouped_gemm(rows: ArrayLike, kernels: ArrayLike, group_sizes: ArrayLike) -> jax.Array:
    """What `lax.ragged_dot` computes, with work that follows the rows and not the groups.

    Sums run in float32. Rows after the last group give zeros, and never reach a result or a
    gradient, even as NaN.

    Args:
        rows: [M, K] of bfloat16, float16 or float32.
        kernels: [L, K, N] of the same dtype.
        group_sizes: Integers [L]. The groups are runs of rows, from the first row on.

    Returns:
        [M, N] in the dtype of `rows`.
    """
    rows, kernels = as_summable("rows", rows), as_summable("kernels", kernels)
    sizes = as_array("group_sizes", group_sizes)
    if rows.dtype != kernels.dtype:
        raise TypeError(
            f"`grouped_gemm` got {rows.dtype} rows and {kernels.dtype} kernels, but both must "
            "have one dtype. Cast one with `astype`."
        )
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(
            f"`group_sizes` has dtype {sizes.dtype}, but must hold integers, as "
            "`Plan.group_sizes` does."
        )
    if (rows.ndim, sizes.ndim) != (2, 1) or kernels.shape[:-1] != (len(sizes), rows.shape[1]):
        raise ValueError(
            f"`grouped_gemm` got rows {rows.shape}, kernels {kernels.shape} and group sizes "
            f"{sizes.shape}, but needs [M, K], [L, K, N] and [L]."
        )
    if rows.size == 0 or kernels.size == 0:
        zeros = jnp.zeros((len(rows), kernels.shape[2]), rows.dtype)
        return vary_together([zeros, rows, kernels, sizes], ())[0]
    if not np.can_cast(sizes.dtype, np.int32):
        sizes = sizes.clip(0, len(rows))
    return multiply(sizes.astype(jnp.int32), rows, kernels, transposed=False)[0]


def product_type(_: Any, rows: Any, kernels: Any, *__: Any, transposed: bool) -> list[Type]:
    return [Type((rows.shape[0], kernels.shape[1 if transposed else 2]), rows.dtype)]


def outer_products_type(sizes: Any, left: Any, right: Any) -> list[Type]:
    return [Type((sizes.shape[0], left.shape[1], right.shape[1]), left.dtype)]


# (sizes, [M, K], [L, K, N] or, if `transposed`, [L, N, K]) -> [M, N]
multiply = Operation(loops.multiply, product_type, cuda.multiply)
# (sizes, [M, K], [M, N]) -> [L, K, N]: `left.T @ right` over the rows of each group.
sum_outer_products = Operation(
    loops.sum_outer_products, outer_products_type, cuda.sum_outer_products
)


def _transpose_multiply(
    cotangent: Any, sizes: Any, rows: Any, kernels: Any, *, transposed: bool, **params: Any
) -> tuple[Any, ...]:
    if ad.is_undefined_primal(rows):
        return *multiply.bind(sizes, cotangent, kernels, transposed=not transposed, **params), None
    pair = (cotangent, rows) if transposed else (rows, cotangent)
    return None, *sum_outer_products.bind(sizes, *pair, **params)


def _transpose_outer_products(
    cotangent: Any, sizes: Any, left: Any, right: Any, **params: Any
) -> tuple[Any, ...]:
    if ad.is_undefined_primal(left):
        return *multiply.bind(sizes, right, cotangent, transposed=True, **params), None
    return None, *multiply.bind(sizes, left, cotangent, transposed=False, **params)


def _make_bilinear(operation: Operation, transpose: Any) -> None:
    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        (sizes, left, right), (_, left_dot, right_dot) = primals, tangents
        terms = [
            operation.bind(sizes, *pair, **params)[0]
            for pair in ((left_dot, right), (left, right_dot))
            if ad.Zero not in map(type, pair)
        ]
        return operation.bind(*primals, **params), [sum(terms[1:], terms[0])]

    def transposed(cotangents: Any, *operands: Any, **params: Any) -> Any:
        if type(cotangents[0]) is ad.Zero:
            return None, None, None
        return None, *transpose(*cotangents, *operands, **params)

    ad.primitive_jvps[operation.primitive] = jvp
    ad.primitive_transposes[operation.primitive] = transposed


_make_bilinear(multiply, _transpose_multiply)
_make_bilinear(sum_outer_products, _transpose_outer_products)
