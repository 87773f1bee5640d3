"""Tells a slow link, uneven loads and a late rank apart, by the kernels' counters.

The counters are those of a loop of `plan` and `dispatch`. No rank finishes a plan before all have
begun it, so lateness is spent there, and waits for rows in `dispatch` are the links' own.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_NOTABLE = 0.2  # Of the loop's time, or of the mean load.
_SLOW = 2.5  # Times the wait on the other links.


class Evidence(NamedTuple):
    arrival: NDArray[np.float64]  # [waiting rank, peer], as shares of the loop's time.
    rows: NDArray[np.float64]
    loads: NDArray[np.int64]  # [rank, local expert]
    ranks_per_node: int


def find(evidence: Evidence) -> list[dict[str, Any]]:
    """A slow link or a heavy load makes a rank late too, and is then the cause."""
    link, load = _slow_link(evidence), _heavy_load(evidence)
    late = None if link else _late_rank(evidence)
    return [each for each in (link, load, late) if each]


def _slow_link(evidence: Evidence) -> dict[str, Any] | None:
    """Between nodes. Within one, a rank's warps always wait for some row, so waits tell nothing."""
    nodes = np.arange(len(evidence.rows)) // evidence.ranks_per_node
    waits = np.where(nodes[:, None] != nodes, evidence.rows, 0)
    target, source = map(int, np.unravel_index(waits.argmax(), waits.shape))
    # Other ranks' longest waits, since a rank often finds all but its last message there.
    others = np.delete(waits.max(1), target)
    worst, usual = waits[target, source], float(np.median(others)) if others.size else 0.0
    if worst < _SLOW * usual or worst - usual < _NOTABLE:
        return None
    text = (
        f"The link from rank {source} to rank {target} is slow: rank {target} waits for its rows "
        f"{worst:.0%} of the time, and other ranks {usual:.0%}. Test it with `jax-ep doctor`."
    )
    return {"cause": "slow link", "ranks": [source, target], "text": text}


def _heavy_load(evidence: Evidence) -> dict[str, Any] | None:
    loads = evidence.loads.sum(1)
    rank = int(loads.argmax())
    if loads[rank] <= (1 + _NOTABLE) * loads.mean():
        return None
    expert = rank * evidence.loads.shape[1] + int(evidence.loads[rank].argmax())
    text = (
        f"The load is uneven: rank {rank} gets {loads[rank] / loads.mean():.2f} times the mean, "
        f"most for expert {expert}. See `spare_slots` and `jax_ep.balance`."
    )
    return {"cause": "load imbalance", "ranks": [rank], "text": text}


def _late_rank(evidence: Evidence) -> dict[str, Any] | None:
    """Waits spread from rank to rank, so the late one is the one that does not wait."""
    waits, loads = evidence.arrival.max(1), evidence.loads.sum(1)
    rank = int(waits.argmin())
    if len(waits) == 1 or loads[rank] > (1 + _NOTABLE) * loads.mean():
        return None
    if (lead := float(np.median(np.delete(waits, rank))) - waits[rank]) < _NOTABLE:
        return None
    text = (
        f"Rank {rank} is late: the others spend {lead:.0%} of the time waiting for it to begin. "
        "Look at its host, its GPU's clocks and its input."
    )
    return {"cause": "late rank", "ranks": [rank], "text": text}
