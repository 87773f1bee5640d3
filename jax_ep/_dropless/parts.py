"""A batch in parts, of which one travels while the experts work on another."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ep._backends import Backend, scheduling
from jax_ep._backends.cuda import CudaBackend
from jax_ep._core.checks import positive_int
from jax_ep._core.constants import MAX_LAYER_PARTS

_MOST_BY_DEFAULT = 5
# What the smallest part must have by default. Each part adds a partly empty tile of rows to every
# expert's products, and the fixed costs of its calls.
_LEAST_ROWS_OF_AN_EXPERT = 512
_LEAST_TOKENS = 256


@dataclasses.dataclass(frozen=True)
class Split:
    """The parts take the tokens in turns, so that each loads the experts as the whole batch does.

    Nothing hides the first part's dispatch or the last one's combine, so those two are half as
    large as the others.
    """

    num_tokens: int
    num_parts: int

    @classmethod
    def into_at_most(cls, num_parts: int, num_tokens: int) -> "Split":
        return cls(num_tokens, min(num_parts, num_tokens // 2 + 1))

    @property
    def shares(self) -> list[int]:
        """How many tokens each part takes in its turn."""
        return [1 if i in (0, self.num_parts - 1) else 2 for i in range(self.num_parts)]

    @property
    def turns(self) -> int:
        return -(-self.num_tokens // sum(self.shares))

    def capacities(self, capacity: int) -> list[int]:
        return [-(-capacity * self.turns * share // self.num_tokens) for share in self.shares]

    def cut(self, x: jax.Array, fill: int = 0) -> list[jax.Array]:
        """From [T, N] to the parts. `fill` makes the last turn whole."""
        if self.num_parts == 1:
            return [x]
        *ends, each_turn = itertools.accumulate(self.shares)
        padded = jnp.pad(x, [(0, -len(x) % each_turn), (0, 0)], constant_values=fill)
        parts = jnp.split(padded.reshape(self.turns, each_turn, -1), ends, axis=1)
        return [part.reshape(-1, x.shape[1]) for part in parts]

    def join(self, parts: Sequence[jax.Array]) -> jax.Array:
        if self.num_parts == 1:
            return parts[0]
        width = parts[0].shape[1]
        by_turn = jnp.concatenate([part.reshape(self.turns, -1, width) for part in parts], axis=1)
        return by_turn.reshape(-1, width)[: self.num_tokens]


def check_parts(value: Any) -> None:
    if value is not None and positive_int("parts", value) > MAX_LAYER_PARTS:
        raise ValueError(
            f"`parts` is {value}, but a layer has at most {MAX_LAYER_PARTS}. Pass fewer, or leave "
            "it out to split only where that gains."
        )


def default_parts(backend: Backend, num_tokens: int) -> int:
    """More than one only where whole calls cross a network, and XLA runs other work beside them."""
    if not isinstance(backend, CudaBackend) or not backend.shape.has_network:
        return 1
    config = backend.config

    def is_large_enough(num_parts: int) -> bool:
        tokens = Split(num_tokens, num_parts).turns
        return (
            tokens >= max(_LEAST_TOKENS, backend.shape.latency_tokens + 1)
            and tokens * config.top_k >= _LEAST_ROWS_OF_AN_EXPERT * config.num_local_experts
        )

    most = max(filter(is_large_enough, range(2, _MOST_BY_DEFAULT + 1)), default=1)
    return most if most > 1 and scheduling.overlaps_whole_calls(backend.overlap) else 1
