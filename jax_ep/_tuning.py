"""The kernels' settings. They change speed, never results."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

DEFAULT_NUM_SMS = 16
MAX_SLOT_BYTES = 16 * 1024  # As kMaxSlotBytes. Wider rows travel in pieces.


@dataclasses.dataclass(frozen=True)
class Tuning:
    # Each SM has one ring. Together they must hold what is in flight on the link (its bandwidth
    # times the delay until a credit returns), and should be small enough to stay in L2.
    dispatch_slots: int = 8
    combine_slots: int = 16
    bulk_copies: bool = True  # False forces the vector path that sm_80 takes.
    calls_made: int = 0  # Where the call counter starts.

    def ring_bytes(self, row_bytes: int) -> tuple[int, int]:
        """For dispatch and for combine. Any ring can take a few of the widest slots."""
        slot = min(max(-(-row_bytes // 128) * 128, MAX_SLOT_BYTES // 2), MAX_SLOT_BYTES)
        return self.dispatch_slots * slot, self.combine_slots * slot


_current = contextvars.ContextVar("jax_ep.tuning", default=Tuning())  # noqa: B039 (it is frozen)


def current() -> Tuning:
    return _current.get()


@contextlib.contextmanager
def override(**changes: Any) -> Iterator[None]:
    """Changes the settings of groups made inside the block."""
    token = _current.set(dataclasses.replace(current(), **changes))
    try:
        yield
    finally:
        _current.reset(token)
