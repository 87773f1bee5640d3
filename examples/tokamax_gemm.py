"""tokamax's grouped GEMM for Blackwell, to pass as `grouped_gemm=` to `expert_mlp` or the layer.

For serving, `tokamax.ragged_dot` itself will do. But its kernels for Blackwell lack the weights'
gradient, so training takes that one product from jax_ep.
"""

import jax
import tokamax

import jax_ep


@jax.custom_vjp
def grouped_gemm(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    return tokamax.ragged_dot(rows, weights, sizes)


def backward(operands: tuple[jax.Array, ...], d_y: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    rows, weights, sizes = operands
    _, to_weights = jax.vjp(lambda weights: jax_ep.grouped_gemm(rows, weights, sizes), weights)
    return grouped_gemm(d_y, weights.mT, sizes), to_weights(d_y)[0], None


grouped_gemm.defvjp(lambda *operands: (grouped_gemm(*operands), operands), backward)
