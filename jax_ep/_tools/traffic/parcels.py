"""How a row is cut up to travel, as in csrc/protocol/packed_row.h."""

from typing import NamedTuple

from jax_ep._core import fp8
from jax_ep._core.checks import round_up
from jax_ep._runtime.tuning import MAX_SLOT_BYTES
from jax_ep._tools.traffic.case import DTYPE

_VECTOR_BYTES = 16
_SCALE_BYTES = 4


class Parcel(NamedTuple):
    """Some of a row's values, which travel in one slot."""

    values: int
    fp8: bool

    @property
    def parts(self) -> tuple[int, ...]:
        if self.fp8:
            return self.values, _SCALE_BYTES * fp8.num_blocks(self.values)
        return (self.values * DTYPE.itemsize,)

    @property
    def bytes(self) -> int:
        return sum(round_up(part, _VECTOR_BYTES) for part in self.parts)

    def split(self, slot_bytes: int) -> list["Parcel"]:
        if not self.fp8:
            sizes = _pieces(self.values * DTYPE.itemsize, slot_bytes)
            return [Parcel(size // DTYPE.itemsize, False) for size in sizes]
        blocks = (slot_bytes - _VECTOR_BYTES) // (fp8.BLOCK + _SCALE_BYTES)
        most = min(blocks * fp8.BLOCK, MAX_SLOT_BYTES // DTYPE.itemsize)
        return [Parcel(size, True) for size in _pieces(self.values, most)]


def _pieces(size: int, limit: int) -> list[int]:
    count = -(-size // (limit // 128 * 128))
    each = round_up(-(-size // count), 128)
    return [min(each, size - begin) for begin in range(0, size, each)]
