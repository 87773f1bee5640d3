"""The two implementations of the operations."""

from collections.abc import Sequence
from typing import Protocol

import jax

from jax_ep._core.config import Config, Sizes

Routes = Sequence[jax.Array]  # The int32 arrays that a back end keeps in a plan.


class Backend(Protocol):
    """Runs while a primitive is lowered, inside `shard_map`. Rows have one leading axis here."""

    @property
    def config(self) -> Config: ...

    def route_shapes(self, sizes: Sizes) -> list[tuple[int, ...]]: ...

    def plan(self, sizes: Sizes, expert_ids: jax.Array) -> Sequence[jax.Array]:
        """Each local expert's demand, count and group size, followed by the routes."""

    def dispatch(
        self, sizes: Sizes, routes: Routes, arrays: Sequence[jax.Array], zero_tail: bool
    ) -> Sequence[jax.Array]:
        """No array is empty, and each element is at least a byte wide."""

    def dispatch_scaled(
        self, sizes: Sizes, routes: Routes, x: jax.Array, weights: jax.Array, *rows: jax.Array
    ) -> Sequence[jax.Array]:
        """`scaling.scale_and_dot` of the rows of `x`, with a zeroed tail. `rows` is optional."""

    def dispatch_fp8(
        self, sizes: Sizes, routes: Routes, x: jax.Array, zero_tail: bool, power_of_two: bool
    ) -> Sequence[jax.Array]:
        """From [T, H] to values and scales."""

    def combine(
        self,
        sizes: Sizes,
        routes: Routes,
        rows: jax.Array,
        weights: jax.Array | None,
        by_token: jax.Array | None = None,
    ) -> jax.Array:
        """`weights` has one float32 for each row. `by_token` has the same ones as [T, K]."""

    def dispatch_weights(self, sizes: Sizes, routes: Routes, weights: jax.Array) -> jax.Array:
        """From float32[T, K] to float32[rows], with zeros in the padding."""

    def collect_weights(self, sizes: Sizes, routes: Routes, values: jax.Array) -> jax.Array:
        """The transpose of `dispatch_weights`."""

    def copy_experts(
        self, sizes: Sizes, steps: jax.Array, source: jax.Array, target: jax.Array, adds: bool
    ) -> jax.Array:
        """Copies or adds rows of peers' `source` to `target`. `steps` holds copy_loop.h's steps."""
