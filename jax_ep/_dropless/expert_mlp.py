"""The routed half of a mixture-of-experts layer."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jax_ep._core.checks import as_expert_ids, as_summable, flag, one_of, positive_int
from jax_ep._core.collectives import Axes, all_gather
from jax_ep._core.config import Config
from jax_ep._core.jax_compat import checks_varying_axes, typed_axes, vary_together, varying_axes
from jax_ep._dropless.fused_round import fused_round
from jax_ep._dropless.parts import Split, check_parts, default_parts
from jax_ep._dropless.pipeline import Job, run_staggered
from jax_ep._dropless.rounds import in_rounds, nan_for_invalid_ids
from jax_ep._experts import fused, gemm
from jax_ep._experts.activations import Activation, Gating
from jax_ep._experts.mlp import GatedMLP, GroupedGemm, check_mlp
from jax_ep._experts.weights import BlockScaled, Experts, as_experts
from jax_ep._ops import api
from jax_ep._ops.group import Group, backend_for_call
from jax_ep._ops.plan import Plan

CAPACITY_FACTOR = 2.0
_SMALLEST_CAPACITY = 256  # Small batches are very uneven, and this many rows cost next to nothing.


def expert_mlp(
    x: ArrayLike,
    expert_ids: ArrayLike,
    weights: ArrayLike,
    gate_up: Any,
    down: Any,
    group: Group,
    *,
    capacity: int | None = None,
    parts: int | None = None,
    wire: Literal["fp8"] | None = None,
    activation: Activation = jax.nn.silu,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    weigh_inputs: bool = False,
    replicated: bool | None = None,
    grouped_gemm: GroupedGemm = gemm.grouped_gemm,
) -> jax.Array:
    """Returns `y[t] = sum over k of weights[t, k] * (silu(x[t] @ gate) * (x[t] @ up)) @ down`.

    The kernels are those of expert `expert_ids[t, k]`. It runs inside `shard_map`, and drops
    nothing. `jax.grad` works in `x`, `weights`, the kernels and the biases.

    Args:
        x: [T, H] of bfloat16, float16 or float32.
        expert_ids: As in `apply_experts`.
        weights: [T, K].
        gate_up: [L, H, 2 * W] in the dtype of `x`, with the gate first. Or a pair of float8_e4m3fn
            values and a float32 scale for each block of 128 by 128: the rows that it multiplies
            are then quantised as by `dispatch_fp8`.
        down: [L, W, H], or such a pair.
        group: The ranks that take part.
        capacity: The rows of one round; by default, twice a rank's mean.
        parts: Into how many the batch is split, so that one's transfers run under another's GEMMs.
            By default it is split only across nodes, where that gains. 1 never splits it.
        wire: As in `dispatch`.
        activation: A function of the gate, or a `ClampedSwiGLU`.
        gate_up_bias: [L, 2 * W], added to the first product.
        down_bias: [L, H], added to the second.
        weigh_inputs: Whether a weight scales the expert's input instead of its output.
        replicated: Whether all ranks of the group pass the same batch. Each then sends a part of
            it, and all get the whole result. By default the types say, if `check_vma` is on.
        grouped_gemm: Anything that is called like `lax.ragged_dot(rows, kernels, group_sizes)`.
    """
    config = backend_for_call(group, "expert_mlp").config
    batch = _as_batch(x, expert_ids, weights, config)
    given = Experts(gate_up, down, gate_up_bias, down_bias)
    experts = as_experts(given, config.num_local_experts, batch[0])
    check_mlp(activation, weigh_inputs, grouped_gemm)
    check_parts(parts)
    mlp = GatedMLP(Gating(activation, weigh_inputs), grouped_gemm)

    def run(x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
        rows = default_capacity(ids.size, config) if capacity is None else capacity
        split = choose_split(parts, mlp, experts, x, group)
        y, _ = run_experts(
            mlp, experts, x, ids, weights, group, capacity=rows, split=split, wire=wire
        )
        return nan_for_invalid_ids(y, ids, group)

    if not (axes := _replicated_axes(batch, replicated, config)):
        return run(*batch)
    own = (_own_part(each, fill, axes) for each, fill in zip(batch, (0, -1, 0), strict=True))
    to = "invarying" if checks_varying_axes() else "varying"
    return all_gather(run(*own), axes, to=to)[: len(batch[0])]


def default_capacity(assignments: int, config: Config, factor: float = CAPACITY_FACTOR) -> int:
    wanted = max(math.ceil(factor * assignments), _SMALLEST_CAPACITY)
    return min(wanted, config.num_ranks * assignments)


def choose_split(
    parts: int | None, mlp: GatedMLP, experts: Experts, x: jax.Array, group: Group
) -> Split:
    if parts is None:
        # Only the fused kernels take the experts' gradient over all parts in one product.
        devices = group._config.mesh.devices.flat
        is_fused = fused.fits(mlp, experts) and fused.has_kernels(devices, experts, x.dtype)
        parts = default_parts(group._backend, len(x)) if is_fused else 1
    return Split.into_at_most(parts, len(x))


def run_experts(
    mlp: GatedMLP,
    experts: Experts,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    group: Group,
    *,
    capacity: int,
    split: Split,
    wire: Literal["fp8"] | None,
) -> tuple[jax.Array, jax.Array]:
    """The result, and the number of rounds."""
    one_of("wire", wire, (None, "fp8"))
    wire = "fp8" if isinstance(experts.gate_up, BlockScaled) else wire
    # Cast here, their gradients are summed over a tensor axis by token, and not by row.
    x, weights = vary_together([x, weights.astype(jnp.float32)], varying_axes(experts))

    def part(experts: Experts, plan: Plan, x: jax.Array, weights: jax.Array) -> Job:
        x, weights = yield x, checkpoint_name(api.dispatch_weights(weights, plan), "jax_ep.weights")
        rows = api.dispatch(x, plan, wire=wire, zero_tail=not mlp.ignores_tail)
        rows, weights = yield checkpoint_name(rows, "jax_ep.rows"), weights
        projected = yield mlp.first_product(experts, rows, plan.group_sizes)
        y = yield mlp.second_product(experts, projected, plan.group_sizes, weights, x.dtype)
        return (yield api.combine(y, plan))

    def one_round(experts: Experts, plans: Sequence[Plan]) -> jax.Array:
        if fused.fits(mlp, experts):
            return fused_round(mlp.gating, wire, split, x, weights, experts, plans)
        jobs = list(map(functools.partial(part, experts), plans, split.cut(x), split.cut(weights)))
        return split.join(run_staggered(jobs, split.shares, longer_product=0))

    capacities = split.capacities(positive_int("capacity", capacity))
    return in_rounds(one_round, experts, split.cut(ids, -1), capacities, group)


def _as_batch(x: Any, expert_ids: Any, weights: Any, config: Config) -> list[jax.Array]:
    x, weights = as_summable("x", x), as_summable("weights", weights)
    ids = as_expert_ids(expert_ids, config.top_k, config.num_experts)
    if x.ndim != 2 or len(x) != len(ids) or weights.shape != ids.shape:
        raise ValueError(
            f"`x` has shape {x.shape} and `weights` {weights.shape}, but with `expert_ids` of "
            f"{ids.shape} they must be [{len(ids)}, hidden] and {ids.shape}. Flatten any batch "
            "axes into the first."
        )
    return [x, ids, weights]


def _replicated_axes(batch: list[jax.Array], option: Any, config: Config) -> Axes:
    """The group's axes along which all ranks have the same batch."""
    varying = tuple(axis for axis in config.axis_name if axis in varying_axes(batch))
    is_wanted = checks_varying_axes() if option is None else flag("replicated", option)
    if option and varying:
        raise ValueError(
            f"`replicated` is True, but the batch differs along the group's axes {varying}. Pass "
            "`x`, `expert_ids` and `weights` with `P()` in `in_specs`, or leave the option out."
        )
    return tuple(axis for axis in typed_axes(config.axis_name) if is_wanted and axis not in varying)


def _own_part(x: jax.Array, fill: int, axes: Axes) -> jax.Array:
    parts = lax.axis_size(axes)
    padded = jnp.pad(x, [(0, -len(x) % parts), (0, 0)], constant_values=fill)
    tokens = len(padded) // parts
    return lax.dynamic_slice_in_dim(padded, tokens * lax.axis_index(axes), tokens)
