"""Takes a layer's arrays to and from a checkpoint's, which lie by expert and know no mesh."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from jax_ep._core.jax_compat import is_being_staged, mesh_context
from jax_ep.moe._given import Source, as_given, first_slots, on_host
from jax_ep.moe._layout import PLACEMENT, Arrays
from jax_ep.moe._mesh import pinned
from jax_ep.moe._options import Options
from jax_ep.moe._placement import first_placement, in_order
from jax_ep.moe._resharding import reshard
from jax_ep.moe._streaming import stream


def export(layer: Options, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    given = as_given(layer, arrays)
    slots = first_slots(on_host(given.held), layer._num_experts)
    return {
        name: on_host(x).reshape(-1, *entry.plain_shape)[slots if entry.slot_axes else 0]
        for name, (x, entry, _) in given.sources.items()
    }


def load(layer: Options, weights: Mapping[str, Any], placement: Any, bias: Any = None) -> Arrays:
    """`bias` serves if the weights have no `router_bias`."""
    config, given = layer._config, as_given(layer, weights, bias)
    if (placement := first_placement(layer, placement)) is None:
        placement = in_order(layer._num_experts, config.num_experts)
    values = [placement, given.held, *(each.array for each in given.sources.values())]
    if is_being_staged() or any(isinstance(x, jax.core.Tracer) for x in values):
        return reshard(layer, given, placement)
    indices = np.append(first_slots(given.held, layer._num_experts), -1)[placement]
    arrays = {PLACEMENT: pinned(placement, config.mesh, P())} if layer._is_placed else {}
    for name, source in given.sources.items():
        if isinstance(source.array, jax.Array):  # Its devices may be any.
            source = source._replace(array=on_host(source.array))
        if not given.is_placed:
            _check_idle(name, source, layer._num_experts)
        with mesh_context(config.mesh):
            arrays |= stream(source, indices, config.mesh, config.num_ranks)
    return arrays


def _check_idle(name: str, source: Source, experts: int) -> None:
    count, *shape = source.array.shape
    for index in range(experts, count if source.entry.slot_axes else 0):
        if np.any(source.array[slice(index, index + 1), *(slice(0, size) for size in shape)]):
            raise ValueError(
                f"`{name}` holds {count} experts, and those beyond the model's {experts} are not "
                f"idle zeros, so they may lie by slot. Pass their `{PLACEMENT}`, or if they lie by "
                f"expert, only the first {experts}."
            )
