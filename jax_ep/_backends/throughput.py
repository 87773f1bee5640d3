"""The throughput protocol. Rows stream through rings, and each operation is one custom call."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_ep._backends import Routes, packing
from jax_ep._backends.packing import PackedRow
from jax_ep._backends.protocol import Result, TransferProtocol, words
from jax_ep._backends.targets import Target


class Throughput(TransferProtocol):
    scales_rows = True

    def route_types(self) -> list[Result]:
        sizes = self.shape.throughput_route_bytes(self.sizes.num_tokens, self.sizes.num_rows)
        return list(map(words, sizes))

    def split(self, row: PackedRow) -> list[PackedRow]:
        return packing.for_throughput(row, self.shape, self.shape.has_network)

    def plan(
        self, expert_ids: jax.Array, counts: Sequence[Result], **attributes: Any
    ) -> Sequence[jax.Array]:
        target, results = Target("plan", "throughput"), [*self.route_types(), *counts]
        routes, *counted = self._call(target, [expert_ids], results, **attributes)
        return *counted, routes

    def move(
        self,
        operation: str,
        routes: Routes,
        data: Sequence[jax.Array],
        results: Sequence[Result],
        **attributes: Any,
    ) -> Sequence[jax.Array]:
        return self._call(Target(operation, "throughput"), [*routes, *data], results, **attributes)
