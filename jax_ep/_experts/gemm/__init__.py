"""A grouped GEMM that multiplies each row with its own group's kernel only."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ep._core.checks import as_array, as_summable
from jax_ep._core.jax_compat import vary_together
from jax_ep._experts.gemm import primitives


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
    return primitives.multiply(rows, kernels, sizes.astype(jnp.int32))
