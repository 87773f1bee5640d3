"""The operations as custom calls, handled in csrc/ffi/handlers.cc."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from jax_ep._backends import Routes, scheduling
from jax_ep._core import fp8
from jax_ep._core.config import Config, Sizes

_Result = jax.ShapeDtypeStruct
_RECEIPT = _Result((4,), np.int32)


@dataclasses.dataclass(frozen=True)
class CudaBackend:
    """In latency mode the routes are two arrays: what this rank sent, and what it received."""

    config: Config
    group_id: int
    shape: Any  # jax_ep._cuda.Shape
    gated: bool = False  # Whether launches pass csrc/runtime/launch_gate.h.
    overlap: bool = dataclasses.field(default_factory=scheduling.overlaps)

    def route_shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        if self._is_latency(sizes):
            buffers = self.shape.latency_route_bytes(sizes.num_tokens)
        else:
            buffers = self.shape.throughput_route_bytes(sizes.num_tokens, sizes.num_rows)
        return [(size // 4,) for size in buffers]

    def plan(self, sizes: Sizes, expert_ids: jax.Array) -> Sequence[jax.Array]:
        route_types = [_Result(shape, np.int32) for shape in self.route_shapes(sizes)]
        results = [route_types[-1], *[_Result((sizes.num_local_experts,), np.int32)] * 3]
        if not self._is_latency(sizes):
            routes, *counts = self._call("plan", "", sizes, [expert_ids], results)
            return *counts, routes
        sent, receipt = self._call("plan", "_send", sizes, [expert_ids], [route_types[0], _RECEIPT])
        operands = [sent, receipt, expert_ids]
        received, *counts = self._call("plan", "_receive", sizes, operands, results)
        return *counts, sent, received

    def dispatch(
        self, sizes: Sizes, routes: Routes, arrays: Sequence[jax.Array], zero_tail: bool
    ) -> Sequence[jax.Array]:
        results = [_Result((sizes.num_rows, *x.shape[1:]), x.dtype) for x in arrays]
        return self._move("dispatch", sizes, routes, arrays, results, zero_tail=zero_tail)

    def dispatch_fp8(
        self, sizes: Sizes, routes: Routes, x: jax.Array, zero_tail: bool, power_of_two: bool
    ) -> Sequence[jax.Array]:
        results = [
            _Result((sizes.num_rows, x.shape[1]), fp8.DTYPE),
            _Result((sizes.num_rows, fp8.num_blocks(x.shape[1])), np.float32),
        ]
        return self._move(
            "dispatch_fp8",
            sizes,
            routes,
            [x],
            results,
            zero_tail=zero_tail,
            power_of_two=power_of_two,
        )

    def combine(
        self,
        sizes: Sizes,
        routes: Routes,
        rows: jax.Array,
        weights: jax.Array | None,
        by_token: jax.Array | None = None,
    ) -> jax.Array:
        result = _Result((sizes.num_tokens, *rows.shape[1:]), rows.dtype)
        # On one node the kernel fetches the weights itself, and XLA drops the call that sent them.
        fetches = by_token is not None and not (self._is_latency(sizes) or self.shape.has_network)
        data = [x for x in (rows, by_token if fetches else weights) if x is not None]
        return self._move("combine", sizes, routes, data, result, by_token=fetches)

    def dispatch_weights(self, sizes: Sizes, routes: Routes, weights: jax.Array) -> jax.Array:
        result = _Result((sizes.num_rows,), np.float32)
        return self._move("dispatch_weights", sizes, routes, [weights], result)

    def collect_weights(self, sizes: Sizes, routes: Routes, values: jax.Array) -> jax.Array:
        result = _Result((sizes.num_tokens, self.config.top_k), np.float32)
        return self._move("collect_weights", sizes, routes, [values], result)

    def _is_latency(self, sizes: Sizes) -> bool:
        return sizes.num_tokens <= self.shape.latency_tokens

    def _move(
        self,
        name: str,
        sizes: Sizes,
        routes: Routes,
        data: Sequence[jax.Array],
        results: Any,
        **options: bool,
    ) -> Any:
        if not self._is_latency(sizes):
            return self._call(name, "", sizes, [*routes, *data], results, **options)
        # A dispatch reads only what this rank sent, so it can leave before the plan is answered.
        known = routes[:1] if name.startswith("dispatch") else routes
        receipt = self._call(name, "_send", sizes, [*known, *data], _RECEIPT, **options)
        # It gets the data too, to send them itself if the send half found no buffer free.
        return self._call(name, "_receive", sizes, [*routes, receipt, *data], results, **options)

    def _call(
        self,
        name: str,
        half: str,
        sizes: Sizes,
        operands: list[jax.Array],
        results: Any,
        **options: bool,
    ) -> Any:
        # Both halves get every attribute, so that XLA merges two sends only with their receives.
        numbers = (
            dataclasses.asdict(sizes)
            | options
            | {"group": self.group_id, "num_rows": sizes.num_rows}
        )
        target = f"jax_ep_{name}{half}"
        annotations = scheduling.annotations(name, half, self.overlap)
        with jax.named_scope(target), set_xla_metadata(**annotations):
            call = jax.ffi.ffi_call(target + "_gated" * self.gated, results)
            return call(*operands, **{key: np.int64(value) for key, value in numbers.items()})
