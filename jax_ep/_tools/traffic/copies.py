"""The experts that a group with spare slots would lend, as the library's planner decides."""

from typing import Any

import jax
import numpy as np

from jax_ep._dropless.expert_mlp import default_capacity
from jax_ep._lending.lend import carrying_tokens
from jax_ep._lending.planner import limits_for, plan_loans
from jax_ep._tools.traffic.case import DTYPE, Case
from jax_ep._tools.traffic.demand import Matrix


def count(case: Case, loads: Matrix) -> dict[str, Any]:
    """For one call of `expert_mlp`, on all ranks together. `loads` is [rank, local expert]."""
    config, node = case.config(), case.ranks_per_node
    capacity = default_capacity(case.tokens * case.top_k, config)
    limits = limits_for(config, node, 1, capacity, 3 * case.hidden * case.width)
    matrix_bytes = case.hidden * case.width * DTYPE.itemsize  # `gate_up` has two, and `down` one.
    can_lend = carrying_tokens(config, limits, case.tokens, 2 * matrix_bytes) > 0
    loans = jax.device_get(jax.jit(plan_loans, static_argnums=1)(loads.astype(np.int32), limits))

    is_made = loans.exists & can_lend
    lenders, borrowers = is_made.nonzero()[1], loans.borrower[is_made]
    rows, after = (loans.end - loans.begin)[is_made], loads.sum(1)
    np.subtract.at(after, lenders, rows)
    np.add.at(after, borrowers, rows)
    far = int((lenders // node != borrowers // node).sum())
    sent = {"nvlink": 3 * matrix_bytes * (len(rows) - far), "network": 3 * matrix_bytes * far}
    return {
        "copies": len(rows),
        "over_mean": float(after.max() / after.mean()),
        "bytes": {"weights": sent, "gradients": sent},
    }
