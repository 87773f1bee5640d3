"""`jax-ep traffic`: what a routing puts on a cluster's links, and how long they alone need."""

import dataclasses
from typing import Any

import numpy as np

from jax_ep._tools.bench import routing
from jax_ep._tools.bench.routing import Routing
from jax_ep._tools.traffic import copies, demand, schemes
from jax_ep._tools.traffic.case import Case

MAX_RANKS = 2048
BOUND = (
    "Times are lower bounds, not predictions: the busiest link's bytes at its full rate, with no "
    "delay, no congestion and no work on the GPU."
)


def analyse(case: Case, kind: Routing, gb_per_s: dict[str, float]) -> dict[str, Any]:
    """`gb_per_s` has the rate of a rank's "nvlink" and "network", in each direction."""
    routing.check(kind, case)
    case.config()
    wanted = demand.count(case, demand.sample(case, kind))
    rows = wanted.loads.sum(1)
    return {
        "case": dataclasses.asdict(case) | {"routing": kind, "gb_per_s": gb_per_s},
        "note": BOUND,
        "most_rows": {
            "rank": int(rows.argmax()),
            "rows": int(rows.max()),
            "over_mean": float(rows.max() / rows.mean()),
        },
        "lending": copies.count(case, wanted.loads) if case.spare_slots else None,
        "schemes": {
            name: {call: _call(scheme(case, wanted, call), gb_per_s) for call in schemes.CALLS}
            for name, scheme in schemes.SCHEMES.items()
        },
        "buffers": {mode: _buffers(case, mode) for mode in ("throughput", "latency", "auto")},
    }


def _call(flows: schemes.Flows, gb_per_s: dict[str, float]) -> dict[str, Any]:
    links = {name: _link(flow, gb_per_s[name]) for name, flow in flows._asdict().items()}
    return links | {"bound_us": max(link["bound_us"] for link in links.values())}


def _link(flow: schemes.Flow, gb_per_s: float) -> dict[str, Any]:
    """Counts are what an average rank sends. A link carries both directions at once."""
    both = flow.row_bytes + flow.control_bytes
    load = np.maximum(both.sum(0), both.sum(1))
    return {name: int(each.sum()) / len(each) for name, each in flow._asdict().items()} | {
        "busiest_rank": int(load.argmax()) if load.any() else None,
        "busiest_bytes": int(load.max()),
        "bound_us": int(load.max()) / gb_per_s / 1e3,
    }


def _buffers(case: Case, mode: str) -> dict[str, Any]:
    try:
        return {"bytes": case.buffer_bytes(mode), "why_unknown": None}
    except (RuntimeError, ValueError) as reason:
        return {"bytes": None, "why_unknown": str(reason)}
