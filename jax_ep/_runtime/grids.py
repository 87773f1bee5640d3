"""How many blocks the kernels launch. A block fills an SM."""

from typing import NamedTuple

from jax_ep._core.jax_compat import OVERLAPS_CUSTOM_CALLS

NARROW_SMS = 16  # Enough to keep a NIC busy, and few enough to run beside a GEMM.
_COLLECTIVE_SMS = 32  # NCCL's usual limit of blocks.
_NODE_SMS = 128  # Of a node's ranks together: the fewer they are, the fewer rows wait for a link.


class Gpus(NamedTuple):
    """What all GPUs of a group have at least."""

    num_sms: int
    shared_bytes: int
    are_shared: bool = False  # Whether any serves several ranks, whose kernels must fit together.


class Grids(NamedTuple):
    throughput: int
    latency: int


def choose(wish: int | None, gpus: Gpus, *, ranks: int, nodes: int) -> Grids:
    """`wish` is the user's `num_sms`."""
    if wish:
        return Grids(*[min(wish, gpus.num_sms)] * 2)  # More would only wait their turn.
    # A kernel that waits for a peer must leave room for the collective that the peer may be in.
    half = max(gpus.num_sms // 2, 1)
    wide = min(NARROW_SMS, half) if gpus.are_shared else max(gpus.num_sms - _COLLECTIVE_SMS, half)
    if nodes > 1:
        return Grids(min(NARROW_SMS, wide), wide)
    if OVERLAPS_CUSTOM_CALLS:
        return Grids(min(max(NARROW_SMS, _NODE_SMS // ranks), wide), wide)
    return Grids(wide, wide)
