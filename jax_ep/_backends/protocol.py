"""What the cuda back end asks of a protocol, which turns one operation into custom calls."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from jax_ep._backends import Routes, scheduling
from jax_ep._backends.packing import PackedRow
from jax_ep._backends.targets import Target
from jax_ep._core.config import Sizes

Result = jax.ShapeDtypeStruct


def words(num_bytes: int) -> Result:
    return Result((num_bytes // 4,), np.int32)


@dataclasses.dataclass(frozen=True)
class TransferProtocol(abc.ABC):
    """One group's calls of one size. The first four fields are those of `CudaBackend`."""

    group_id: int
    shape: Any
    gated: bool
    overlap: bool
    sizes: Sizes

    scales_rows = False  # Whether its dispatch can scale the rows as it writes them.
    fetches_weights = True  # Whether its combine can take the weights as [T, K].

    @abc.abstractmethod
    def route_types(self) -> list[Result]: ...

    @abc.abstractmethod
    def split(self, row: PackedRow) -> list[PackedRow]:
        """Cuts the row to fit the protocol's slots."""

    @abc.abstractmethod
    def plan(
        self, expert_ids: jax.Array, counts: Sequence[Result], **attributes: Any
    ) -> Sequence[jax.Array]:
        """Returns the counts, followed by the routes."""

    @abc.abstractmethod
    def move(
        self,
        operation: str,
        routes: Routes,
        data: Sequence[jax.Array],
        results: Sequence[Result],
        **attributes: Any,
    ) -> Sequence[jax.Array]:
        """Runs any operation other than `plan`."""

    def _call(
        self,
        target: Target,
        operands: Sequence[jax.Array],
        results: Sequence[Result],
        **attributes: Any,
    ) -> Sequence[jax.Array]:
        annotations = scheduling.annotations(target, self.overlap)
        with jax.named_scope(target.name), set_xla_metadata(**annotations):
            return jax.ffi.ffi_call(target.name + "_gated" * self.gated, results)(
                *operands,
                group=np.int64(self.group_id),
                num_tokens=np.int32(self.sizes.num_tokens),
                num_rows=np.int32(self.sizes.num_rows),
                **attributes,
            )
