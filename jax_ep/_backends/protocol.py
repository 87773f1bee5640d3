"""What the cuda back end asks of a protocol, which turns one operation into custom calls."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from jax_ep._backends import Routes, scheduling
from jax_ep._backends.packing import PackedRow
from jax_ep._backends.targets import Phase, ProtocolName, Target
from jax_ep._core.config import Sizes

Result = jax.ShapeDtypeStruct


def words(num_bytes: int) -> Result:
    return Result((num_bytes // 4,), np.int32)


class Operation(NamedTuple):
    """An operation's own arguments, as csrc/ffi/operations.h binds them. The routes are apart."""

    name: str
    operands: Sequence[jax.Array]
    results: Sequence[Result]
    attributes: Mapping[str, Any]
    in_place: bool = False  # Whether the first result overwrites the last operand.


@dataclasses.dataclass(frozen=True)
class TransferProtocol(abc.ABC):
    """One group's calls of one size. By default, each operation is one custom call."""

    group_id: int  # This and the next three are as in `CudaBackend`.
    shape: Any
    gated: bool
    overlap: bool
    sizes: Sizes

    name: ClassVar[ProtocolName]
    scales_rows = False  # Whether its dispatch can scale the rows as it writes them.
    fetches_weights = True  # Whether its combine can take the weights as [T, K].

    @abc.abstractmethod
    def route_types(self) -> list[Result]: ...

    @abc.abstractmethod
    def split(self, row: PackedRow) -> list[PackedRow]:
        """Cuts the row to fit the protocol's slots."""

    def plan(self, op: Operation) -> Sequence[jax.Array]:
        """Returns the operation's results, followed by the routes."""
        types = self.route_types()
        results = self._call(op, Phase.BOTH, [], [*types, *op.results])
        return *results[len(types) :], *results[: len(types)]

    def move(self, op: Operation, routes: Routes) -> Sequence[jax.Array]:
        """Runs any operation other than `plan`."""
        return self._call(op, Phase.BOTH, routes, op.results)

    def _call(
        self, op: Operation, phase: Phase, leading: Sequence[jax.Array], results: Sequence[Result]
    ) -> Sequence[jax.Array]:
        target = Target(op.name, self.name, phase)
        annotations = scheduling.annotations(target, self.overlap)
        aliases = {len(leading) + len(op.operands) - 1: 0} if op.in_place else {}
        name = target.name + "_gated" * self.gated
        with jax.named_scope(target.name), set_xla_metadata(**annotations):
            return jax.ffi.ffi_call(name, results, input_output_aliases=aliases)(
                *leading,
                *op.operands,
                group=np.int64(self.group_id),
                num_tokens=np.int32(self.sizes.num_tokens),
                num_rows=np.int32(self.sizes.num_rows),
                **op.attributes,
            )
