"""The operations as custom calls, handled in csrc/ffi/handlers.cc."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from numpy.typing import NDArray

from jax_ep._backends import Routes, packing, scaling, scheduling
from jax_ep._backends.packing import PackedRow
from jax_ep._core import fp8
from jax_ep._core.config import Config, Sizes
from jax_ep._core.constants import RECEIPT_BYTES

_Result = jax.ShapeDtypeStruct


def _words(num_bytes: int) -> _Result:
    return _Result((num_bytes // 4,), np.int32)


def _row_bytes(x: jax.Array) -> int:
    return math.prod(x.shape[1:]) * x.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class CudaBackend:
    """In latency mode the routes are two arrays: what this rank sent, and what it received."""

    config: Config
    group_id: int
    shape: Any  # jax_ep._cuda.Shape
    gated: bool = False  # Whether launches pass csrc/runtime/launch_gate.h.
    overlap: bool = dataclasses.field(default_factory=scheduling.overlaps)

    def route_shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        return [each.shape for each in self._route_types(sizes)]

    def plan(self, sizes: Sizes, expert_ids: jax.Array) -> Sequence[jax.Array]:
        route_types = self._route_types(sizes)
        results = [route_types[-1], *[_Result((sizes.num_local_experts,), np.int32)] * 3]
        call = functools.partial(
            self._call,
            "plan",
            sizes=sizes,
            capacity=np.int32(sizes.capacity),
            alignment=np.int32(sizes.alignment),
            batched=sizes.batched,
        )
        if not self._is_latency(sizes):
            routes, *counts = call("", [expert_ids], results)
            return *counts, routes
        if not self.shape.has_halves:
            sent, received, *counts = call("_both", [expert_ids], [route_types[0], *results])
            return *counts, sent, received
        sent, receipt = call("_send", [expert_ids], [route_types[0], _words(RECEIPT_BYTES)])
        received, *counts = call("_receive", [sent, receipt, expert_ids], results)
        return *counts, sent, received

    def dispatch(
        self, sizes: Sizes, routes: Routes, arrays: Sequence[jax.Array], zero_tail: bool
    ) -> Sequence[jax.Array]:
        results = [_Result((sizes.num_rows, *x.shape[1:]), x.dtype) for x in arrays]
        pieces = self._pack(sizes, PackedRow.of(map(_row_bytes, arrays)))
        options = {"pieces": pieces, "zero_tail": zero_tail, "scales": False}
        return self._move("dispatch", sizes, routes, arrays, results, **options)

    def dispatch_scaled(
        self, sizes: Sizes, routes: Routes, x: jax.Array, weights: jax.Array, *rows: jax.Array
    ) -> Sequence[jax.Array]:
        if self._is_latency(sizes):
            return scaling.scale_and_dot(self.dispatch(sizes, routes, [x], True)[0], weights, *rows)
        results = [
            _Result((sizes.num_rows, *x.shape[1:]), x.dtype),
            *[_Result((sizes.num_rows,), np.float32)] * len(rows),
        ]
        pieces = self._pack(sizes, PackedRow.of([_row_bytes(x)]))
        options = {"pieces": pieces, "zero_tail": True, "scales": True}
        return self._move("dispatch", sizes, routes, [x, weights, *rows], results, **options)

    def dispatch_fp8(
        self, sizes: Sizes, routes: Routes, x: jax.Array, zero_tail: bool, power_of_two: bool
    ) -> Sequence[jax.Array]:
        results = [
            _Result((sizes.num_rows, x.shape[1]), fp8.DTYPE),
            _Result((sizes.num_rows, fp8.num_blocks(x.shape[1])), np.float32),
        ]
        pieces = self._pack(sizes, PackedRow.of_fp8(x.shape[1], x.dtype.itemsize))
        options = {"pieces": pieces, "zero_tail": zero_tail, "power_of_two": power_of_two}
        return self._move("dispatch_fp8", sizes, routes, [x], results, **options)

    def combine(
        self,
        sizes: Sizes,
        routes: Routes,
        rows: jax.Array,
        weights: jax.Array | None,
        by_token: jax.Array | None = None,
    ) -> jax.Array:
        result = _Result((sizes.num_tokens, *rows.shape[1:]), rows.dtype)
        # A whole call moves the weights itself, and XLA drops the call that sent them.
        fetches = by_token is not None and not (self._is_latency(sizes) and self.shape.has_halves)
        data = [x for x in (rows, by_token if fetches else weights) if x is not None]
        pieces = self._pack(sizes, PackedRow.of([_row_bytes(rows)]))
        return self._move(
            "combine", sizes, routes, data, result, pieces=pieces, weights_by_token=fetches
        )

    def dispatch_weights(self, sizes: Sizes, routes: Routes, weights: jax.Array) -> jax.Array:
        result = _Result((sizes.num_rows,), np.float32)
        return self._move("dispatch_weights", sizes, routes, [weights], result)

    def collect_weights(self, sizes: Sizes, routes: Routes, values: jax.Array) -> jax.Array:
        result = _Result((sizes.num_tokens, self.config.top_k), np.float32)
        return self._move("collect_weights", sizes, routes, [values], result)

    def _is_latency(self, sizes: Sizes) -> bool:
        return sizes.num_tokens <= self.shape.latency_tokens

    def _route_types(self, sizes: Sizes) -> list[_Result]:
        if self._is_latency(sizes):
            return list(map(_words, self.shape.latency_route_bytes(sizes.num_tokens)))
        return list(
            map(_words, self.shape.throughput_route_bytes(sizes.num_tokens, sizes.num_rows))
        )

    def _pack(self, sizes: Sizes, row: PackedRow) -> NDArray[np.int64]:
        if not self._is_latency(sizes):
            return packing.as_table(packing.for_throughput(row, self.shape, self.shape.has_network))
        return packing.as_table(packing.for_latency(row, self.shape, sizes.num_tokens))

    def _move(
        self,
        name: str,
        sizes: Sizes,
        routes: Routes,
        data: Sequence[jax.Array],
        results: Any,
        **attributes: Any,
    ) -> Any:
        def call(half: str, operands: list[jax.Array], types: Any) -> Any:
            return self._call(name, half, operands, types, sizes=sizes, **attributes)

        if not self._is_latency(sizes):
            return call("", [*routes, *data], results)
        if not self.shape.has_halves:
            return call("_both", [*routes, *data], results)
        # A dispatch reads only what this rank sent, so it can leave before the plan is answered.
        known = routes[:1] if name.startswith("dispatch") else routes
        receipt = call("_send", [*known, *data], _words(RECEIPT_BYTES))
        # It gets the data too, to send them itself if the send half found no buffer free.
        return call("_receive", [*routes, receipt, *data], results)

    def _call(
        self,
        name: str,
        half: str,
        operands: list[jax.Array],
        results: Any,
        *,
        sizes: Sizes,
        **attributes: Any,
    ) -> Any:
        """Both halves get every attribute, so XLA merges two sends only with their receives."""
        target = f"jax_ep_{name}{half}"
        annotations = scheduling.annotations(name, half, self.overlap)
        with jax.named_scope(target), set_xla_metadata(**annotations):
            return jax.ffi.ffi_call(target + "_gated" * self.gated, results)(
                *operands,
                group=np.int64(self.group_id),
                num_tokens=np.int32(sizes.num_tokens),
                num_rows=np.int32(sizes.num_rows),
                **attributes,
            )
