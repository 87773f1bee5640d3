"""A decode batch within a node as one custom call, which launches at most four kernels.

They are the router, dispatch, all of the experts' products, and combine. The separate calls take
its place under differentiation. They give the same bits, unless they choose another replica.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jax_ep._backends.cuda import CudaBackend
from jax_ep._core import fp8
from jax_ep._core.config import make_sizes
from jax_ep._core.custom_gradient import vjp_in, with_gradient
from jax_ep._core.formats import FP8_ROWS, POW2_ROWS
from jax_ep._core.quantized import Quantized, row_format
from jax_ep._dropless.decode import Batch, for_experts
from jax_ep._dropless.dense import SharedExpert
from jax_ep._dropless.mlp_round import Wire
from jax_ep._experts import kernels
from jax_ep._experts.activations import Activation
from jax_ep._experts.kernels import Type
from jax_ep._experts.mlp import MLP
from jax_ep._experts.weights import Experts, as_read
from jax_ep._ops import primitives
from jax_ep._ops.group import Group
from jax_ep._routing.kernel import KernelCall

Results = TypeVar("Results")
_KERNEL = "decode_experts"
_MOST_ROWS_PER_EXPERT = 96  # Beyond it, the separate calls run, which have larger tiles.
_ROUNDINGS = None, FP8_ROWS, POW2_ROWS  # As `Rounding` in csrc/transfers/ops.h numbers them.
_SPARE_COUNTERS = 32 + 1  # A cache line for the tiles' ticket, and the shared expert's counter.


class Choice(NamedTuple):
    expert_ids: jax.Array
    weights: jax.Array


def can_fuse(mlp: MLP, experts: Experts, x: Any, group: Group, wire: Wire) -> bool:
    """Whether `run_fused` can take a decode batch."""
    backend, config = group._backend, group._config
    return (
        isinstance(backend, CudaBackend)
        and backend.can_decode(x)
        and config.num_local_experts <= kernels.MOST_GROUPS_OF_FEW
        and _rows_per_expert(x, group) <= _MOST_ROWS_PER_EXPERT
        and _architecture(x, group) is not None
        and mlp.activation.name is not None
        and mlp.down_gemm is None
        and mlp.format is None  # The call would multiply the weights unrounded.
        and (wire is None or row_format(experts.gate_up) is not None)
        and can_stream(experts)
    )


def can_stream(experts: Experts) -> bool:
    """Whether the kernel can read the weights, which may lack the axis of experts."""
    forms = {(x.format, x.transposed) if isinstance(x, Quantized) else None for x in experts[:2]}
    size = kernels.vector_size(fp8.DTYPE if row_format(experts.down) else jnp.bfloat16)
    is_aligned = not any(each % size for each in experts.down.shape[-2:])
    return is_aligned and len(forms) == 1 and all(form is None or form[1] for form in forms)


def run_fused(
    activation: Activation,
    experts: Experts,
    x: jax.Array,
    group: Group,
    shared: SharedExpert | None,
    placement: jax.Array | None,
    choice: Choice | KernelCall,
) -> list[jax.Array]:
    """The layer's result, followed by the router's results if `choice` is its launch.

    A token with an invalid id gives NaN. The ids name the group's slots, unless a `placement` says
    which expert each slot holds.
    """
    config, architecture = group._config, _architecture(x, group)
    sizes = make_sizes(config, len(x), None, 1, "ragged")
    rows, local = config.num_ranks * len(x) * config.top_k, config.num_local_experts
    call = _Call({"x": x}, {"y": Type(x.shape, x.dtype)}, {})
    if placement is not None:
        call.operands["placement"] = placement
    if isinstance(choice, KernelCall):
        call.add_router(choice)
    else:
        call.operands.update(choice._asdict())
    count = len(call.results)

    integers = {"sizes": local, "counters": local + _SPARE_COUNTERS, "row_of": rows}
    integers |= {"slots": len(x) * config.top_k, "routed.gate_up.rows.addresses": 2 * rows}
    call.results.update({name: Type((size,), jnp.int32) for name, size in integers.items()})
    call.add_experts("routed", activation, experts, rows + 1, None)  # The kernel needs a spare row.
    call.options["shared.rounding"] = 0
    if shared:
        expert = jax.tree.map(lambda x: x[None], shared.expert)
        call.add_experts("shared", shared.activation, expert, len(x), shared.weights)
    call.options.update(
        halves=activation.halves,
        is_float16=x.dtype == jnp.float16,
        shares_gpu=group._links[1] > 1,
        rows_per_group=_rows_per_expert(x, group),
    )

    def kernel(name: str) -> str:
        return f"{architecture}_{name}_{x.dtype.name}"

    names = [*call.operands, *call.results]
    attributes = kernels.attributes(kernel(_KERNEL), names, activation, call.options)
    attributes["router"] = kernel(choice.name) if isinstance(choice, KernelCall) else ""
    arrays = [*call.operands.values()], [*call.results.values()]
    return primitives.decode(primitives.Params(group._backend, sizes), *arrays, attributes)[:count]


def run_given_choice(
    activation: Activation, group: Group, experts: Experts, batch: Batch
) -> jax.Array:
    x, ids, weights = for_experts(batch, experts)
    return run_fused(activation, experts, x, group, None, None, Choice(ids, weights))[0]


def unless_differentiated(
    fused: Callable[..., Results], in_steps: Callable[..., Results], *operands: Any
) -> Results:
    """`fused(*operands)`, or the same by `in_steps` if JAX takes a derivative.

    Neither function may close over a traced array.
    """
    leaves, tree = jax.tree.flatten(operands)

    def of_leaves(function: Callable[..., Results]) -> Callable[[list[Any]], Results]:
        return lambda leaves: function(*jax.tree.unflatten(tree, leaves))

    return with_gradient(of_leaves(fused), functools.partial(vjp_in, of_leaves(in_steps)), leaves)


class _Call(NamedTuple):
    """By the names that csrc/ffi/decode.h and csrc/gemm/sm90/stream.cu know."""

    operands: dict[str, jax.Array]
    results: dict[str, Type]
    options: dict[str, float]

    def add_router(self, router: KernelCall) -> None:
        also = {"ids": "=expert_ids", "routing_weights": "=weights"}
        self.operands.update(kernels.by_path({"router": router.operands}))
        self.results.update({f"router.{n}{also.get(n, '')}": x for n, x in router.results.items()})
        self.options.update(kernels.by_path({"router": router.options | {"in_decode_layer": True}}))

    def add_experts(
        self, kind: str, activation: Activation, experts: Experts, rows: int, weights: Any
    ) -> None:
        """Dispatch finds the routed rows and their `weights`. A shared expert's rows are `x`."""
        x, (_, width, hidden), experts = self.operands["x"], experts.down.shape, as_read(experts)
        first, second, format = f"{kind}.gate_up", f"{kind}.down", row_format(experts.down)
        given = {first: {"weights": experts.gate_up, "bias": experts.gate_up_bias}}
        given[second] = {"weights": experts.down, "bias.values": experts.down_bias}
        made = functools.partial(self._add_rows, rows)

        weights_name = f"{first}.routing_weights"
        if activation.weighs_inputs and experts.down_bias is not None:
            given[second]["bias.factors"] = jnp.ones(rows, jnp.float32)
        else:
            weights_name += f"={second}.bias.factors"
        if weights is None:
            self.results[weights_name] = Type((rows,), jnp.float32)
        elif format:  # A row's scales follow its values.
            self.operands[weights_name] = weights
            made(f"{first}.rows.values", 2 * hidden, jnp.uint8)
        else:
            self.operands.update({weights_name: weights, f"{first}.rows": x})
        self.operands.update(kernels.by_path(given))

        made(f"{first}.preactivation", activation.halves * width, x.dtype)
        if format:
            made(f"{first}.inner.values={second}.rows.values", width, fp8.DTYPE)
            made(f"{first}.inner.scales={second}.rows.scales", fp8.num_blocks(width), jnp.float32)
        else:
            made(f"{first}.inner={second}.rows", width, x.dtype)
        made(f"{second}.result", hidden, x.dtype)

        options = {name: kernels.format_options(experts.down, format) for name in (first, second)}
        options[first]["weighs_inputs"] = activation.weighs_inputs
        self.options.update(
            kernels.by_path(options | {kind: {"rounding": _ROUNDINGS.index(format)}})
        )

    def _add_rows(self, rows: int, name: str, width: int, dtype: Any) -> None:
        self.results[name] = Type((rows, width), dtype)


def _rows_per_expert(x: jax.Array, group: Group) -> float:
    return len(x) * group._config.top_k / group.num_local_experts


def _architecture(x: jax.Array, group: Group) -> str | None:
    return kernels.choose(_KERNEL, x.dtype.name, [*group._config.mesh.devices.flat]).architecture
