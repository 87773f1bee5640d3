"""The routed half of a mixture-of-experts layer."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_ep._core.checks import as_expert_ids, as_summable, flag, one_of, positive_int
from jax_ep._core.collectives import Axes, all_gather
from jax_ep._core.config import Config
from jax_ep._core.jax_compat import checks_varying_axes, typed_axes, vary_together, varying_axes
from jax_ep._core.quantized import Quantized
from jax_ep._dropless import fused
from jax_ep._dropless.decode import Batch, decode_capacity, for_experts, run_decode_batch
from jax_ep._dropless.default_parts import default_parts
from jax_ep._dropless.mlp_round import Wire, mlp_round
from jax_ep._dropless.parts import Split, check_parts
from jax_ep._dropless.rounds import in_rounds, nan_for_invalid_ids
from jax_ep._experts import gemm, kernels
from jax_ep._experts.activations import AnyActivation
from jax_ep._experts.mlp import MLP, Compute
from jax_ep._experts.steps import GroupedGemm
from jax_ep._experts.weights import Experts, as_experts
from jax_ep._lending.lend import count_weights, lend
from jax_ep._ops.api import recheck_devices
from jax_ep._ops.group import Group, backend_for_call
from jax_ep._ops.plan import Plan
from jax_ep._routing.remat import keep_choice

GivenWeights = ArrayLike | Quantized | tuple[ArrayLike, ArrayLike]
CAPACITY_FACTOR = 2.0
# For small batches that take rounds, as in a group that lends. They are very uneven.
_SMALLEST_CAPACITY = 256


def expert_mlp(
    x: ArrayLike,
    expert_ids: ArrayLike,
    weights: ArrayLike,
    gate_up: GivenWeights,
    down: GivenWeights,
    group: Group,
    *,
    capacity: int | None = None,
    parts: int | None = None,
    wire: Wire = None,
    compute: Compute = None,
    activation: AnyActivation = jax.nn.silu,
    gate_up_bias: jax.Array | None = None,
    down_bias: jax.Array | None = None,
    weigh_inputs: bool = False,
    replicated: bool | None = None,
    grouped_gemm: GroupedGemm = gemm.grouped_gemm,
) -> jax.Array:
    """Returns `y[t] = sum over k of weights[t, k] * (silu(x[t] @ gate) * (x[t] @ up)) @ down`.

    The matrices are those of expert `expert_ids[t, k]`. It runs inside `shard_map`, and drops
    nothing. `jax.grad` works in `x`, `weights`, and the experts' unquantised weights and biases.

    Args:
        x: [T, H] of bfloat16, float16 or float32.
        expert_ids: As in `apply_experts`.
        weights: [T, K].
        gate_up: [L, H, 2 * W] in the dtype of `x` or in float32, with the gate first. Or a
            `Quantized`, or for "fp8" a pair of float8_e4m3fn values and a float32 scale for each
            block of 128 by 128. The rows that FP8 weights multiply are quantised as by
            `dispatch_fp8`.
        down: [L, W, H], in any of the same forms.
        group: The ranks that take part.
        capacity: The rows of one round; by default, twice a rank's mean. A decode batch, of up to
            128 tokens, has room for any routing by default.
        parts: Into how many the batch is split, so that one's transfers run under another's GEMMs.
            By default a large batch is split where that gains. 1 never splits it.
        wire: As in `dispatch`.
        compute: With "fp8", the operands of all six products are rounded to FP8, and both
            dispatches travel in it. The experts' arrays are then plain floats, such as float32,
            whatever `x` is.
        activation: A function of the gate, a `ClampedSwiGLU`, or `Ungated(function)`, with which
            `gate_up` is [L, H, W].
        gate_up_bias: [L, 2 * W], added to the first product.
        down_bias: [L, H], added to the second.
        weigh_inputs: Whether a weight scales the expert's input instead of its output.
        replicated: Whether all ranks of the group pass the same batch. Each then sends a part of
            it, and all get the whole result. By default the types say, if `check_vma` is on.
        grouped_gemm: Anything that is called like `lax.ragged_dot(rows, kernels, group_sizes)`.
    """
    config = backend_for_call(group, "expert_mlp").config
    batch = _as_batch(x, expert_ids, weights, config)
    mlp = MLP.of(activation, weigh_inputs, grouped_gemm, compute)
    given = Experts._make([gate_up, down, gate_up_bias, down_bias])
    experts = as_experts(
        given, config.num_local_experts, mlp.activation.halves, batch[0], mlp.format
    )
    check_parts(parts)
    one_of("wire", wire, (None, "fp8"))
    if not len(batch[0]):  # Every rank has the same shapes, so none has anything to send.
        return vary_together(batch, varying_axes(experts) - {*config.axis_name})[0]

    def in_steps(experts: Experts, batch: Batch) -> jax.Array:
        x, ids, _ = batch
        if capacity is None and (rows := decode_capacity(x, group, parts)):
            y = run_decode_batch(mlp, experts, batch, group, rows, wire)
        else:
            rows = default_capacity(ids.size, config) if capacity is None else capacity
            split = choose_split(parts, mlp, experts, x, group)
            y, _ = run_experts(mlp, experts, batch, group, rows, split, wire)
        return nan_for_invalid_ids(y, ids, group)

    def run(x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
        batch = x, recheck_devices(ids, group), weights
        is_decode_batch = capacity is None and decode_capacity(x, group, parts)
        if is_decode_batch and fused.can_fuse(mlp, experts, x, group, wire):
            in_one_call = functools.partial(fused.run_given_choice, mlp.activation, group)
            return fused.unless_differentiated(in_one_call, in_steps, experts, batch)
        return in_steps(experts, batch)

    if not (axes := _replicated_axes(batch, replicated, config)):
        return run(*batch)
    if config.can_lose_ranks:
        raise ValueError(
            f"The batch is the same along {axes}, so XLA would gather the result, which needs "
            'every rank. With `on_lost_rank="continue"`, give each rank tokens of its own.'
        )
    own = (_own_part(each, fill, axes) for each, fill in zip(batch, (0, -1, 0), strict=True))
    to = "invarying" if checks_varying_axes() else "varying"
    return all_gather(run(*own), axes, to=to)[: len(batch[0])]


def default_capacity(assignments: int, config: Config, factor: float = CAPACITY_FACTOR) -> int:
    if config.can_lose_ranks:  # Such a group takes no further round.
        factor = config.num_ranks
    wanted = max(math.ceil(factor * assignments), _SMALLEST_CAPACITY)
    return min(wanted, config.num_ranks * assignments)


def choose_split(
    parts: int | None, mlp: MLP, experts: Experts, x: jax.Array, group: Group
) -> Split:
    if parts is None:
        # Without that kernel, each part would write a whole gradient of the experts' weights.
        devices = [*group._config.mesh.devices.flat]
        kernel = kernels.choose("multiply_outer_parts", x.dtype.name, devices)
        is_aligned = not any(size % kernels.vector_size(x.dtype) for size in experts.down.shape[1:])
        gains = mlp.down_gemm is not None or (kernel.architecture and is_aligned)
        gains = gains and not mlp.format  # The estimate knows nothing of training in FP8.
        parts = default_parts(group, len(x), count_weights(experts)) if gains else 1
    return Split.into_at_most(parts, len(x))


def run_experts(
    mlp: MLP, experts: Experts, batch: Batch, group: Group, capacity: int, split: Split, wire: Wire
) -> tuple[jax.Array, jax.Array]:
    """The result, and the number of rounds."""
    x, ids, weights = for_experts(batch, experts)
    capacity = positive_int("capacity", capacity)
    if group._slots and mlp.is_same_everywhere(experts, capacity, x):
        experts, ids, group = lend(experts, ids, group, capacity, zero_unused=bool(mlp.down_gemm))
    group = group._for_parts(split.num_parts)

    def one_round(experts: Experts, plans: Sequence[Plan]) -> jax.Array:
        return mlp_round(mlp, plans, split, wire, experts, x, weights)

    return in_rounds(one_round, experts, split.cut(ids, -1), split.capacities(capacity), group)


def _as_batch(x: Any, expert_ids: Any, weights: Any, config: Config) -> Batch:
    x, weights = as_summable("x", x), as_summable("weights", weights)
    ids = as_expert_ids(expert_ids, config.top_k, config.num_experts)
    if x.ndim != 2 or len(x) != len(ids) or weights.shape != ids.shape:
        raise ValueError(
            f"`x` has shape {x.shape} and `weights` {weights.shape}, but with `expert_ids` of "
            f"{ids.shape} they must be [{len(ids)}, hidden] and {ids.shape}. Flatten any batch "
            "axes into the first."
        )
    return [x, keep_choice(ids), weights]


def _replicated_axes(batch: Batch, option: Any, config: Config) -> Axes:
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
