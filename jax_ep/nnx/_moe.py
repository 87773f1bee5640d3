"""The layer. E is the number of experts, H the group's `hidden`, and W an expert's width."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jax_ep._core.checks import SUMMABLE, is_positive_number, positive_int, round_up
from jax_ep._core.config import Config
from jax_ep._experts import gemm
from jax_ep._layers.rounds import apply_experts
from jax_ep._layers.routers import Router, SoftmaxRouter
from jax_ep._ops.group import Group, config_of
from jax_ep.nnx._params import make_param

_SOFTMAX = SoftmaxRouter()
_SMALLEST_CAPACITY = 256  # Small batches are very uneven, and this many rows cost next to nothing.


class Stats(NamedTuple):
    """What the router did with the whole batch.

    Attributes:
        balance_loss: E times the sum, over experts, of the share of assignments times the mean
            probability. It is 1 when the loads are even.
        loads: int32[E]. The assignments to each expert.
    """

    balance_loss: jax.Array
    loads: jax.Array


class RouterBias(nnx.Variable):
    """Sways the choice of experts. No optimiser trains it; see `MoE.update_bias`."""


class MoE(nnx.Module):
    """A router and gated MLP experts, which are sharded over a group's ranks. It drops nothing.

    Call it on global arrays under `jit`: it holds its own `shard_map`.

    Args:
        group: Gives the mesh, the number of experts, `top_k` and `hidden`.
        width: The inner width of an expert.
        router: A `SoftmaxRouter`, a `GroupLimitedRouter`, or a function like them.
        shared_width: The summed width of the experts that every token goes through.
        capacity_factor: The rows of one round of `apply_experts`, over the mean rows of a rank.
        activation: Applied to the gate.
        grouped_gemm: Anything that is called like `lax.ragged_dot(rows, kernels, group_sizes)`.
        dtype: Of the rows and the result; by default, the input's.
        param_dtype: Of the parameters.
        rngs: Draws the parameters.

    Attributes:
        router_kernel: [H, E].
        router_bias: float32[E].
        gate_up: [E, H, 2 * W], with the gate first.
        down: [E, W, H].
        shared_gate_up: [H, 2 * shared_width], or None.
        shared_down: [shared_width, H], or None.
    """

    def __init__(
        self,
        group: Group,
        width: int,
        *,
        router: Router = _SOFTMAX,
        shared_width: int = 0,
        capacity_factor: float = 2.0,
        activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
        grouped_gemm: Callable[[jax.Array, jax.Array, jax.Array], jax.Array] = gemm.grouped_gemm,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        config = config_of(group, "MoE")
        experts, hidden, width = config.num_experts, config.hidden, positive_int("width", width)
        shared = 0 if shared_width == 0 else positive_int("shared_width", shared_width)
        _check_options(config, router, capacity_factor)
        self.group, self.router, self.capacity_factor = group, router, capacity_factor
        self.activation, self.grouped_gemm, self.dtype = activation, grouped_gemm, dtype

        def param(*shape: int, axes: tuple[Hashable, ...] = ()) -> nnx.Param:
            return make_param(rngs.params(), shape, param_dtype, config.mesh, axes)

        self.router_kernel = param(hidden, experts)
        self.router_bias = RouterBias(jnp.zeros_like(self.router_kernel[0], jnp.float32))
        self.gate_up = param(experts, hidden, 2 * width, axes=config.axis_name)
        self.down = param(experts, width, hidden, axes=config.axis_name)
        self.shared_gate_up = param(hidden, 2 * shared) if shared else None
        self.shared_down = param(shared, hidden) if shared else None

    def __call__(
        self, x: jax.Array, *, mask: jax.Array | None = None, group: Group | None = None
    ) -> tuple[jax.Array, Stats]:
        """Splits the tokens evenly over all devices of the mesh, and returns them as they came.

        Args:
            x: [..., H].
            mask: [...]. Tokens where it is false are sent nowhere, count nowhere and give zeros.
            group: One to use in this call instead, such as a group in latency mode for decoding.
        """
        group = self.group if group is None else group
        _check_call(self.group._config, config_of(group, "MoE"), x, mask)
        x = jnp.asarray(x, self.dtype)
        if x.dtype not in SUMMABLE:
            raise TypeError(
                f"`x` has dtype {x.dtype}, but `MoE` computes in bfloat16, float16 or float32. "
                "Make the layer with one of them as `dtype`."
            )
        mask = jnp.ones(x.shape[:-1], bool) if mask is None else jnp.asarray(mask, bool)
        routing = self.router_kernel[...], self.router_bias[...]
        experts = self.gate_up[...].astype(x.dtype), self.down[...].astype(x.dtype)
        shared = [
            w[...].astype(x.dtype) for w in (self.shared_gate_up, self.shared_down) if w is not None
        ]
        on_rank = functools.partial(self._on_rank, group)
        return _map_tokens(on_rank, group._config, x, mask, experts, (routing, shared))

    def update_bias(self, loads: jax.Array, rate: float = 1e-3) -> None:
        """DeepSeek-V3's balancing without a loss: steps the bias towards the idle experts."""
        if jnp.shape(loads) != self.router_bias.shape:
            raise ValueError(
                f"`loads` has shape {jnp.shape(loads)}, but must have that of `router_bias`, "
                f"{self.router_bias.shape}. Pass `Stats.loads`, summed over any micro-batches."
            )
        step = rate * jnp.sign(jnp.mean(loads, -1, keepdims=True) - loads)
        # A bias that was cast to half precision would round every step away.
        self.router_bias.set_value(jnp.asarray(self.router_bias[...] + step.astype(jnp.float32)))

    def _on_rank(
        self, group: Group, x: jax.Array, mask: jax.Array, experts: Any, replicated: Any
    ) -> tuple[jax.Array, Stats]:
        config, ((kernel, bias), shared) = group._config, replicated
        x = jnp.where(mask[:, None], x, 0)
        logits = jnp.dot(x, kernel, preferred_element_type=jnp.float32)
        ids, weights, probabilities = self.router(logits, bias, config.top_k)
        ids = jnp.where(mask[:, None], ids, -1)

        def run_experts(kernels: Any, rows: jax.Array, sizes: jax.Array) -> jax.Array:
            return self._mlp(lambda a, b: self.grouped_gemm(a, b, sizes), rows, *kernels)

        wanted = max(math.ceil(self.capacity_factor * ids.size), _SMALLEST_CAPACITY)
        capacity = min(wanted, group.num_ranks * ids.size)
        y = apply_experts(run_experts, experts, x, ids, weights, group, capacity=capacity)
        if shared:
            y += self._mlp(jnp.dot, x, *shared)
        return y, _stats(ids, probabilities, mask, config.mesh.axis_names)

    def _mlp(self, dot: Any, x: jax.Array, gate_up: jax.Array, down: jax.Array) -> jax.Array:
        gate, up = jnp.split(dot(x, gate_up), 2, axis=-1)
        return dot(self.activation(gate) * up, down)


