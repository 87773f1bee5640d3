"""How a token's rows are cut and packed to fit a slot. The kernels launch once for each packed row.

The handlers get the result as a table: see `Piece` in csrc/protocol/packed_row.h.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_ep._core import fp8
from jax_ep._core.checks import round_up
from jax_ep._core.constants import LINE_BYTES, MAX_FIELDS, MAX_SLOT_BYTES, SCALE_BLOCK, VECTOR_BYTES
from jax_ep._runtime.tuning import Buffers


class Piece(NamedTuple):
    """Some bytes of the rows of one of a call's results."""

    array: int
    begin: int
    bytes: int


class PackedRow(NamedTuple):
    pieces: tuple[Piece, ...]
    quantized_from: int = 0  # The input's element size, if the pieces are FP8 values and scales.

    @classmethod
    def of(cls, widths: Iterable[int]) -> "PackedRow":
        """Whole rows of so many bytes, whether or not they fit a slot."""
        return cls(tuple(Piece(array, 0, width) for array, width in enumerate(widths)))

    @classmethod
    def of_fp8(cls, count: int, itemsize: int, begin: int = 0) -> "PackedRow":
        scales = Piece(1, fp8.scale_bytes(begin), fp8.scale_bytes(count))
        return cls((Piece(0, begin, count), scales), itemsize)

    @property
    def bytes(self) -> int:
        return sum(round_up(piece.bytes, VECTOR_BYTES) for piece in self.pieces)

    def split(self, slot_bytes: int) -> list["PackedRow"]:
        """The same bytes, in order. No packed row holds two pieces of one array."""
        if itemsize := self.quantized_from:
            blocks = (slot_bytes - VECTOR_BYTES) // (SCALE_BLOCK + fp8.scale_bytes(SCALE_BLOCK))
            most = min(blocks * SCALE_BLOCK, MAX_SLOT_BYTES // itemsize)  # The input must fit too.
            return [self.of_fp8(p.bytes, itemsize, p.begin) for p in _cut(self.pieces[0], most)]
        rows: list[PackedRow] = []
        for whole in self.pieces:
            for piece in _cut(whole, slot_bytes):
                joins = rows and piece.begin == whole.begin and len(rows[-1].pieces) < MAX_FIELDS
                joins = joins and rows[-1].bytes + piece.bytes <= slot_bytes
                rows.append(PackedRow((*(rows.pop().pieces if joins else ()), piece)))
        return rows


def for_throughput(row: PackedRow, buffers: Buffers, has_network: bool) -> list[PackedRow]:
    return row.split(buffers.row_bytes if has_network else MAX_SLOT_BYTES)


def for_latency(row: PackedRow, buffers: Buffers, num_tokens: int) -> list[PackedRow]:
    """Fewer tokens leave room for wider rows. A send half sends only the first packed row."""
    room = buffers.row_bytes * buffers.latency_tokens // num_tokens
    return row.split(min(MAX_SLOT_BYTES, room // LINE_BYTES * LINE_BYTES))


def as_table(rows: Sequence[PackedRow]) -> NDArray[np.int64]:
    pieces = [(number, *piece) for number, row in enumerate(rows) for piece in row.pieces]
    return np.array(pieces, np.int64).ravel()


def _cut(whole: Piece, limit: int) -> list[Piece]:
    """The fewest pieces of at most `limit`, a multiple of `LINE_BYTES`, of about equal size."""
    count = -(-whole.bytes // limit)
    each = round_up(-(-whole.bytes // count), LINE_BYTES)
    starts = range(0, whole.bytes, each)
    return [Piece(whole.array, whole.begin + at, min(each, whole.bytes - at)) for at in starts]
