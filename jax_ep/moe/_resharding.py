"""Loads arrays that are traced, so that they go from device to device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jax_ep._core.checks import clip_to_int32, round_up
from jax_ep._core.jax_compat import mesh_context
from jax_ep.moe._given import Given, on_host
from jax_ep.moe._layout import PLACEMENT, Arrays, Entry, as_stored, layout
from jax_ep.moe._mesh import between_meshes, name_finest_mesh, pinned
from jax_ep.moe._options import Options
from jax_ep.moe._placement import move_slots


def reshard(layer: Options, given: Given, placement: Any) -> Arrays:
    """Experts are quantised in the order in which they come, and then move to their slots."""
    config, entries = layer._config, layout(layer)
    moves = given.is_placed or layer._is_placed
    count = round_up(len(given.held), config.num_ranks) if moves else config.num_experts
    sources = {
        name: x if isinstance(x, jax.Array) else on_host(x)
        for name, (x, *_) in given.sources.items()
    }
    specs = {name: entry.spec for name, entry in entries.items()}
    lay_out = functools.partial(_lay_out, layer, given, count)
    program = between_meshes(lay_out, config.mesh, config.mesh.abstract_mesh, (specs, P()))
    with mesh_context(config.mesh):
        arrays, held = jax.jit(program, inline=True)(sources, clip_to_int32(given.held), placement)
    if moves:
        by_slot = {name: spec for name, spec in specs.items() if entries[name].slot_axes}
        arrays |= move_slots(layer.group, arrays, by_slot, held, arrays.get(PLACEMENT, placement))
    return {name: pinned(arrays[name], config.mesh, spec) for name, spec in specs.items()}


def _lay_out(
    layer: Options, given: Given, count: int, sources: Arrays, held: jax.Array, placement: jax.Array
) -> tuple[Arrays, jax.Array]:
    """The layer's arrays with `count` slots in the given order, and the expert in each."""
    experts = layer._num_experts
    arrays = {PLACEMENT: placement.astype(jnp.int32)} if layer._is_placed else {}
    is_valid = (held[:, None] == jnp.arange(experts)).any(0).all() & (held < experts).all()
    held = _resized(held, count, -1)
    for name, (_, entry, targets) in given.sources.items():
        x = _gathered(sources[name], entry)
        if entry.slot_axes:
            if not given.is_placed and len(x) > experts:
                is_valid &= (x[experts:] == 0).all()
            x = _resized(x, count, 0)
        arrays |= dict(zip(targets, as_stored(x, held >= 0, *targets.values()), strict=True))
    arrays["router_bias"] = name_finest_mesh(arrays["router_bias"], layer._config.mesh)
    # Traced values cannot be refused, so a model that is not whole gives NaN.
    return arrays | {"router_kernel": jnp.where(is_valid, arrays["router_kernel"], jnp.nan)}, held


def _gathered(x: jax.Array, entry: Entry) -> jax.Array:
    """Lays out all axes but the experts'. To change all at once, XLA would replicate the array."""
    if not entry.slot_axes:
        return jax.lax.with_sharding_constraint(x, P())
    axes = [*entry.spec[1:]]
    if entry.has_halves:
        x = x.reshape(len(x), *entry.shape)
    elif x.shape[1:] != entry.shape:
        axes.insert(entry.gated_axis or 0, None)
    return jax.lax.with_sharding_constraint(x, P(P.UNCONSTRAINED, *axes))


def _resized(x: jax.Array, length: int, fill: int) -> jax.Array:
    padding = [(0, length - len(x), 0), *[(0, 0, 0)] * (x.ndim - 1)]
    return jax.lax.pad(x, jnp.array(fill, x.dtype), padding)
