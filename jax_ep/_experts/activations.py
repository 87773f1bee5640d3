"""What an expert makes of its gate and up projections."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_ep._core.checks import is_positive_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClampedSwiGLU:
    """GPT-OSS's activation: `gate * sigmoid(alpha * gate) * (up + 1)`.

    Attributes:
        limit: The gate is first clamped from above, and the up projection from both sides.
        alpha: The sigmoid's slope.
    """

    limit: float = 7.0
    alpha: float = 1.702

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not is_positive_number(value):
                raise ValueError(f"`{name}` is {value!r}, but must be a finite number above 0.")

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        # A value at the limit keeps its whole gradient, as in PyTorch. `jnp.clip` would halve it.
        gate = jnp.where(gate > self.limit, self.limit, gate)
        up = jnp.where(abs(up) > self.limit, jnp.sign(up) * self.limit, up)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)


Activation = Callable[[jax.Array], jax.Array] | ClampedSwiGLU


@dataclasses.dataclass(frozen=True)
class Gating:
    """A router's weight scales a row before or after the activation, where the row is narrow.

    That is the same as scaling the expert's input or its output. But it takes no pass over
    [rows, H], and the weight's gradient needs no output saved.
    """

    activation: Activation = jax.nn.silu
    weigh_inputs: bool = False

    def before(self, weights: jax.Array) -> jax.Array:
        return weights if self.weigh_inputs else jnp.ones_like(weights)

    def after(self, weights: jax.Array) -> jax.Array:
        return jnp.ones_like(weights) if self.weigh_inputs else weights

    def activate(self, gate_up: jax.Array) -> jax.Array:
        gate, up = jnp.split(gate_up, 2, axis=-1)
        if isinstance(self.activation, ClampedSwiGLU):
            return self.activation(gate, up)
        return self.activation(gate) * up
