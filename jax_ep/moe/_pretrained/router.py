"""DeepSeek-V4's router."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_ep._routing.routers import Choice, _best, _shares


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftplusRouter:
    """A score is the square root of a logit's softplus. A token's weights sum to `scale`."""

    scale: float

    def __call__(self, logits: jax.Array, bias: jax.Array, top_k: int) -> Choice:
        logs = _log_scores(logits)
        ids = _best(jnp.exp(logs) + bias, top_k)
        return ids, self.weigh(logits, ids), jax.nn.softmax(logs)

    def weigh(self, logits: jax.Array, expert_ids: jax.Array) -> jax.Array:
        return self.scale * _shares(_log_scores(logits), expert_ids)


def _log_scores(logits: jax.Array) -> jax.Array:
    """Far below zero the softplus is the exponential, which would underflow."""
    is_low = logits < -20
    return jnp.where(is_low, logits, jnp.log(jax.nn.softplus(jnp.where(is_low, 0, logits)))) / 2
