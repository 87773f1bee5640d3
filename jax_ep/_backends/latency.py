"""The latency protocol. A buffer holds a whole call, which sends one message to every rank.

The routes are two arrays: what this rank sent, and what it received.
"""

from collections.abc import Sequence
from typing import Any

import jax

from jax_ep._backends import Routes, packing
from jax_ep._backends.packing import PackedRow
from jax_ep._backends.protocol import Result, TransferProtocol, words
from jax_ep._backends.targets import Phase, Target
from jax_ep._core.constants import RECEIPT_BYTES

_RECEIPT = words(RECEIPT_BYTES)


class Latency(TransferProtocol):
    """One custom call both sends and receives."""

    def route_types(self) -> list[Result]:
        return list(map(words, self.shape.latency_route_bytes(self.sizes.num_tokens)))

    def split(self, row: PackedRow) -> list[PackedRow]:
        return packing.for_latency(row, self.shape, self.sizes.num_tokens)

    def plan(
        self, expert_ids: jax.Array, counts: Sequence[Result], **attributes: Any
    ) -> Sequence[jax.Array]:
        target, results = Target("plan", "latency"), [*self.route_types(), *counts]
        sent, received, *counted = self._call(target, [expert_ids], results, **attributes)
        return *counted, sent, received

    def move(
        self,
        operation: str,
        routes: Routes,
        data: Sequence[jax.Array],
        results: Sequence[Result],
        **attributes: Any,
    ) -> Sequence[jax.Array]:
        return self._call(Target(operation, "latency"), [*routes, *data], results, **attributes)


class LatencyInHalves(Latency):
    """One custom call sends and another receives, so that other work can run between them.

    The receive half gets the data too, and sends them itself if the send half found no buffer
    free. Both get every attribute, so that XLA merges two sends only along with their receives.
    """

    fetches_weights = False

    def plan(
        self, expert_ids: jax.Array, counts: Sequence[Result], **attributes: Any
    ) -> Sequence[jax.Array]:
        send, receive = _halves("plan")
        sent_type, received_type = self.route_types()
        sent, receipt = self._call(send, [expert_ids], [sent_type, _RECEIPT], **attributes)
        received, *counted = self._call(
            receive, [sent, receipt, expert_ids], [received_type, *counts], **attributes
        )
        return *counted, sent, received

    def move(
        self,
        operation: str,
        routes: Routes,
        data: Sequence[jax.Array],
        results: Sequence[Result],
        **attributes: Any,
    ) -> Sequence[jax.Array]:
        send, receive = _halves(operation)
        # A dispatch reads only what this rank sent, so it can leave before the plan is received.
        needed = routes[:1] if operation.startswith("dispatch") else routes
        (receipt,) = self._call(send, [*needed, *data], [_RECEIPT], **attributes)
        return self._call(receive, [*routes, receipt, *data], results, **attributes)


def _halves(operation: str) -> tuple[Target, Target]:
    return Target(operation, "latency", Phase.SEND), Target(operation, "latency", Phase.RECEIVE)
