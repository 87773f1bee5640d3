"""The operations as custom calls, handled in csrc/ffi/handlers.cc."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_ep._backends import Routes
from jax_ep._config import Config, Sizes

_Result = jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True)
class CudaBackend:
    config: Config
    group_id: int
    num_channels: int

    def route_shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        """The arrays of `Routes` in csrc/wire/routes.h."""
        config = self.config
        from_peers = (config.num_ranks - 1) * sizes.num_tokens * config.top_k
        return [
            (sizes.num_tokens, config.top_k, 4),
            (max(1, min(sizes.num_rows, from_peers)), 4),
            (self.num_channels, 2),
            (config.num_local_experts, 4),
        ]

    def plan(self, sizes: Sizes, expert_ids: jax.Array) -> Sequence[jax.Array]:
        shapes = [*[(self.config.num_local_experts,)] * 3, *self.route_shapes(sizes)]
        return self._call(
            "plan",
            sizes,
            [expert_ids],
            [_Result(shape, np.int32) for shape in shapes],
            capacity=np.int64(sizes.capacity),
            alignment=np.int64(sizes.alignment),
            batched=sizes.batched,
        )

    def dispatch(
        self, sizes: Sizes, routes: Routes, arrays: Sequence[jax.Array], zero_tail: bool
    ) -> Sequence[jax.Array]:
        results = [_Result((sizes.num_rows, *x.shape[1:]), x.dtype) for x in arrays]
        return self._call("dispatch", sizes, [*routes, *arrays], results, zero_tail=zero_tail)

    def combine(
        self, sizes: Sizes, routes: Routes, rows: jax.Array, weights: jax.Array | None
    ) -> jax.Array:
        operands = [*routes, rows] if weights is None else [*routes, rows, weights]
        result = _Result((sizes.num_tokens, *rows.shape[1:]), rows.dtype)
        return self._call("combine", sizes, operands, result)

    def dispatch_weights(self, sizes: Sizes, routes: Routes, weights: jax.Array) -> jax.Array:
        result = _Result((sizes.num_rows,), np.float32)
        return self._call("dispatch_weights", sizes, [*routes, weights], result)

    def collect_weights(self, sizes: Sizes, routes: Routes, values: jax.Array) -> jax.Array:
        result = _Result((sizes.num_tokens, self.config.top_k), np.float32)
        return self._call("collect_weights", sizes, [*routes, values], result)

    def _call(
        self, name: str, sizes: Sizes, operands: list[jax.Array], results: Any, **attributes: Any
    ) -> Any:
        return jax.ffi.ffi_call(f"jax_ep_{name}", results)(
            *operands,
            group=np.int64(self.group_id),
            num_rows=np.int64(sizes.num_rows),
            **attributes,
        )
