"""Takes a layer's arrays to and from NumPy, where they lie by expert and know no mesh."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from jax_ep._routing.choice import needs_bias
from jax_ep.balance._slots import check_placement_dtype
from jax_ep.moe._layout import PLACEMENT, Arrays, Entry, check_dtype, layout
from jax_ep.moe._options import Options
from jax_ep.moe._placement import check_experts, first_placement, in_order


def export(layer: Options, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    plain, slots = _read(layer, arrays)
    entries = layout(layer)
    return {name: x[slots] if entries[name].slot_axes else x for name, x in plain.items()}


def load(layer: Options, weights: Mapping[str, Any], placement: Any, bias: Any = None) -> Arrays:
    """`bias` serves if the weights have no `router_bias`."""
    config, (plain, slots) = layer._config, _read(layer, weights, bias)
    if weights.get(PLACEMENT) is None:
        _check_idle(layer, plain)
    if (placement := first_placement(layer, placement)) is None:
        placement = in_order(layer._num_experts, config.num_experts)
    plain[PLACEMENT], sources = placement, np.append(slots, -1)[placement]
    return {
        name: _put(plain[name], entry, sources, config.mesh)
        for name, entry in layout(layer).items()
    }


def _read(
    layer: Options, weights: Mapping[str, Any], bias: Any = None
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The arrays in their plain shapes, and where each expert first lies in them."""
    entries = {name: entry for name, entry in layout(layer).items() if name != PLACEMENT}
    given = {name: _unboxed(value) for name, value in weights.items() if value is not None}
    experts = count = layer._num_experts
    if "router_bias" in given:  # Without anything of `state`, further experts may be replicas.
        count = max((experts, *np.shape(given.get("gate_up", 0))[:1]))
    else:
        if PLACEMENT not in given:
            _refuse_bare_params(layer)
        given["router_bias"] = _default_bias(layer) if bias is None else bias
    if PLACEMENT in given:
        check_placement_dtype(PLACEMENT, given[PLACEMENT])
    held = on_host(given.pop(PLACEMENT, in_order(experts, count))).ravel()
    if given.keys() != entries.keys():
        raise ValueError(
            f"The weights lack {sorted(entries.keys() - given.keys())}, and have "
            f"{sorted(given.keys() - entries.keys())} too many. Make the layer with the model's "
            "options, such as `shared_width`, `shared_gate`, `use_bias` and `quantized`."
        )
    check_experts(PLACEMENT, held, experts)
    plain = {
        name: _as_plain(name, given[name], entry, len(held)) for name, entry in entries.items()
    }
    return plain, first_slots(held, experts)


def first_slots(placement: np.ndarray, experts: int) -> np.ndarray:
    return (placement == np.arange(experts)[:, None]).argmax(1)


def _check_idle(layer: Options, plain: dict[str, np.ndarray]) -> None:
    experts = layer._num_experts
    for name, entry in layout(layer).items():
        if entry.slot_axes and plain[name][experts:].any():
            raise ValueError(
                f"`{name}` holds {len(plain[name])} experts, and those beyond the model's "
                f"{experts} are not idle zeros, so they may lie by slot. Pass their `{PLACEMENT}`, "
                f"or if they lie by expert, only the first {experts}."
            )


def _refuse_bare_params(layer: Options) -> None:
    """Weights with nothing of `state` may be `params`, which only their shapes could betray."""
    if layer._is_placed and (experts := layer._num_experts) == layer._config.num_experts:
        raise ValueError(
            f"The weights lack `{PLACEMENT}`, and with {experts} slots for {experts} experts they "
            "may lie by slot or by expert. Pass `params | state`, or if they lie by expert, add "
            f"`{PLACEMENT}=np.arange({experts})`."
        )


def _default_bias(layer: Options) -> np.ndarray:
    config = layer._config
    if needs_bias(layer.router, layer._num_experts, config.top_k, config.mesh.shape):
        raise ValueError(
            f"The weights lack `router_bias`, by which {layer.router!r} chooses experts. Pass the "
            "model's, which Hugging Face calls `e_score_correction_bias`, or zeros if it has none."
        )
    return np.zeros(layer._num_experts, np.float32)


def _unboxed(value: Any) -> Any:
    """Flax puts each array in a variable, which Orbax restores as a dict."""
    leaves = jax.tree.leaves(value)
    return leaves[0] if len(leaves) == 1 else value


def _as_plain(name: str, value: Any, entry: Entry, slots: int) -> np.ndarray:
    array = on_host(value)
    leading = (slots,) * bool(entry.slot_axes)
    shape = *leading, *entry.plain_shape
    if array.shape not in (shape, (*leading, *entry.in_halves)):
        raise ValueError(
            f"`{name}` has shape {array.shape}, but the layer needs {shape}. Expert weights "
            "are [in, out], or in FP8 [out, in]. Pass `params | state`, and of a stack one layer."
        )
    check_dtype(name, array, entry)
    return array.reshape(shape)


def on_host(value: Any) -> np.ndarray:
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
