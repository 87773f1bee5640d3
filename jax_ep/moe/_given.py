"""Checks the arrays that a user gives a layer by name, without reading the experts' values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from jax_ep._core.checks import is_wide_float
from jax_ep._core.quantized import Quantized
from jax_ep._routing.choice import needs_bias
from jax_ep.balance._slots import check_placement_dtype
from jax_ep.moe._layout import PLACEMENT, SCALES, Entry, check_dtype, layout, with_scales
from jax_ep.moe._options import Options
from jax_ep.moe._placement import check_experts, in_order


class Source(NamedTuple):
    """One array that was given, in its entry's plain shape or in halves."""

    array: Any
    entry: Entry
    targets: dict[str, Entry]  # The layer's own: the same, or values and scales to quantise it to.


class Given(NamedTuple):
    sources: dict[str, Source]
    held: Any  # The expert at each index of the arrays' first axis, or -1.
    is_placed: bool  # Whether `held` was given. If not, what lies beyond the experts must be zeros.


def as_given(layer: Options, weights: Mapping[str, Any], bias: Any = None) -> Given:
    """`bias` serves if the weights have no `router_bias`."""
    arrays = _by_name(weights)
    experts = count = layer._num_experts
    if "router_bias" in arrays:  # Without anything of `state`, further experts may be replicas.
        count = max((experts, *np.shape(arrays.get("gate_up", 0))[:1]))
    else:
        if PLACEMENT not in arrays:
            _refuse_bare_params(layer)
        arrays["router_bias"] = _default_bias(layer) if bias is None else bias
    is_placed = PLACEMENT in arrays
    check_placement_dtype(PLACEMENT, held := arrays.pop(PLACEMENT, in_order(experts, count)))
    if not isinstance(held, jax.core.Tracer):
        check_experts(PLACEMENT, held := on_host(held), experts)

    sources = _sources(layout(layer), arrays)
    for name, (array, entry, _) in sources.items():
        check_dtype(name, array, entry)
        _check_shape(name, array.shape, entry, held.size, layer)
    return Given(sources, held.ravel(), is_placed)


def on_host(value: Any) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise TypeError("Weights pass through the host here, so they cannot be traced. Drop `jit`.")
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return multihost_utils.process_allgather(value, tiled=True)
    if isinstance(value, jax.Array | np.ndarray) or not hasattr(value, "shape"):
        return np.asarray(value)
    return np.asarray(value[tuple(slice(0, size) for size in value.shape)])


def first_slots(placement: np.ndarray, experts: int) -> np.ndarray:
    return (placement == np.arange(experts)[:, None]).argmax(1)


def uses_bias(layer: Options) -> bool:
    config = layer._config
    return needs_bias(layer.router, layer._num_experts, config.top_k, config.mesh.shape)


def _by_name(weights: Mapping[str, Any]) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for name, value in weights.items():
        if isinstance(value, Quantized):
            arrays |= {name: value.values, name + SCALES: value.scales}
        elif value is not None:
            leaves = jax.tree.leaves(value)  # Flax boxes each array, and Orbax restores a dict.
            array = leaves[0] if len(leaves) == 1 else value
            is_sliceable = isinstance(getattr(array, "dtype", None), np.dtype)
            arrays[name] = array if is_sliceable else np.asarray(array)
    return arrays


def _sources(entries: dict[str, Entry], arrays: dict[str, Any]) -> dict[str, Source]:
    wanted = {name: (entry, {name: entry}) for name, entry in entries.items() if name != PLACEMENT}
    for name, entry in entries.items():
        is_bare = entry.unquantized and name in arrays and name + SCALES not in arrays
        if is_bare and is_wide_float(arrays[name].dtype):
            wanted[name] = entry.unquantized, with_scales(entries, name)
            del wanted[name + SCALES]
    if arrays.keys() != wanted.keys():
        raise ValueError(
            f"The weights lack {sorted(wanted.keys() - arrays.keys())}, and have "
            f"{sorted(arrays.keys() - wanted.keys())} too many. Make the layer with the model's "
            "options, such as `shared_width`, `shared_gate`, `use_bias` and `quantized`."
        )
    return {name: Source(arrays[name], *each) for name, each in wanted.items()}


def _check_shape(name: str, found: Any, entry: Entry, slots: int, layer: Options) -> None:
    leading = (slots,) * bool(entry.slot_axes)
    shape, in_halves = (*leading, *entry.plain_shape), (*leading, *entry.in_halves)
    if entry.format and entry.gated_axis is not None and name.endswith(SCALES):
        width, block = layer.width if leading else layer.shared_width, entry.format.block[0]
        if width % block and tuple(found) != shape:
            raise ValueError(
                f"`{name}` has shape {found}, but the layer needs {shape}: its blocks of {block} "
                f"run across the gate and the up projection, which are {width} wide. If those were "
                f"quantised apart, pad the width with zeros to a multiple of {block}."
            )
    if tuple(found) not in (shape, in_halves):
        raise ValueError(
            f"`{name}` has shape {found}, but the layer needs {shape}. Expert weights are "
            "[in, out], or if quantised [out, in]. Pass `params | state`, and of a stack one layer."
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
    if uses_bias(layer):
        raise ValueError(
            f"The weights lack `router_bias`, by which {layer.router!r} chooses experts. Pass the "
            "model's, which Hugging Face calls `e_score_correction_bias`, or zeros if it has none."
        )
    return np.zeros(layer._num_experts, np.float32)
