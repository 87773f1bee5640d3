"""Expert-parallel dispatch and combine for mixture-of-experts models in JAX."""

from jax_ep import balance, moe
from jax_ep._core.quantized import Quantized, quantize
from jax_ep._dropless.expert_mlp import expert_mlp
from jax_ep._dropless.rounds import apply_experts
from jax_ep._experts.activations import ClampedSwiGLU, Ungated, squared_relu
from jax_ep._experts.gemm import grouped_gemm
from jax_ep._experts.operation import kernel_report
from jax_ep._experts.weights import transpose_fp8
from jax_ep._job.joining import initialize
from jax_ep._ops.api import combine, dispatch, dispatch_fp8, dispatch_weights, plan
from jax_ep._ops.group import Group
from jax_ep._ops.group_cache import get_group
from jax_ep._ops.overlap import overlap_report
from jax_ep._ops.plan import Plan

__all__ = [
    "ClampedSwiGLU",
    "Group",
    "Plan",
    "Quantized",
    "Ungated",
    "apply_experts",
    "balance",
    "combine",
    "dispatch",
    "dispatch_fp8",
    "dispatch_weights",
    "expert_mlp",
    "get_group",
    "grouped_gemm",
    "initialize",
    "kernel_report",
    "moe",
    "overlap_report",
    "plan",
    "quantize",
    "squared_relu",
    "transpose_fp8",
]
