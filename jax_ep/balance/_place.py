"""Chooses a placement, on the host."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jax_ep._core.checks import check_ranks_per_node, positive_int
from jax_ep.balance._adjust import adjust
from jax_ep.balance._slots import check_placement_dtype

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]


def place(
    loads: ArrayLike,
    *,
    num_ranks: int,
    slots_per_rank: int,
    ranks_per_node: int | None = None,
    experts_per_group: int = 1,
    previous: ArrayLike | None = None,
) -> NDArray[np.int32]:
    """Gives every expert a slot, and the spare slots to the busiest, so that the ranks are even.

    It runs on the host. Every process must pass the same loads, and then gets the same placement.

    Args:
        loads: [experts]: how often each was chosen, on any scale.
        num_ranks: R.
        slots_per_rank: S. R * S must be at least the number of experts.
        ranks_per_node: With `experts_per_group`, the ranks within which a group stays.
        experts_per_group: For a group-limited router. Each run of so many experts stays on one
            node, replicas included, so that a token visits no more nodes than it chose groups.
        previous: The placement in use. Its slots change only until the busiest rank is
            within 1% of a fresh placement's.

    Returns:
        int32[R, S]: the expert in each slot. No rank holds an expert twice, so a rank with more
        slots than there are experts to choose from has -1 in the rest.
    """
    shares = _shares(loads)
    ranks = positive_int("num_ranks", num_ranks)
    slots = positive_int("slots_per_rank", slots_per_rank)
    group_size = positive_int("experts_per_group", experts_per_group)
    if ranks * slots < len(shares):
        raise ValueError(
            f"{ranks} ranks with `slots_per_rank={slots}` cannot hold {len(shares)} experts. "
            f"Use at least {-(-len(shares) // ranks)}."
        )
    nodes = _count_nodes(len(shares), ranks, ranks_per_node, group_size)

    groups = np.arange(len(shares)).reshape(-1, group_size)
    placement = np.full((nodes, ranks // nodes, slots), -1, np.int32)
    for node, chosen in enumerate(_spread(shares[groups].sum(1), nodes, len(groups) // nodes)):
        experts = groups[chosen].ravel()
        used = min(slots, len(experts))
        placement[node, :, :used] = experts[_spread(shares[experts], ranks // nodes, used)]
    fresh = placement.reshape(ranks, slots)
    if previous is None:
        return fresh
    return adjust(
        _as_placement(previous, fresh.shape, len(shares)), fresh, shares, nodes, group_size
    )


def _spread(loads: Floats, bins: int, size: int) -> Ints:
    """Fills [bins, size] with items: each at least once, and at most once in a bin."""
    copies = np.ones(len(loads), np.intp)
    for _ in range(bins * size - len(loads)):
        copies[np.argmax(np.where(copies < bins, loads / copies, -1))] += 1
    each = loads / copies
    order = np.argsort(-each, kind="stable")
    # Dealt like cards. An item's copies are neighbours in the deck, so they reach different bins.
    table = np.repeat(order, copies[order]).reshape(size, bins).T.copy()
    while sum(_trade(table, each, row) for row in range(bins)):
        pass
    return np.sort(table)


def _trade(table: Ints, loads: Floats, row: int) -> bool:
    """Makes the swap with another row that most lowers the sum of squared totals, if any does."""
    held = loads[table]
    totals = held.sum(1)
    # The axes are: the place in this row, the other row, and the place in that one.
    shed = held[row, :, None, None] - held
    gain = shed * ((totals[row] - totals)[:, None] - shed)
    same = table[row, :, None, None] == table
    gain[same.any(2, keepdims=True) | same.any(0)] = 0
    ours, other, theirs = np.unravel_index(np.argmax(gain), gain.shape)
    if gain[ours, other, theirs] <= (1e-4 * totals.mean()) ** 2:  # Also ends cycles of rounding.
        return False
    table[row, ours], table[other, theirs] = table[other, theirs], table[row, ours]
    return True


def _shares(value: ArrayLike) -> Floats:
    loads = np.asarray(value, np.float64)
    if loads.ndim != 1 or not loads.size:
        raise ValueError(
            f"`loads` has shape {loads.shape}, but must have one number for each expert. "
            "Sum over the ranks, and place each layer in a call of its own."
        )
    if len(wrong := np.flatnonzero(~np.isfinite(loads) | (loads < 0))):
        raise ValueError(
            f"`loads[{wrong[0]}]` is {loads[wrong[0]]}, but a load must be finite and at least 0. "
            "Count how often each expert was chosen."
        )
    return loads / loads.max() if loads.any() else np.ones_like(loads)


def _as_placement(value: ArrayLike, shape: tuple[int, ...], experts: int) -> NDArray[np.int32]:
    previous = np.asarray(value)
    check_placement_dtype("previous", previous)
    if previous.shape != shape:
        raise ValueError(
            f"`previous` has shape {previous.shape}, but `num_ranks` and `slots_per_rank` make "
            f"{shape}. Leave it out when either changes."
        )
    if len(wrong := previous[(previous < -1) | (previous >= experts)]):
        raise ValueError(
            f"`previous` holds {wrong[0]}, but `loads` has experts 0 to {experts - 1}, and -1 is "
            "an empty slot. Pass the loads of experts, not of slots."
        )
    return previous.astype(np.int32)


def _count_nodes(experts: int, ranks: int, ranks_per_node: int | None, group_size: int) -> int:
    """The nodes that bind the placement. Without groups none does: even ranks make even nodes."""
    check_ranks_per_node(ranks_per_node, ranks)
    if group_size == 1:
        return 1
    if ranks_per_node is None:
        raise ValueError(
            f"`experts_per_group={group_size}` keeps each group on one node, but the nodes are "
            "not known. Pass `ranks_per_node` too."
        )
    nodes = ranks // ranks_per_node
    if experts % (group_size * nodes):
        raise ValueError(
            f"{experts} experts in groups of {group_size} cannot be dealt equally to {nodes} "
            "nodes. Raise `ranks_per_node`, so that a group spans several real nodes, or leave "
            "out `experts_per_group`."
        )
    return nodes
