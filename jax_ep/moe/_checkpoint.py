"""Takes a layer's arrays to and from NumPy, where they lie by expert and know no mesh."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from jax_ep._core import fp8
from jax_ep.moe._layout import PLACEMENT, Arrays, Entry, layout
from jax_ep.moe._options import Options
from jax_ep.moe._placement import check_experts, first_placement


def export(layer: Options, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    plain, slots = _read(layer, arrays)
    entries = layout(layer)
    return {name: x[slots] if entries[name].slot_axes else x for name, x in plain.items()}


def load(layer: Options, weights: Mapping[str, Any], placement: Any) -> Arrays:
    config, (plain, first_slots) = layer._config, _read(layer, weights)
    if (placement := first_placement(layer, placement)) is not None:
        plain[PLACEMENT] = placement
    sources = first_slots if placement is None else np.append(first_slots, -1)[placement]
    return {
        name: _put(plain[name], entry, sources, config.mesh)
        for name, entry in layout(layer).items()
    }


def _read(layer: Options, weights: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The arrays in their plain shapes, and where each expert first lies in them."""
    entries = {name: entry for name, entry in layout(layer).items() if name != PLACEMENT}
    given = {name: _unboxed(value) for name, value in weights.items() if value is not None}
    given = {"router_bias": np.zeros(layer._num_experts, np.float32)} | given
    held = _on_host(given.pop(PLACEMENT, np.arange(layer._num_experts))).ravel()
    if given.keys() != entries.keys():
        raise ValueError(
            f"The weights lack {sorted(entries.keys() - given.keys())}, and have "
            f"{sorted(given.keys() - entries.keys())} too many. Make the layer with the model's "
            "`shared_width`, `use_bias` and `quantized`."
        )
    check_experts(PLACEMENT, held, layer._num_experts)
    plain = {
        name: _as_plain(name, given[name], entry, len(held)) for name, entry in entries.items()
    }
    return plain, (held == np.arange(layer._num_experts)[:, None]).argmax(1)


def _unboxed(value: Any) -> Any:
    """Flax puts each array in a variable, which Orbax restores as a dict."""
    leaves = jax.tree.leaves(value)
    return leaves[0] if len(leaves) == 1 else value


def _as_plain(name: str, value: Any, entry: Entry, slots: int) -> np.ndarray:
    array = _on_host(value)
    leading = (slots,) * bool(entry.slot_axes)
    shape = *leading, *entry.plain_shape
    if array.shape not in (shape, (*leading, *entry.in_halves)):
        raise ValueError(
            f"`{name}` has shape {array.shape}, but the layer needs {shape}. A kernel's last axes "
            "are [in, out], or in FP8 [out, in], and a stack goes a layer at a time."
        )
    if (array.dtype == fp8.DTYPE) != (entry.dtype == fp8.DTYPE) or array.dtype.kind in "iub":
        raise TypeError(
            f"`{name}` has dtype {array.dtype}, but the layer stores {entry.dtype}. Only a layer "
            "made with `quantized=True` takes FP8 kernels, and it takes no others."
        )
    return array.reshape(shape)


def _on_host(value: Any) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise TypeError("Weights pass through the host here, so they cannot be traced. Drop `jit`.")
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return multihost_utils.process_allgather(value, tiled=True)
    return np.asarray(value)


def _put(plain: np.ndarray, entry: Entry, sources: np.ndarray, mesh: Mesh) -> jax.Array:
    """Each process copies only its own parts. A slot whose source is -1 gets zeros."""
    stored = plain.reshape(-1, *entry.shape) if entry.slot_axes else plain.reshape(entry.shape)

    def part(index: Any) -> np.ndarray:
        if not entry.slot_axes:
            return stored[index].astype(entry.dtype)
        values = stored[sources[index[0]], *index[1:]].astype(entry.dtype)
        values[sources[index[0]] < 0] = 0
        return values

    shape = (len(sources), *entry.shape) if entry.slot_axes else entry.shape
    return jax.make_array_from_callback(shape, NamedSharding(mesh, entry.spec), part)
