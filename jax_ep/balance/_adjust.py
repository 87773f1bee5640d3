"""Brings the placement in use near a fresh one's balance, in few changes."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Placement = NDArray[np.int32]

_SLACK = 1.01  # Of the busiest rank, over that of a fresh placement.


def adjust(
    previous: Placement, fresh: Placement, loads: Floats, nodes: int, group_size: int
) -> Placement:
    """If small steps do not get there, it reorders `fresh` to keep what it can."""
    limit = _SLACK * _totals(fresh, loads).max()
    reordered = _reorder(fresh, previous, nodes)
    if not _keeps_the_rules(previous, fresh, nodes, group_size):
        return reordered
    placement, most = previous.copy(), (reordered != previous).sum()
    by_node = placement.reshape(nodes, -1, placement.shape[1])
    for node in by_node:
        while _totals(node, loads).max() > limit:
            if (placement != previous).sum() >= most or not _step(node, loads, limit):
                return reordered
    return placement if (placement != previous).sum() <= most else reordered


def _per_replica(placement: Placement, loads: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """Each expert's load on one replica, and its replicas. The last, for -1, has no load."""
    copies = np.bincount(placement[placement >= 0], minlength=len(loads) + 1)
    return np.append(loads, 0) / np.maximum(copies, 1), copies


def _totals(placement: Placement, loads: Floats) -> Floats:
    return _per_replica(placement, loads)[0][placement].sum(1)


def _keeps_the_rules(previous: Placement, fresh: Placement, nodes: int, group_size: int) -> bool:
    """Those of `place`: every expert has a slot, no rank has one twice, and groups stay whole."""
    ordered = np.sort(previous)
    is_repeated = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    groups = [np.unique(node[node >= 0] // group_size) for node in previous.reshape(nodes, -1)]
    return (
        set(fresh.flat) - {-1} == set(previous.flat) - {-1}
        and not is_repeated.any()
        and len(every := np.concatenate(groups)) == len(set(every))
    )


def _step(node: Placement, loads: Floats, limit: float) -> bool:
    """Relieves the busiest rank, by the change that does the most for each slot that it takes."""
    before = _totals(node, loads)
    busiest = int(before.argmax())

    def excess(totals: Floats) -> Floats:
        return np.maximum(totals - limit, 0) ** 2

    def gain(changed: Placement) -> float:
        return (excess(before).sum() - excess(_totals(changed, loads)).sum()) / (
            changed != node
        ).sum()

    # Swaps. The axes are: the slot of the busiest rank, the other rank, and its slot.
    each, copies = _per_replica(node, loads)
    shed = each[node[busiest], None, None] - each[node]
    after = excess(before[busiest] - shed) + excess(before[:, None] + shed)
    after -= excess(before)[:, None]
    same = (node[busiest, :, None, None] == node) & (node >= 0)
    after[same.any(2, keepdims=True) | same.any(0)] = np.inf
    ours, other, theirs = np.unravel_index(after.argmin(), after.shape)
    swapped = node.copy()
    swapped[busiest, ours], swapped[other, theirs] = node[other, theirs], node[busiest, ours]
    options = [swapped] if np.isfinite(after.min()) and (swapped != node).any() else []

    # A spare replica, or an empty slot, goes to one of the busiest rank's experts.
    for rank, slot in np.argwhere((copies[node] > 1) | (node < 0)):
        for expert in np.setdiff1d(node[busiest], [-1, *node[rank]]):
            options.append(changed := node.copy())
            changed[rank, slot] = expert

    best = max(options, key=gain, default=None)
    if best is None or gain(best) <= (1e-6 * limit) ** 2:  # Also ends cycles of rounding.
        return False
    node[:] = best
    return True


def _reorder(fresh: Placement, previous: Placement, nodes: int) -> Placement:
    """Nodes, their ranks and a rank's slots may each come in any order."""
    shape = nodes, -1, fresh.shape[1]
    new, old = fresh.reshape(shape), previous.reshape(shape)
    result = []
    for new_node, old_node in zip(_match(new, old), old, strict=True):
        for experts, held in zip(_match(new_node, old_node), old_node, strict=True):
            stays = np.isin(held, experts[experts >= 0])
            stays[np.setdiff1d(range(len(held)), np.unique(held, return_index=True)[1])] = False
            result.append(row := held.copy())
            row[~stays] = experts[~np.isin(experts, held[stays])]
    return np.array(result)


def _match(new: Placement, old: Placement) -> Placement:
    """Orders the parts of `new`, greedily, so that each shares most with the same part of `old`."""
    experts = np.arange(new.max() + 1)
    holds = [np.array([np.isin(experts, part) for part in each], float) for each in (old, new)]
    shared, order = holds[0] @ holds[1].T, np.zeros(len(new), np.intp)
    for _ in order:
        theirs, ours = np.unravel_index(shared.argmax(), shared.shape)
        order[theirs], shared[theirs], shared[:, ours] = ours, -1, -1
    return new[order]
