"""The tensors of one decoder layer's MoE block."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_ep._core.checks import is_wide_float
from jax_ep.moe._pretrained.families import Family
from jax_ep.moe._pretrained.files import Files
from jax_ep.moe._pretrained.lazy import Box, Lazy, as_slice

# What comes before a decoder layer's index. Vision towers and draft models have other names.
_LAYERS = r"(?:(?:model|language_model|backbone)\.)*layers\."


class Block:
    """Names are relative to the block's module. It notes which tensors nothing has asked for."""

    def __init__(self, files: Files, family: Family, index: int) -> None:
        self._files, self._prefix = files, _find(files, family, index)
        self.index = index
        owned = tuple(self._prefix + start for start in family.owns)
        self.names = {x.removeprefix(self._prefix) for x in files.holders if x.startswith(owned)}
        self.unused = set(self.names)
        self.on_read: Callable[[int], object] = lambda _: None  # Gets the number of bytes.

    def describe(self, name: str) -> str:
        return f"`{self._prefix}{name}` of {self._files.source}"

    def dtype(self, name: str) -> np.dtype:
        """Unlike `tensor`, this opens the file at once."""
        return self._files.tensor(self._use(name)).dtype

    def plain_dtype(self, name: str) -> np.dtype:
        if not is_wide_float(dtype := self.dtype(name)):
            raise ValueError(
                f"The tensor {self.describe(name)} has the dtype {dtype}, but `quantization_config`"
                " in config.json gives it no such format. Use the model's release in another."
            )
        return dtype

    def tensor(
        self, name: str, shape: tuple[int, ...], dtype: Any, as_bytes: tuple[int, ...] | None = None
    ) -> Lazy:
        """With `as_bytes`, it gives the tensor's bytes in that shape."""
        full_name, given = self._use(name), np.dtype(np.uint8 if as_bytes else dtype)

        def read(box: Box) -> np.ndarray:
            stored = self._files.tensor(full_name)
            if (stored.shape, stored.dtype) != (shape, dtype):
                raise ValueError(
                    f"The tensor {self.describe(name)} is {stored.dtype}{list(stored.shape)}, but "
                    f"config.json and the other tensors call for {np.dtype(dtype)}{list(shape)}. "
                    "Take all files from one release of the model."
                )
            mapped = stored._replace(shape=as_bytes or shape, dtype=given).mapped()
            values = np.array(mapped[tuple(map(as_slice, box))])
            self.on_read(values.nbytes)
            return values

        return Lazy(as_bytes or shape, given, read)

    def plain(self, name: str, shape: tuple[int, ...]) -> Lazy:
        return self.tensor(name, shape, self.plain_dtype(name))

    def check_all_used(self) -> None:
        if self.unused:
            raise ValueError(
                f"Nothing uses the tensor {self.describe(min(self.unused))}, which is one of "
                f"{len(self.unused)} such in its block. The result would not be the model's, so "
                "make a `moe.Layer` yourself and give its `load` the weights."
            )

    def _use(self, name: str) -> str:
        if name not in self.names:
            raise ValueError(
                f"The tensor {self.describe(name)} is missing. Take config.json and the tensors "
                "from one release of the model, in the layout that it was published in."
            )
        self.unused.discard(name)
        return self._prefix + name


def _find(files: Files, family: Family, index: int) -> str:
    """How the names of the block's tensors begin."""
    signs = "|".join(map(re.escape, (family.router, family.stacks[0], "experts.")))
    pattern = re.compile(rf"({_LAYERS}(\d+)\.{re.escape(family.module)})(?:{signs})")
    blocks = {int(found[2]): found[1] for found in map(pattern.match, files.holders) if found}
    if index not in blocks:
        raise ValueError(
            f"Layer {index} of {files.source} is dense or absent: it has no tensor such as "
            f"`layers.{index}.{family.module}{family.router}`. The layers with an MoE block are "
            f"{sorted(blocks)}."
        )
    if (table := blocks[index] + "gate.tid2eid") in files.holders:
        raise ValueError(
            f"Layer {index} of {files.source} chooses experts by a table of token ids, `{table}`, "
            "which jax_ep does not implement. Only the layers with a learnt choice can be loaded."
        )
    return blocks[index]
