"""The latency protocol. A buffer holds a whole call, which sends one message to every rank.

The routes are two arrays: what this rank sent, and what it received.
"""

from collections.abc import Sequence

import jax

from jax_ep._backends import Routes, packing
from jax_ep._backends.packing import PackedRow
from jax_ep._backends.protocol import Operation, Result, TransferProtocol, words
from jax_ep._backends.targets import Phase
from jax_ep._core.constants import RECEIPT_BYTES

_RECEIPT = words(RECEIPT_BYTES)


class Latency(TransferProtocol):
    """One custom call both sends and receives."""

    name = "latency"

    def route_types(self) -> list[Result]:
        return list(map(words, self.shape.latency_route_bytes(self.sizes.num_tokens)))

    def split(self, row: PackedRow) -> list[PackedRow]:
        return packing.for_latency(row, self.shape, self.sizes.num_tokens)


class LatencyInHalves(Latency):
    """One custom call sends and another receives, so that other work can run between them.

    The receive half gets the data too, and sends them itself if the send half found no buffer
    free. Both get every attribute, so that XLA merges two sends only along with their receives.
    """

    fetches_weights = False

    def plan(self, op: Operation) -> Sequence[jax.Array]:
        sent_type, received_type = self.route_types()
        sent, receipt = self._call(op, Phase.SEND, [], [sent_type, _RECEIPT])
        types = [received_type, *op.results]
        received, *results = self._call(op, Phase.RECEIVE, [sent, receipt], types)
        return *results, sent, received

    def move(self, op: Operation, routes: Routes) -> Sequence[jax.Array]:
        # A dispatch reads only what this rank sent, so it can leave before the plan is received.
        needed = routes[:1] if op.name.startswith("dispatch") else routes
        (receipt,) = self._call(op, Phase.SEND, needed, [_RECEIPT])
        return self._call(op, Phase.RECEIVE, [*routes, receipt], op.results)
