"""Expert-parallel dispatch and combine for mixture-of-experts models in JAX."""

from jax_ep import balance
from jax_ep._layers.rounds import apply_experts
from jax_ep._ops.api import combine, dispatch, dispatch_fp8, dispatch_weights, plan
from jax_ep._ops.group import Group
from jax_ep._ops.overlap import overlap_report
from jax_ep._ops.plan import Plan
from jax_ep._runtime.joining import initialize

__all__ = [
    "Group",
    "Plan",
    "apply_experts",
    "balance",
    "combine",
    "dispatch",
    "dispatch_fp8",
    "dispatch_weights",
    "initialize",
    "overlap_report",
    "plan",
]
