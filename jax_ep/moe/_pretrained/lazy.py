"""Arrays that are read only where they are sliced, and views of them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Box = tuple[range, ...]  # The positions that are wanted along each axis.


@dataclasses.dataclass(frozen=True, eq=False)
class Lazy:
    """It takes a slice for each axis, and gives a NumPy array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Box], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return self.read(tuple(range(n)[each] for n, each in zip(self.shape, index, strict=True)))

    def whole(self) -> np.ndarray:
        return self.read(tuple(map(range, self.shape)))

    def transposed(self) -> "Lazy":
        """With its last two axes swapped. A vector stays as it is."""
        if len(self.shape) < 2:
            return self
        return Lazy(_swap(self.shape), self.dtype, lambda box: self.read(_swap(box)).mT)

    def take(self, positions: range, axis: int) -> "Lazy":
        def read(box: Box) -> np.ndarray:
            return self.read(_with(box, axis, positions[as_slice(box[axis])]))

        return Lazy(_with(self.shape, axis, len(positions)), self.dtype, read)

    def padded(self, size: int, axis: int) -> "Lazy":
        """With zeros at the end of an axis, up to `size`."""

        def read(box: Box) -> np.ndarray:
            wanted, result = box[axis], np.zeros([*map(len, box)], self.dtype)
            if stored := range(wanted.start, min(wanted.stop, self.shape[axis]), wanted.step):
                start = _with((slice(None),) * len(box), axis, slice(len(stored)))
                result[start] = self.read(_with(box, axis, stored))
            return result

        is_full = size == self.shape[axis]
        return self if is_full else Lazy(_with(self.shape, axis, size), self.dtype, read)


def stack(parts: Sequence[Lazy], axis: int = 0) -> Lazy:
    """As `np.stack`. Only the parts that a slice reaches are read."""
    shape = parts[0].shape
    axis %= len(shape) + 1

    def read(box: Box) -> np.ndarray:
        pieces = [parts[number].read(box[:axis] + box[axis + 1 :]) for number in box[axis]]
        return np.expand_dims(pieces[0], axis) if len(pieces) == 1 else np.stack(pieces, axis)

    return Lazy((*shape[:axis], len(parts), *shape[axis:]), parts[0].dtype, read)


def as_slice(positions: range) -> slice:
    return slice(positions.start, positions.stop, positions.step)


def _swap(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return *values[:-2], values[-1], values[-2]


def _with(values: tuple[Any, ...], axis: int, value: Any) -> tuple[Any, ...]:
    changed = list(values)
    changed[axis] = value
    return tuple(changed)
