"""How many blocks the kernels launch. A block fills an SM."""

from typing import NamedTuple

NARROW_SMS = 16  # Enough to keep a NIC busy, and few enough to run beside a GEMM.
_COLLECTIVE_SMS = 32  # NCCL's usual limit of blocks.


class Gpus(NamedTuple):
    """The GPUs of a group. Each size is the minimum over them."""

    num_sms: int
    shared_bytes: int
    ranks: int = 1  # The most ranks on one GPU. Their kernels must be resident together.


class Grids(NamedTuple):
    throughput: int
    latency: int


def choose(requested: int | None, gpus: Gpus, *, overlaps: bool, has_peers: bool = True) -> Grids:
    """`requested` is the user's `num_sms`. With `overlaps`, other work may run beside a call."""
    if requested:
        return Grids(*[min(requested, gpus.num_sms)] * 2)  # More would only wait their turn.
    # A kernel that waits for a peer must leave room for the collective that the peer may be in.
    half = max(gpus.num_sms // 2, 1)
    wide = min(NARROW_SMS, half) if gpus.ranks > 1 else max(gpus.num_sms - _COLLECTIVE_SMS, half)
    if overlaps:
        return Grids(min(NARROW_SMS, wide), wide)
    return Grids(wide if has_peers or gpus.ranks > 1 else gpus.num_sms, wide)


def beside_products(num_sms: int) -> int:
    """The quarter of the SMs, in pairs, that a product yields. Fewer would not fill NVLink."""
    return max(num_sms // 8, 1) * 2
