"""A batch in parts, of which one travels while the experts work on another."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ep._core.checks import positive_int
from jax_ep._core.constants import MAX_LAYER_PARTS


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
        """A part's load strays from its share by chance, so it gets room for four deviations."""
        if self.num_parts == 1:
            return [capacity]
        rows = [-(-capacity * self.turns * share // self.num_tokens) for share in self.shares]
        return [each + min(4 * math.isqrt(each), each // 8) for each in rows]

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
