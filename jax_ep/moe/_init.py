"""The layer's first values. One key gives the same model on any mesh, and under any placement."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ep._core.checks import round_up
from jax_ep._core.jax_compat import mesh_context
from jax_ep.moe._layout import PLACEMENT, Arrays, Entry, as_stored, layout, with_scales
from jax_ep.moe._mesh import pinned, with_auto_axes
from jax_ep.moe._options import Initializer, Options
from jax_ep.moe._placement import first_placement, in_order, move_slots


def draw(layer: Options, new_key: Callable[[], jax.Array], placement: Any) -> Arrays:
    config, entries = layer._config, layout(layer)
    arrays: Arrays = {}
    placement = first_placement(layer, placement)
    experts = layer._num_experts
    count = round_up(experts, config.num_ranks) if layer._is_placed else config.num_experts
    bias_init = layer.bias_init or jax.nn.initializers.zeros
    initializers = {
        **dict.fromkeys(("router_kernel", "shared_gate_kernel"), layer.router_init),
        **dict.fromkeys(("gate_up", "down", "shared_gate_up", "shared_down"), layer.kernel_init),
        **dict.fromkeys(("logit_bias", "gate_up_bias", "down_bias"), bias_init),
        **dict.fromkeys(("to_latent", "from_latent"), layer.kernel_init),
        "routing_scale": jax.nn.initializers.ones,
    }
    for name in (name for name in entries if name in initializers):
        own = with_scales(entries, name)
        program = _program(initializers[name], config.mesh, experts, count, *own.values())
        key = new_key()
        with mesh_context(config.mesh):
            arrays |= dict(zip(own, program(key), strict=True))
    arrays["router_bias"] = pinned(np.zeros(experts, np.float32), config.mesh, P())
    if placement is None:
        return arrays
    slots = {name: arrays[name] for name, entry in entries.items() if entry.slot_axes}
    specs = {name: entries[name].spec for name in slots}
    moved = move_slots(layer.group, slots, specs, in_order(experts, count), placement)
    arrays |= {name: pinned(value, config.mesh, specs[name]) for name, value in moved.items()}
    return arrays | {PLACEMENT: pinned(placement, config.mesh, P())}


@functools.lru_cache(256)
def _program(
    init: Initializer | None, mesh: Mesh, experts: int, count: int, entry: Entry, *scales: Entry
) -> Any:
    """Gives the entry and any scales, padded with zeros to `count`. A device draws only its own."""
    entries, leading = (entry, *scales), (count,) if entry.slot_axes else ()
    shape = (entry.unquantized or entry).plain_shape
    # A draw in half precision has a skewed mean, and few distinct values.
    wide = entry.dtype if entry.dtype.itemsize > 4 else jnp.float32

    def values(key: jax.Array) -> jax.Array:
        if init is None:
            lecun = jax.nn.initializers.lecun_normal(batch_axis=tuple(range(len(leading))))
            return lecun(key, (*leading, *shape), wide)

        def one(key: jax.Array) -> jax.Array:  # So its fans are one expert's.
            return init(key, shape, wide)

        return jax.vmap(one)(jax.random.split(key, count)) if leading else one(key)

    def stored(key: jax.Array) -> list[jax.Array]:
        is_used = jnp.arange(count) < experts if experts < count else None
        return as_stored(values(key), is_used, *entries)

    specs = [each.spec for each in entries]
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    return jax.jit(lambda key: with_auto_axes(stored, mesh, specs)(key), out_shardings=shardings)