def _stats(
    ids: jax.Array, probabilities: jax.Array, mask: jax.Array, axes: tuple[Hashable, ...]
) -> Stats:
    experts = probabilities.shape[1]
    loads = (ids[:, :, None] == jnp.arange(experts)).sum((0, 1), dtype=jnp.int32)
    mass = jnp.where(mask[:, None], probabilities, 0).sum(0)
    loads, mass, tokens = lax.psum((loads, mass, mask.sum()), axes)
    shares = loads / jnp.maximum(loads.sum(), 1)
    return Stats(experts * (shares * mass).sum() / jnp.maximum(tokens, 1), loads)


def _map_tokens(
    on_rank: Any, config: Config, x: jax.Array, mask: jax.Array, experts: Any, replicated: Any
) -> tuple[jax.Array, Stats]:
    """Runs `on_rank` on an equal part of the tokens on each device, padded with masked ones."""
    mesh, tokens = config.mesh, mask.size

    def run(x: jax.Array, mask: jax.Array, *weights: Any) -> tuple[jax.Array, Stats]:
        split, padding = P(mesh.axis_names), (0, round_up(tokens, mesh.size) - tokens)
        mapped = jax.shard_map(
            on_rank,
            # With its devices, since no operand names them if all are NumPy arrays.
            mesh=mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names)),
            in_specs=(split, split, P(config.axis_name), P()),
            out_specs=(split, P()),
        )
        rows = jnp.pad(x.reshape(tokens, -1), (padding, (0, 0)))
        y, stats = mapped(rows, jnp.pad(mask.ravel(), padding), *weights)
        return y[:tokens].reshape(x.shape), stats

    if mesh.explicit_axes:  # The compiler reshapes what the types' rules would refuse to.
        shardings = (jax.typeof(x).sharding.spec, P())
        run = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return run(x, mask, experts, replicated)


def _check_options(config: Config, router: Any, capacity_factor: Any) -> None:
    if not callable(router) or isinstance(router, type):
        raise TypeError(f"`router` is {router!r}, but must be a router such as `SoftmaxRouter()`.")
    if config.top_k > config.num_experts:
        raise ValueError(
            f"A router cannot choose `top_k={config.top_k}` of {config.num_experts} experts. "
            "Make the group with a smaller `top_k`."
        )
    if not is_positive_number(capacity_factor):
        raise ValueError(
            f"`capacity_factor` is {capacity_factor!r}, but must be a finite number above 0. "
            f"With {config.num_ranks}, one round is enough for any routing."
        )


def _check_call(own: Config, given: Config, x: Any, mask: Any) -> None:
    for name in ("mesh", "axis_name", "num_experts", "top_k"):
        if getattr(given, name) != getattr(own, name):
            raise ValueError(
                f"`group` has `{name}` {given.describe()[name]}, but the layer was made for "
                f"{own.describe()[name]}. Make both groups with the same."
            )
    if manual := jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(
            f"`MoE` was called inside a `shard_map` over {tuple(manual)}, but holds its own. "
            "Call it outside, or use `jax_ep.apply_experts` there."
        )
    shape = jnp.shape(x)
    if shape[-1:] != (own.hidden,) or 0 in shape:
        raise ValueError(
            f"`x` has shape {shape}, but must be [..., {own.hidden}], the group's `hidden`, "
            "with at least one token."
        )
    if mask is not None and jnp.shape(mask) != shape[:-1]:
        raise ValueError(
            f"`mask` has shape {jnp.shape(mask)}, but must have one entry for each token of `x`: "
            f"{shape[:-1]}."
        )
