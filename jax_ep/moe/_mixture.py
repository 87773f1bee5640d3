"""A device's tokens through the router and all experts: in steps, or for decoding in one call."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ep._core.formats import Format
from jax_ep._core.jax_compat import vary_together, varying_axes
from jax_ep._core.quantized import Quantized, frozen
from jax_ep._dropless import fused
from jax_ep._dropless.decode import decode_capacity, run_decode_batch
from jax_ep._dropless.dense import SharedExpert, project, run_shared_expert
from jax_ep._dropless.expert_mlp import CAPACITY_FACTOR, choose_split, default_capacity, run_experts
from jax_ep._dropless.parts import Split
from jax_ep._dropless.rounds import nan_for_invalid_ids
from jax_ep._experts.kernels import vector_size
from jax_ep._experts.weights import Experts
from jax_ep._ops.group import Group
from jax_ep._routing.choice import choose
from jax_ep._routing.logits import router_logits
from jax_ep._routing.routers import OWN_ROUTERS, Choice
from jax_ep.balance import route
from jax_ep.moe._layout import PLACEMENT, SCALES, Arrays
from jax_ep.moe._options import Options
from jax_ep.moe._routing import Tokens, route_tokens, router_kernel_call

_Routed = tuple[jax.Array, Choice] | None  # The logits and the choice, if they are known.


class Mixed(NamedTuple):
    y: jax.Array
    logits: jax.Array
    choice: Choice
    num_rounds: jax.Array


def split_for(layer: Options, group: Group, tokens: Tokens, arrays: Arrays) -> Split:
    return choose_split(layer.parts, layer._mlp, _routed_experts(layer, arrays), tokens.x, group)


def mix(layer: Options, group: Group, split: Split, tokens: Tokens, arrays: Arrays) -> Mixed:
    rows = jax.ShapeDtypeStruct((len(tokens.x), group._config.hidden), tokens.x.dtype)
    is_decode_batch = _decode_capacity(layer, rows, group, has_own_ids=False)
    fuses = is_decode_batch and fused.can_fuse(
        layer._mlp, _routed_experts(layer, arrays), rows, group, layer.wire
    )
    # A router of the user's own may hold traced arrays, so it has to run out here.
    is_in_call = fuses and _router_in_call(layer, group, tokens, arrays)
    operands = tokens, arrays, None if is_in_call else route_tokens(layer, tokens, arrays)
    in_steps = functools.partial(_in_steps, layer, group, split)
    if not fuses:
        return in_steps(*operands)
    return fused.unless_differentiated(
        functools.partial(_in_one_call, layer, group), in_steps, *operands
    )


def _in_steps(
    layer: Options, group: Group, split: Split, tokens: Tokens, arrays: Arrays, routed: _Routed
) -> Mixed:
    logits, choice = routed or route_tokens(layer, tokens, arrays)
    (ids, weights, _), (x, latent) = choice, _inputs(layer, group, tokens, arrays)
    mlp, experts = layer._mlp, _routed_experts(layer, arrays)
    slots = _slots(layer, group, ids, arrays)
    batch = latent, slots, weights
    has_own_ids = tokens.expert_ids is None and type(layer.router) in OWN_ROUTERS
    if decode_rows := _decode_capacity(layer, latent, group, has_own_ids):
        y = run_decode_batch(mlp, experts, batch, group, decode_rows, layer.wire)
        rounds = jnp.int32(1)
    else:
        capacity = default_capacity(ids.size, group._config, layer.capacity_factor)
        y, rounds = run_experts(mlp, experts, batch, group, capacity, split, layer.wire)
    if layer._is_placed or not has_own_ids:
        y = nan_for_invalid_ids(y, slots, group)
    if layer.outer_hidden:
        y = project(y, arrays["from_latent"], group)
    if shared := _shared(layer, x, arrays):  # A large batch's transfers may start during it.
        y += run_shared_expert(shared, x, group, yields=not decode_rows and group.num_ranks > 1)
    return Mixed(y, logits, choice, rounds)


def _in_one_call(
    layer: Options, group: Group, tokens: Tokens, arrays: Arrays, routed: _Routed
) -> Mixed:
    x, latent = _inputs(layer, group, tokens, arrays)
    shared = _shared(layer, x, arrays)
    joins = shared is not None and not layer.outer_hidden and fused.can_stream(shared.expert)
    # With no shared expert, nothing reads a masked token.
    rows = latent if joins or layer.outer_hidden else tokens.x
    run = functools.partial(
        fused.run_fused, layer._mlp.activation, _routed_experts(layer, arrays), rows, group
    )
    run = functools.partial(run, shared if joins else None, arrays.get(PLACEMENT))
    if routed:
        logits, (ids, weights, probabilities) = routed
        slots = ids if layer._is_placed else _slots(layer, group, ids, arrays)
        (y,) = run(fused.Choice(slots, weights.astype(jnp.float32)))
    else:
        y, logits, ids, weights = run(_router_in_call(layer, group, tokens, arrays))
        *_, probabilities = choose(layer.router, logits, arrays["router_bias"], ids.shape[1])
    if layer.outer_hidden:
        y = project(y, arrays["from_latent"], group)
    if shared and not joins:
        y += run_shared_expert(shared, x, group, yields=False)
    return Mixed(y, logits, (ids, weights, probabilities), jnp.int32(1))


def _router_in_call(layer: Options, group: Group, tokens: Tokens, arrays: Arrays) -> Any:
    """The router's launch, or None. A call's results all vary alike, so must vary as the tokens."""
    if tokens.x.shape[1] % vector_size(tokens.x.dtype):
        return None
    together = vary_together(jax.tree.leaves((tokens.x, arrays)), group._config.axis_name)
    if tokens.router_input is not None or varying_axes(together) != varying_axes(tokens.x):
        return None
    return router_kernel_call(layer, tokens, arrays)


def _inputs(
    layer: Options, group: Group, tokens: Tokens, arrays: Arrays
) -> tuple[jax.Array, jax.Array]:
    """Those of the shared expert, and of the routed ones."""
    x = jnp.where(tokens.mask[:, None], tokens.x, 0)
    return x, project(x, arrays["to_latent"], group) if layer.outer_hidden else x


def _decode_capacity(layer: Options, x: Any, group: Group, has_own_ids: bool) -> int | None:
    """A layer that was given less room than the default keeps to it."""
    rows = decode_capacity(x, group, layer.parts, has_distinct_ids=has_own_ids)
    return rows if layer.capacity_factor >= CAPACITY_FACTOR else None


def _routed_experts(layer: Options, arrays: Arrays) -> Experts:
    return _expert_weights(arrays, "", layer._format)


def _shared(layer: Options, x: jax.Array, arrays: Arrays) -> SharedExpert | None:
    if not layer.shared_width:
        return None
    activation, gate = layer._mlp.activation, jnp.ones(len(x), jnp.float32)
    if layer.shared_gate:  # It scales the output, whatever the routing weights scale.
        gate = jax.nn.sigmoid(router_logits(x, arrays["shared_gate_kernel"])[:, 0])
        activation = dataclasses.replace(activation, weighs_inputs=False)
    expert = _expert_weights(arrays, "shared_", layer._shared_format)
    return SharedExpert(activation, expert, gate, layer._mlp.format)


def _slots(layer: Options, group: Group, ids: jax.Array, arrays: Arrays) -> jax.Array:
    """The group's ids for the model's. That of an idle expert becomes invalid."""
    if layer._is_placed:
        return route(ids, arrays[PLACEMENT].reshape(group.num_ranks, -1), group)
    if layer._num_experts == (slots := group._config.num_experts):
        return ids
    return jnp.where(ids < layer._num_experts, ids, slots)


def _expert_weights(arrays: Arrays, prefix: str, format: Format | None) -> Experts:
    def get(name: str) -> Any:
        if format is None or name + SCALES not in arrays:
            return arrays.get(name)
        return frozen(Quantized(arrays[name], arrays[name + SCALES], format, transposed=True))

    return Experts(*(get(prefix + name) for name in Experts._fields))
