"""The functions that the experts' MLP is made of, any of which may be the user's own."""

import dataclasses
from typing import NamedTuple

from jax.typing import DTypeLike

from jax_ep._core.closures import Closure
from jax_ep._core.jax_compat import unchecked_types
from jax_ep._core.quantized import Matrix
from jax_ep._experts import gemm
from jax_ep._experts.activations import Activation, AnyActivation
from jax_ep._experts.kernels import Type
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

    def traced(self, experts: Experts, num_rows: int, dtype: DTypeLike) -> "MLP":
        """The same for so many rows, as a pytree of the arrays that its functions close over.

        Kernel libraries do not say which mesh axes their results vary over, so nothing checks it.
        """

        def product(gemm: GroupedGemm | None, weights: Matrix) -> Closure | None:
            rows, sizes = Type((num_rows, weights.shape[1]), dtype), Type(weights.shape[:1], "i4")
            return Closure.trace(gemm, rows, Type(weights.shape, dtype), sizes) if gemm else None

        with unchecked_types():
            if (activation := self.activation).name is None:
                halves = [Type((num_rows, experts.down.shape[1]), "f4")] * (
                    1 + bool(activation.clamp)
                )
                function = Closure.trace(activation.function, *halves)
                activation = dataclasses.replace(activation, function=function)
            return MLP(activation, *map(product, self[1:], experts[:2]))
