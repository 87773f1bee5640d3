"""What an expert makes of its first product, the preactivation."""

import dataclasses
import math
import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jax_ep._core.checks import flag, is_positive_number


def squared_relu(x: jax.Array) -> jax.Array:
    """`relu(x) ** 2`, as in Nemotron."""
    return jnp.square(jax.nn.relu(x))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClampedSwiGLU:
    """`gate * sigmoid(alpha * gate) * (up + shift)`. The defaults are GPT-OSS's.

    Attributes:
        limit: The gate is first clamped from above, and the up projection from both sides.
        alpha: The sigmoid's slope. DeepSeek-V4 has 1.
        shift: DeepSeek-V4 has 0.
    """

    limit: float = 7.0
    alpha: float = 1.702
    shift: float = 1.0

    def __post_init__(self) -> None:
        for name, value in (("limit", self.limit), ("alpha", self.alpha)):
            if not is_positive_number(value):
                raise ValueError(f"`{name}` is {value!r}, but must be a finite number above 0.")
        if not isinstance(self.shift, numbers.Real) or not math.isfinite(self.shift):
            raise ValueError(f"`shift` is {self.shift!r}, but must be a finite number, such as 0.")

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        # A value at the limit keeps its whole gradient, as in PyTorch. `jnp.clip` would halve it.
        gate = jnp.where(gate > self.limit, self.limit, gate)
        up = jnp.where(abs(up) > self.limit, jnp.sign(up) * self.limit, up)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + self.shift)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ungated:
    """Experts that compute `function(x @ gate_up) @ down`, so that `gate_up` is [L, H, W]."""

    function: Callable[[jax.Array], jax.Array]


AnyActivation = Callable[[jax.Array], jax.Array] | ClampedSwiGLU | Ungated
# The functions that csrc/gemm/epilogue/functions.cuh has, under the same names.
_FUSED = jax.nn.silu, jax.nn.gelu, jax.nn.relu, squared_relu


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Activation:
    """The function, and whether a routing weight scales a row before it or after it.

    That is the same as scaling the expert's input or its output. But it takes no pass over
    [rows, H], and the weight's gradient needs no output saved.
    """

    function: Callable[..., jax.Array]
    name: str | None = jax.tree.static()  # None for a function of the user's own.
    halves: int = jax.tree.static()  # 2 with a gate and an up projection, and else 1.
    weighs_inputs: bool = jax.tree.static()
    clamp: ClampedSwiGLU | None = jax.tree.static(default=None)

    @classmethod
    def of(cls, given: AnyActivation, weigh_inputs: bool = False) -> "Activation":
        weighs = flag("weigh_inputs", weigh_inputs)
        if isinstance(given, ClampedSwiGLU):
            name = "clamped_swiglu" if type(given) is ClampedSwiGLU else None
            return cls(Partial(given), name, 2, weighs, given)
        function, halves = (given.function, 1) if isinstance(given, Ungated) else (given, 2)
        if not callable(function) or isinstance(function, type | ClampedSwiGLU):
            raise TypeError(
                f"`activation` is {given!r}, but must be a function of one array, such as "
                "`jax.nn.silu`, such a function in `Ungated`, or `ClampedSwiGLU()`."
            )
        name = function.__name__ if any(each is function for each in _FUSED) else None
        return cls(Partial(function), name, halves, weighs)

    def __call__(self, preactivation: jax.Array) -> jax.Array:
        gate, *up = jnp.split(preactivation, self.halves, axis=-1)
        return self.function(gate, *up) if self.clamp else math.prod(up, start=self.function(gate))
