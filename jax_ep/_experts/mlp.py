"""The gated MLP on rows that lie by expert, for any activation and GEMM. JAX differentiates it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_ep._core import fp8
from jax_ep._core.checks import flag
from jax_ep._core.jax_compat import stage_axes
from jax_ep._experts import gemm
from jax_ep._experts.activations import Gating
from jax_ep._experts.weights import BlockScaled, Experts, widened

GroupedGemm = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class GatedMLP:
    gating: Gating
    grouped_gemm: GroupedGemm = gemm.grouped_gemm

    @property
    def ignores_tail(self) -> bool:
        """Whether the rows after the last group are known to do no harm, whatever they hold."""
        return self.grouped_gemm is gemm.grouped_gemm

    def first_product(self, experts: Experts, rows: jax.Array, sizes: jax.Array) -> jax.Array:
        """For FP8 kernels the rows come quantised, as the wire leaves them."""
        projected = self.grouped_gemm(rows, widened(experts.gate_up, rows.dtype), sizes)
        return checkpoint_name(projected, "jax_ep.gate_up")

    def second_product(
        self,
        experts: Experts,
        projected: jax.Array,
        sizes: jax.Array,
        weights: jax.Array,
        dtype: Any,
    ) -> jax.Array:
        """With the activation before it."""

        def finish(projected: jax.Array) -> jax.Array:
            activated = activate_rows(self.gating, sizes, experts.gate_up_bias, projected, weights)
            after = self.gating.after(weights)
            inner = after[:, None] * _for_product(activated, experts.down)
            y = self.grouped_gemm(inner.astype(dtype), widened(experts.down, dtype), sizes)
            if experts.down_bias is not None:
                y += bias_of_each_row(experts.down_bias, after, sizes)
            return y

        # Only the first product is saved, and the second is not computed again. But under `vmap`
        # with `spmd_axis_name`, JAX mistypes a `checkpoint` that lies within a `shard_map`.
        return (finish if stage_axes().spmd else jax.checkpoint(finish))(projected)

    def shared(self, expert: Experts, x: jax.Array) -> jax.Array:
        """One expert on all tokens, unweighted."""
        gate_up = _for_product(x, expert.gate_up) @ widened(expert.gate_up, x.dtype)
        inner = _for_product(self.gating.activate(gate_up.astype(jnp.float32)), expert.down)
        return inner.astype(x.dtype) @ widened(expert.down, x.dtype)


def activate_rows(
    gating: Gating,
    sizes: jax.Array,
    bias: jax.Array | None,
    projected: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """In float32, and before any weight on the output."""
    gate_up = gating.before(weights)[:, None] * projected.astype(jnp.float32)
    if bias is not None:
        gate_up += bias_of_each_row(bias, jnp.ones_like(weights), sizes)
    return gating.activate(gate_up)


def bias_of_each_row(bias: jax.Array, factors: jax.Array, sizes: jax.Array) -> jax.Array:
    """As a product, its gradient is a sum in a fixed order. A gather's would use atomics."""
    return gemm.grouped_gemm(factors.astype(bias.dtype)[:, None], bias[:, None], sizes)


def check_mlp(activation: Any, weigh_inputs: Any, grouped_gemm: Any) -> None:
    if not callable(activation) or isinstance(activation, type):
        raise TypeError(
            f"`activation` is {activation!r}, but must be a function of the gate, such as "
            "`jax.nn.silu`, or `ClampedSwiGLU()`."
        )
    flag("weigh_inputs", weigh_inputs)
    if not callable(grouped_gemm):
        raise TypeError(
            f"`grouped_gemm` is {grouped_gemm!r}, but must be a function that is called like "
            "`lax.ragged_dot`."
        )


def _for_product(rows: jax.Array, kernels: jax.Array | BlockScaled) -> jax.Array:
    return fp8.round_trip(rows) if isinstance(kernels, BlockScaled) else rows
