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
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)


Activation = Callable[[jax.Array], jax.Array] | ClampedSwiGLU


def activate(activation: Activation, gate_up: jax.Array) -> jax.Array:
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return activation(gate, up) if isinstance(activation, ClampedSwiGLU) else activation(gate) * up
