"""The throughput protocol. Rows stream through rings, and each operation is one custom call."""

from jax_ep._backends import packing
from jax_ep._backends.packing import PackedRow
from jax_ep._backends.protocol import Result, TransferProtocol, words


class Throughput(TransferProtocol):
    name = "throughput"
    scales_rows = True

    def route_types(self) -> list[Result]:
        sizes = self.shape.throughput_route_bytes(self.sizes.num_tokens, self.sizes.num_rows)
        return list(map(words, sizes))

    def split(self, row: PackedRow) -> list[PackedRow]:
        return packing.for_throughput(row, self.shape, self.shape.has_network)
