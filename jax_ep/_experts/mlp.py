"""The functions that the experts' MLP is made of, any of which may be the user's own."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_ep._core.closures import Closure
from jax_ep._core.jax_compat import vary_together
from jax_ep._core.quantized import Matrix
from jax_ep._experts import gemm
from jax_ep._experts.activations import Activation, AnyActivation
from jax_ep._experts.steps import GroupedGemm
from jax_ep._experts.weights import Experts


class MLP(NamedTuple):
    activation: Activation
    gate_up_gemm: GroupedGemm | None = None  # None for ours.
    down_gemm: GroupedGemm | None = None

    @classmethod
    def of(cls, activation: AnyActivation, weigh_inputs: bool, grouped_gemm: GroupedGemm) -> "MLP":
        if not callable(grouped_gemm):
            raise TypeError(
                f"`grouped_gemm` is {grouped_gemm!r}, but must be a function that is called like "
                "`lax.ragged_dot`."
            )
        own = None if grouped_gemm is gemm.grouped_gemm else grouped_gemm
        return cls(Activation.of(activation, weigh_inputs), own, own)

    def traced(self, experts: Experts, sizes: Array, num_rows: int, x: Array) -> "MLP":
        """The same for so many rows like `x`, as a pytree of the arrays that it closes over."""

        def zeros(*shape: int, dtype: DTypeLike = x.dtype) -> Array:
            return vary_together([jnp.zeros(shape, dtype), x], ())[0]

        def product(gemm: GroupedGemm | None, weights: Matrix) -> Closure | None:
            if gemm is None:
                return None
            operands = zeros(num_rows, weights.shape[1]), zeros(*weights.shape), sizes
            return Closure.trace(lambda *operands: gemm(*operands).astype(x.dtype), *operands)

        if (activation := self.activation).name is None:
            halves = [zeros(num_rows, experts.down.shape[1], dtype=jnp.float32)] * 2
            function = Closure.trace(activation.function, *halves[: 2 if activation.clamp else 1])
            activation = dataclasses.replace(activation, function=function)
        return MLP(activation, *map(product, self[1:], experts[:2]))
