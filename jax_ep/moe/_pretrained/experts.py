"""A block's MLPs, as lazy arrays in the shapes that `Layer.load` takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_ep.moe._layout import SCALES
from jax_ep.moe._pretrained.block import Block
from jax_ep.moe._pretrained.families import Family
from jax_ep.moe._pretrained.formats import Format
from jax_ep.moe._pretrained.lazy import Lazy, stack

Matrix = dict[str, Lazy]  # Its values [..., out, in] under "", and any scales under SCALES.


class MLP(NamedTuple):
    arrays: dict[str, Lazy]
    quantized: str | bool
    width: int  # With any padding.


class Reader(NamedTuple):
    block: Block
    family: Family
    formats: Sequence[Format]

    def routed(self, experts: int, hidden: int, width: int) -> MLP:
        if not any(name.startswith(self.family.stacks) for name in self.block.names):
            return self._by_module([f"experts.{e}" for e in range(experts)], hidden, width, True)
        (first, second), halves = self.family.stacks, len(self.family.projections) - 1
        format = self._format(first)
        if format and halves == 2 and width % format.block[0]:
            raise ValueError(
                f"The tensor {self.block.describe(first)} has blocks of {format.block[0]} across "
                f"a gate and an up projection of {width}. Use a release with experts one by one."
            )
        gate_up = self._stacked(first, (experts, halves * width, hidden), format)
        down = self._stacked(second, (experts, hidden, width), format)
        parts = {ending: self._halves(x, -2) for ending, x in gate_up.items()}
        matrices = [{ending: parts[ending][half] for ending in parts} for half in range(halves)]
        return _assemble([*matrices, down], format, width)

    def shared(self, hidden: int, width: int) -> MLP:
        return self._by_module([self.family.shared], hidden, width, False)

    def biases(self, experts: int, hidden: int, width: int) -> dict[str, Lazy]:
        first, second = (name + "_bias" for name in self.family.stacks)
        gate_up = stack(self._halves(self.block.plain(first, (experts, 2 * width)), -1), -2)
        return {"gate_up_bias": gate_up, "down_bias": self.block.plain(second, (experts, hidden))}

    def _by_module(self, modules: list[str], hidden: int, width: int, stacks: bool) -> MLP:
        projections, matrices = self.family.projections, []
        format = self._format(f"{modules[0]}.{projections[0]}.weight")
        for projection in projections:
            shape = (hidden, width) if projection == projections[-1] else (width, hidden)
            names = [f"{module}.{projection}.weight" for module in modules]
            each = [self._matrix(name, shape, format, like=names[0]) for name in names]
            matrices.append(
                {x: stack([m[x] for m in each]) for x in each[0]} if stacks else each[0]
            )
        return _assemble(matrices, format, width)

    def _stacked(self, name: str, shape: tuple[int, int, int], format: Format | None) -> Matrix:
        if self.family.is_in_out and not format:
            return {"": self.block.plain(name, (shape[0], shape[2], shape[1])).transposed()}
        return self._matrix(name, shape, format, like=name)

    def _halves(self, array: Lazy, axis: int) -> list[Lazy]:
        every, count = range(array.shape[axis]), len(self.family.projections) - 1
        if self.family.alternates:
            return [array.take(every[half::count], axis) for half in range(count)]
        size = len(every) // count
        return [array.take(every[half * size :][:size], axis) for half in range(count)]

    def _format(self, name: str) -> Format | None:
        """A quantised model leaves some matrices plain."""
        for format in self.formats:
            values = _fill(format.values, name)
            if values in self.block.names and self.block.dtype(values) == format.dtype:
                return format
        return None

    def _matrix(
        self, name: str, shape: tuple[int, ...], format: Format | None, like: str
    ) -> Matrix:
        """The dtypes are those of `like`, so no file is opened for another process's expert."""
        block, (*outer, out, inner) = self.block, shape
        if format is None:
            return {"": block.tensor(name, shape, block.plain_dtype(like))}
        block.unused -= {_fill(each, name) for each in format.ignored}
        per_item, *item = format.packed or (1,)
        stored = *outer, out, inner // per_item, *item
        as_bytes = (*outer, out, inner // 2) if format.packed else None
        scales = next((x for x in format.scales if _fill(x, like) in block.names), format.scales[0])
        grid = (
            *outer,
            math.ceil(out / format.block[0]),
            math.ceil(inner / (format.block[1] or inner)),
        )
        return {
            "": block.tensor(_fill(format.values, name), stored, format.dtype, as_bytes),
            SCALES: block.tensor(_fill(scales, name), grid, block.dtype(_fill(scales, like))),
        }


def _assemble(matrices: list[Matrix], format: Format | None, width: int) -> MLP:
    """The gate and the up projection become the halves of `gate_up`."""
    *first, down = matrices
    if format and len(first) == 2 and width % format.block[0]:
        # The up projection's blocks start at its first row, so the gate must fill its last one.
        width += -width % format.block[0]
        first = [each | {"": each[""].padded(width, -2)} for each in first]
        down = down | {"": down[""].padded(width, -1)}
    arrays = {}
    for ending in down:
        *halves, arrays["down" + ending] = (
            each[ending] if format else each[ending].transposed() for each in (*first, down)
        )
        is_gated = len(halves) == 2
        arrays["gate_up" + ending] = stack(halves, -3 if format else -2) if is_gated else halves[0]
    return MLP(arrays, format.name if format else False, width)


def _fill(pattern: str, name: str) -> str:
    return pattern.format(name, name.rpartition(".")[0])
