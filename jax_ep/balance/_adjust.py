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
    experts, excess = node[before.argmax()], _excess(before, limit).sum()

    def gain(changed: Placement) -> float:
        if not (slots := (changed != node).sum()):
            return 0
        return (excess - _excess(_totals(changed, loads), limit).sum()) / slots

    options = [_best_swap(node, loads, limit)]
    options += [_best_replica(node, loads, limit, expert) for expert in experts[experts >= 0]]
    best = max(options, key=gain)
    if gain(best) <= (1e-6 * limit) ** 2:  # Also ends cycles of rounding.
        return False
    node[:] = best
    return True


def _excess(totals: Floats, limit: float) -> Floats:
    return np.maximum(totals - limit, 0) ** 2


def _best_swap(node: Placement, loads: Floats, limit: float) -> Placement:
    """The node after the busiest rank has swapped a slot with another rank, if it can."""
    held, changed = _per_replica(node, loads)[0][node], node.copy()
    before = held.sum(1)
    busiest = before.argmax()
    # The axes are: the slot of the busiest rank, the other rank, and its slot.
    shed = held[busiest, :, None, None] - held
    after = _excess(before[busiest] - shed, limit) + _excess(before[:, None] + shed, limit)
    after -= _excess(before, limit)[:, None]
    same = (node[busiest, :, None, None] == node) & (node >= 0)
    after[same.any(2, keepdims=True) | same.any(0)] = np.inf
    if np.isfinite(after.min()):
        ours, other, theirs = np.unravel_index(after.argmin(), after.shape)
        changed[busiest, ours], changed[other, theirs] = node[other, theirs], node[busiest, ours]
    return changed


def _best_replica(node: Placement, loads: Floats, limit: float, expert: int) -> Placement:
    """The node after a spare replica or an empty slot has gone to `expert`, if one can."""
    (each, copies), changed = _per_replica(node, loads), node.copy()
    holds, share = (node == expert).any(1, keepdims=True), loads[expert] / (copies[expert] + 1)
    totals = each[node].sum(1, keepdims=True) + holds * (share - each[expert])
    # An expert that loses a slot puts more on its other ranks.
    raised = _excess(totals + (each / np.maximum(copies - 1, 1))[node], limit)
    raised -= _excess(totals, limit)
    on_others = np.bincount(node.ravel() + 1, raised.ravel())[node + 1] - raised
    after = on_others + _excess(totals - each[node] + share, limit) - _excess(totals, limit)
    after[holds | (copies[node] == 1)] = np.inf
    if np.isfinite(after.min()):
        changed.flat[after.argmin()] = expert
    return changed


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
    parts = np.arange(len(new))
    holds = np.zeros((2, len(new), max(new.max(), old.max()) + 2), np.float32)  # The last is -1.
    for table, placement in zip(holds, (old, new), strict=True):
        table[parts[:, None], placement.reshape(len(new), -1)] = 1
    shared = holds[0, :, :-1] @ holds[1, :, :-1].T
    order, is_free = np.full(len(new), -1), np.ones(len(new), bool)
    for count in np.unique(shared)[::-1]:
        for theirs in parts[order < 0]:
            if (fits := is_free & (shared[theirs] == count)).any():
                order[theirs] = fits.argmax()
                is_free[order[theirs]] = False
    return new[order]
